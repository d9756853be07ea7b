"""`emrestore segment`."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from emrestore import __version__
from emrestore.bindings.imod_models import model_bytes
from emrestore.commands import label_files
from emrestore.commands.batch import Item, fingerprint, run_items
from emrestore.commands.image_files import open_inputs
from emrestore.commands.inputs import load_model, model_digest
from emrestore.commands.label_files import Labels
from emrestore.commands.model_items import (
    ModelItem,
    in_folder,
    model_place,
    model_to_apply,
    only_train,
)
from emrestore.commands.progress import log
from emrestore.contract.checks import check_voxel_sizes
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import IMAGE_ENDING, MRC_ENDING, TIFF_ENDING, stem_of
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.options.segmentation import DetectionOptions, LabelOptions, SegmentOptions
from emrestore.contract.options.training import CheckOptions, TrainingOptions
from emrestore.contract.positions import star_text
from emrestore.io.atomic import write_bytes
from emrestore.io.images import Image
from emrestore.io.images.scratch import Mapped
from emrestore.io.model_header import opened
from emrestore.learning.labels import Classes, Labelled, stored_classes, survey_labels

if TYPE_CHECKING:
    from emrestore.commands.session import SessionFiles
    from emrestore.learning.model import Model


def run(options: SegmentOptions, outcome: Outcome) -> None:
    """Train if there are labels, and then segment each input."""
    problems, output = Problems(), options.destination
    labels: list[Labels] = []
    with problems.gather():
        images = open_inputs(options.input, "--input", options, options.kind)
    with problems.gather():
        labels = label_files.open_labels(options.labels, "--labels", options, options.kind)
    with problems.gather():
        known, axes, voxel_size = _read_header(options.model)
    problems.raise_any()
    files = [path for one in (*images, *labels) for path in label_files.paths_of(one)]
    sizes = {str(image.path): image.pixel_size_angstrom for image in images}
    checks = CheckOptions(allow_other_voxel_size=options.allow_other_voxel_size)
    check_voxel_sizes(sizes | {"the model": voxel_size}, checks)
    axes = _axes(images, axes)

    training = None
    if labels:
        paired = label_files.pair_labels(labels, [image.name for image in images])
        pairs = [(image, own) for image, own in zip(images, paired) if own]
        training = _Training(pairs, axes, known, options)
        if options.train_only:
            return only_train(training, files, outcome)
    elif options.radius or options.only(TrainingOptions) != TrainingOptions(seed=options.seed):
        log.warning("--radius and training options are not used without --labels.")

    def items(model: str | None) -> list[Item]:
        return [_item(image, output, model, options, len(images) == 1) for image in images]

    path = model_to_apply(training, options, files, items, outcome)
    model = cache(partial(load_model, path))
    work = [
        (item, partial(_segment, image, item, model, options))
        for image, item in zip(images, items(model_digest(path)), strict=True)
    ]
    outcome.items += run_items(work)


def _read_header(model: Path | None) -> tuple[Classes | None, int | None, float | None]:
    """Give a model's classes, axes and voxel size, without loading torch."""
    if model is None:
        return None, None, None
    with opened(model, "numpy") as (_, header):
        classes = stored_classes(header.get("classes"))
        return classes, header["architecture"]["axes"], header["voxel_size_angstrom"]


def _axes(images: Sequence[Image], of_model: int | None) -> int:
    """A model for images takes anything plane by plane."""
    other = next((image for image in images if image.kind != "volume"), None)
    if of_model == 3 and other:
        raise UserError(
            f"--model is for volumes, and {other.path} is not taken as one. If it is one, add "
            "--kind volume."
        )
    volume = next((image for image in images if image.kind == "volume"), None)
    if volume and other and not of_model:
        raise UserError(
            f"{volume.path} is a volume but {other.path} is not. Segment them separately, or take "
            "everything plane by plane with --kind images."
        )
    return of_model or (3 if volume else 2)


