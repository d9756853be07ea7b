"""`emrestore score --labels`: masks and particles against the truth."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.commands import label_files
from emrestore.commands.batch import Item, fingerprint, identities, run_items
from emrestore.commands.image_files import open_inputs
from emrestore.commands.label_files import Labels, paths_of
from emrestore.commands.progress import tell
from emrestore.commands.score import unsaved
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import match_names
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.options.scoring import ScoreOptions, TruthOptions
from emrestore.contract.overlays import class_lines
from emrestore.contract.positions import Grid, Positions
from emrestore.contract.volumes import Box, Shape
from emrestore.io.atomic import write_bytes
from emrestore.io.images import Image
from emrestore.learning.labels import MAX_CLASSES, Mask, check_numbers, check_same_shape
from emrestore.quality import overlap
from emrestore.quality.components import find_components
from emrestore.quality.detections import detection_figures, match


def run(options: ScoreOptions, outcome: Outcome) -> None:
    """Score each input against its labels."""
    problems, sides = Problems(), []
    for given, flag in ((options.input, "--input"), (options.labels, "--labels")):
        with problems.gather():
            sides.append(label_files.open_labels(given, flag, options, options.kind))
    with problems.gather():
        images = open_inputs(options.image, "--image", options, options.kind)
    problems.raise_any()
    (results, truths), names = sides, [one.name for one in sides[0]]
    partners = _partners(names, truths, "--labels")
    pictures = _partners(names, images, "--image") if images else [None] * len(names)
    inputs = identities(path for one in (*results, *truths, *images) for path in paths_of(one))
    work = []
    for result, truth, image in zip(results, partners, pictures, strict=True):
        with problems.gather():
            case = _Case.of(result, truth, image, options)
            # A STAR file and an IMOD model of the same particles have the same name.
            name = result.name + result.path.suffix.replace(".", "_") * (
                names.count(result.name) > 1
            )
            plot = (options.output or Path()) / f"{name}.score.png"
            files = [path for one in (result, truth, image) if one for path in paths_of(one)]
            sources = asdict(options.only(TruthOptions)) | asdict(options.only(ImageOptions))
            sources |= {"files": fingerprint(files), "axes": case.axes}
            item = Item(name, plot.with_suffix(".json"), {"plot": plot}, sources)
            if options.output:
                item.check_place(inputs, options.overwrite, problems)
            work.append((item, partial(case.score, plot if options.output else None)))
    problems.raise_any()
    for record in run_items(work) if options.output else (unsaved(i.name, f) for i, f in work):
        outcome.items.append(record)
        for line in class_lines(record.figures) if record.status == "done" else ():
            tell(f"{record.name}: {line}")


def _partners(names: list[str], others: list[Any], flag: str) -> list[Any]:
    if len(others) == 1:
        return others * len(names)
    return [others[i] for i in match_names(names, [one.name for one in others], ("--input", flag))]


class _Rows:
    """Some rows of a mask."""

    def __init__(self, mask: Mask, rows: range) -> None:
        self._mask, self._first = mask, rows.start
        self.shape: Shape = (mask.shape[0], len(rows), mask.shape[2])

    def __getitem__(self, box: Box) -> NDArray[np.uint8]:
        rows = slice(box[1].start + self._first, box[1].stop + self._first, box[1].step)
        return self._mask[box[0], rows, box[2]]


@dataclass(frozen=True)
class _Case:
    """A result and its truth, each as a mask or as positions."""

    name: str
    result: Mask | Positions
    truth: Mask | Positions
    image: Image | None
    grid: Grid | None
    axes: int
    origin: str
    options: ScoreOptions

    @classmethod
    def of(
        cls, result: Labels, truth: Labels, image: Image | None, options: ScoreOptions
    ) -> "_Case":
        first = next((one for one in (image, result, truth) if isinstance(one, Image)), None)
        stated = (one.grid for one in (result, truth) if not isinstance(one, Image) and one.grid)
        grid = label_files.grid_of(first) if first else next(stated, None)
        is_volume = first.kind == "volume" if first else options.kind in ("auto", "volume")
        sides: list[Mask | Positions] = []
        for one in (result, truth):
            where = str(first.path) if first else "the result"
            if isinstance(one, Image):
                sides.append(mask := label_files.mask_of(one, first))
                check_same_shape(mask, (first or one).shape, where)
            else:
                sides.append(found := label_files.positions_of(one, grid, options))
                if grid:
                    found.check_inside(grid.shape, str(one.path), where)
        if isinstance(sides[1], Positions):
            if not len(sides[1]):
                raise UserError(f"There are no positions in {truth.path}.")
            if not (sides[1].radii > 0).all():
                raise UserError(f"The positions in {truth.path} need the particles' --radius.")
        if options.rows and grid and options.rows[0] >= (first or grid).shape[1]:
            raise UserError(f"--rows begins after the last of the {grid.shape[1]} rows.")
        axes = 3 if is_volume and not (grid and grid.shape[0] == 1) else 2
        origin = "upper" if first and first.files[0].starts_at_top else "lower"
        return cls(result.name, sides[0], sides[1], image, grid, axes, origin, options)

    def score(self, plot: Path | None) -> dict[str, Any]:
        """Give each class's figures, and draw them."""
        unlabelled = None if self.options.zero_background else 0
        labels, classes = self._labels(), dict[str, Any]()
        verdicts: dict[str, list[Positions]] = {"missed": [], "found": [], "false": []}
        for label in labels:
            found, true = (self._objects(side, label) for side in (self.result, self.truth))
            partners = match(found, true, self.axes)
            is_hit, counted = partners >= 0, self._in_rows(true.points)
            is_scored = self._in_rows(found.points) & self._is_labelled(found.points, unlabelled)
            is_scored[is_hit] = counted[partners[is_hit]]
            figures = detection_figures(
                found.sizes[is_scored], is_hit[is_scored], int(counted.sum())
            )
            classes[str(label)] = {"objects": figures}
            # As in the thesis, the picture is that of the pentagon.
            least = figures["best"]["min_size"] if figures["best"] else 0
            shown = is_scored & ~(found.sizes < least)
            counted[partners[shown & is_hit]] = False
            radius = np.median(true.radii) if len(true) else 3.0
            found = replace(found, radii=np.full(len(found), radius))
            verdicts["missed"].append(true[counted])
            verdicts["found"].append(found[shown & is_hit])
            verdicts["false"].append(found[shown & ~is_hit])
        masks = None
        if isinstance(self.result, Mask) and isinstance(self.truth, Mask):
            masks = self.truth, self.result
            self._add_voxel_figures(classes, *masks, unlabelled)
        shape = self.image.shape if self.image else self.grid and self.grid.shape
        figures = {"classes": classes, "shape": shape, "axes": self.axes}
        figures["zero_background"] = self.options.zero_background
        figures["pixel_size_angstrom"] = self.grid and self.grid.voxel_size_angstrom
        figures["summary"] = "; ".join(class_lines(figures))
        if plot:
            from emrestore.quality.segmentation_report import comparison_png

            joined = {verdict: Positions.joined(parts) for verdict, parts in verdicts.items()}
            png = comparison_png(self.name, figures, self.image, joined, masks, self.origin)
            write_bytes(plot, png)
        return figures

    def _labels(self) -> list[int]:
        """Give the classes that the truth has."""
        if isinstance(self.truth, Positions):
            labels: list[int] = np.unique(self.truth.labels).tolist()
            if len(labels) > MAX_CLASSES:
                raise UserError(f"--labels has over the limit of {MAX_CLASSES} classes.")
        else:
            numbers = overlap.values_in(self.truth)
            numbers = numbers if self.options.zero_background else [n for n in numbers if n]
            check_numbers(numbers, self.options.zero_background, self.truth.name)
            labels = numbers[1:]
        if isinstance(self.result, Mask):
            own = set(overlap.values_in(self.result))
            if self.options.zero_background and 0 not in own:
                raise UserError(
                    f"{self.result.name} has no 0, so its background is another number than that "
                    "of the labels. Segment with --zero-background too."
                )
        else:
            own = set(self.result.labels.tolist())
        if own - {0, 1} and not own & set(labels):
            raise UserError(
                f"{self.name} has the numbers {sorted(own)[:8]}, but the classes of --labels are "
                f"{labels}. Number both alike."
            )
        return labels

    def _objects(self, side: Mask | Positions, label: int) -> Positions:
        if isinstance(side, Positions):
            return side[side.labels == label]
        found = find_components(lambda box: side[box] == label, side.shape, self.axes, label)
        radius = self.options.radius
        return replace(found, radii=np.full(len(found), radius)) if radius else found

    def _in_rows(self, points: NDArray[Any]) -> NDArray[np.bool_]:
        first, stop = self.options.rows or (-np.inf, np.inf)
        return np.asarray((points[:, 1].round() >= first) & (points[:, 1].round() < stop))

    def _is_labelled(self, points: NDArray[Any], unlabelled: int | None) -> NDArray[np.bool_]:
        if isinstance(self.truth, Positions) or unlabelled is None:
            return np.ones(len(points), bool)
        return np.asarray(overlap.values_at(self.truth, points) != unlabelled)

    def _add_voxel_figures(
        self, classes: dict[str, Any], truth: Mask, result: Mask, unlabelled: int | None
    ) -> None:
        rows = range(truth.shape[1])[slice(*self.options.rows or (None,))]
        sides = _Rows(truth, rows), _Rows(result, rows)
        confusion = overlap.confusion_of(*sides)
        if unlabelled is not None:
            confusion[unlabelled] = 0
        for label, figures in classes.items():
            figures["voxels"] = overlap.overlap_figures(confusion, int(label))
            figures["voxels"] |= overlap.hausdorff_figures(
                *sides, int(label), self.axes, unlabelled
            )