def _item(
    image: Image, output: Path, model: str | None, options: SegmentOptions, only: bool
) -> Item:
    ending = label_files.mask_ending(image)
    mask = output / f"{image.name}_mask{ending}"
    if IMAGE_ENDING.search(output.name):
        if not only:
            raise UserError(f"--output {output} is one file, but there are more. Give a folder.")
        wanted = MRC_ENDING if ending == ".mrc" else TIFF_ENDING
        if not wanted.search(output.suffix):
            raise UserError(f"--output {output} must be a folder, or a name that ends in {ending}.")
        mask = output
    stem = stem_of(mask).removesuffix("_mask")
    outputs = {
        "mask": mask,
        "particles": mask.with_name(f"{stem}_particles.star"),
        "imod_model": mask.with_name(f"{stem}_particles.mod"),
        "candidates": mask.with_name(f"{stem}_candidates.star"),
        "report": mask.with_name(f"{stem_of(mask)}.report.png"),
    }
    sources = {"image": fingerprint(image.paths), "model": model}
    sources |= asdict(options.only(DetectionOptions)) | asdict(options.only(ImageOptions))
    record = mask.with_name(f"{stem_of(mask)}.result.json")
    return Item(image.name, record, outputs, sources | {"zero": options.zero_background})


def _segment(image: Image, item: Item, model: Any, options: SegmentOptions) -> dict[str, Any]:
    from emrestore.commands.segment_session import segment_stack
    from emrestore.quality.segmentation_report import segmentation_png

    paths, grid = item.outputs, label_files.grid_of(image)
    new_bytes = partial(Mapped.temporary, np.dtype(np.uint8), beside=paths["particles"])
    found = segment_stack(
        image, str(image.path), image.pixel_size_angstrom, model(), options, new_bytes
    )
    origin = "upper" if image.files[0].starts_at_top else "lower"
    curve, labels = found.model.info.curve, list(map(int, found.figures["classes"]))
    report = segmentation_png(
        image.name, image, found.mask, found.particles, found.figures, curve, origin
    )
    label_files.write_mask(paths["mask"], found.mask, image, f"emrestore {__version__}: segmented")
    for role in ("particles", "candidates"):
        text = star_text(getattr(found, role), image.name, grid)
        write_bytes(paths[role], text.encode(errors="surrogateescape"))
    write_bytes(paths["imod_model"], model_bytes(found.particles, labels, grid))
    write_bytes(paths["report"], report)
    log.info("Wrote %s: %s.", paths["mask"], found.figures["summary"])
    return found.figures


class _Training(ModelItem):
    def __init__(
        self,
        pairs: Sequence[tuple[Image, Labels]],
        axes: int,
        known: Classes | None,
        options: SegmentOptions,
    ) -> None:
        problems, inputs = Problems(), []
        for image, labels in pairs:
            with problems.gather():
                inputs.append(_labelled(image, labels, options))
        problems.raise_any()
        self._classes, self._examples = survey_labels(inputs, axes, options.zero_background, known)
        self._sizes = {str(image.path): image.pixel_size_angstrom for image, _ in pairs}
        self._axes, self._settings = axes, options
        sources = {
            "images": [
                [fingerprint([*image.paths, *label_files.paths_of(labels)]), image.shape]
                for image, labels in pairs
            ],
            "labels": asdict(options.only(LabelOptions)) | {"hold_out": options.hold_out},
            "axes": axes,
            "pixel_size_nm": options.pixel_size_nm,
        }
        output = options.destination
        place = model_place(output) if options.train_only else in_folder(output)
        if IMAGE_ENDING.search(output.name):
            place = in_folder(output.parent, f"{stem_of(output)}_")
        super().__init__(options, place, sources)

    def _fit(self, start: "Model | None", files: "SessionFiles") -> tuple["Model", dict[str, Any]]:
        from emrestore.commands.segment_session import train_segmenter

        return train_segmenter(
            self._examples, self._classes, self._axes, self._sizes, self._settings, start, files
        )


def _labelled(image: Image, labels: Labels, options: LabelOptions) -> Labelled:
    if not isinstance(labels, Image):
        picks = label_files.positions_of(labels, label_files.grid_of(image), options)
        return Labelled(image, picks, str(image.path), str(labels.path))
    if labels.path.samefile(image.path):
        raise UserError(f"{image.path} is both an --input and its own --labels.")
    if options.radius:
        raise UserError(f"--radius is for positions, and {labels.path} is a mask.")
    if labels.files[0].starts_at_top != image.files[0].starts_at_top:
        log.info(
            "Taking the rows of %s in the order of those of %s. IMOD's mrc2tif and tif2mrc "
            "reverse them: see that the mask is not upside down.",
            *(labels.path, image.path),
        )
    return Labelled(image, label_files.mask_of(labels, image), str(image.path), str(labels.path))
