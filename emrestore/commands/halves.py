"""`emrestore halves`."""

import contextlib
import dataclasses
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from emrestore import __version__
from emrestore.bindings.mrc.writing import Layout
from emrestore.commands import splitting
from emrestore.commands.batch import Item, fingerprint, identities, run_items
from emrestore.commands.movie_corrections import Corrections, camera_key
from emrestore.commands.movie_inputs import Source, View, find_sources, has_movies
from emrestore.commands.progress import Meter, log
from emrestore.commands.series import sort_out
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.base import Options, flag
from emrestore.contract.options.halves import DoseOptions, HalvesOptions, MovieOptions
from emrestore.contract.options.tomography import SplitOptions
from emrestore.contract.volumes import Shape, describe
from emrestore.io.atomic import write_bytes
from emrestore.io.volumes import new_mrc
from emrestore.tomography.camera import turned

if TYPE_CHECKING:
    import torch

_SUMS = {"full": "all frames", "even": "even frames", "odd": "odd frames"}


def run(options: HalvesOptions, outcome: Outcome) -> None:
    """Make the halves of each input."""
    kind = (
        "tilt-series" if options.kind == "auto" and (options.angles or options.xf) else options.kind
    )
    # Frames make better halves than the stack that SerialEM has left beside them.
    framed = [path for path in options.input if kind == "auto" and has_movies(path, options)]
    series, rest = sort_out([path for path in options.input if path not in framed], kind)
    rest += framed
    if rest and kind == "tilt-series" and not all(p.suffix.lower() == ".mdoc" for p in rest):
        series, rest = series + rest, []
    if not series:
        _refuse_unused(options, [SplitOptions], "tilt series without movies")
    if not rest:
        _refuse_unused(options, [MovieOptions, DoseOptions], "movies")
        if options.frames:
            raise UserError(f"--frames {options.frames} holds no movie that --input names.")
    if rest:
        _run_movies(rest, options, outcome)
    if series:
        splitting.run(series, options, outcome)


def _refuse_unused(options: HalvesOptions, groups: list[type[Options]], inputs: str) -> None:
    for group in groups:
        for field in dataclasses.fields(group):
            if getattr(options, field.name) != field.default:
                name = flag("no_" * (field.default is True) + field.name)
                raise UserError(
                    f"{name} is for {inputs}, and --input holds none. Leave it out, or say with "
                    "--kind what the inputs are."
                )


def _run_movies(inputs: list[Path], options: HalvesOptions, outcome: Outcome) -> None:
    sources, problems, summer = find_sources(inputs, options), Problems(), _Summer(options)
    files = identities(path for source in sources for path in source.files + source.stacks)
    items = [_item(source, options, len(sources)) for source in sources]
    for source, item in zip(sources, items, strict=True):
        item.check_place(files, options.overwrite, problems)
        with problems.gather():
            _sum_shape(source, options)
    for view in {camera_key(view): view for one in sources for view in one.views}.values():
        with problems.gather():
            summer.corrections(view)
    _check_apart(sources, items, problems)
    problems.raise_any()
    both = zip(sources, items, strict=True)
    outcome.items += run_items((item, partial(summer.write, s, item.outputs)) for s, item in both)


def _item(source: Source, options: HalvesOptions, count: int) -> Item:
    full = options.destination / f"{source.name}.mrc"
    if options.destination.suffix.lower() == ".mrc":
        if count > 1:
            raise UserError(f"--output {options.output} is one file, for {count}. Give a folder.")
        full = options.destination
    outputs = {"full": full} | {h: full.with_name(f"{full.stem}_{h}.mrc") for h in ("even", "odd")}
    settings = dataclasses.asdict(options.only(MovieOptions))
    if source.is_series:
        outputs["angles"] = full.with_suffix(".rawtlt")
        settings |= dataclasses.asdict(options.only(DoseOptions))
    sources = {"files": fingerprint(source.files), **settings}
    return Item(source.name, full.with_suffix(".halves.json"), outputs, sources)


def _check_apart(sources: list[Source], items: list[Item], problems: Problems) -> None:
    """Refuse movies such as a and a_even, whose results would share a name."""
    owners: dict[Path, Path] = {}
    for source, item in zip(sources, items, strict=True):
        for path in item.outputs.values():
            if owners.setdefault(path, source.path) != source.path:
                problems.add(
                    f"{owners[path]} and {source.path} would both give {path}. Rename one."
                )


def _sum_shape(source: Source, options: HalvesOptions) -> Shape:
    shape = source.views[0].movie.shape[1:]
    sides = [side // options.bin for side in shape]
    if min(sides) < 4:
        raise UserError(f"--bin {options.bin} leaves too little of frames of {describe(shape)}.")
    return len(source.views), *sides[:: -1 if options.sum_rotation_flip % 2 else 1]


class _Summer:
    """Sums movie after movie. torch is loaded only for one that needs it."""

    def __init__(self, options: HalvesOptions) -> None:
        self._options = options
        self._camera: tuple[Any, Corrections] | None = None
        self._device: torch.device | None = None

    def corrections(self, view: View) -> Corrections:
        """Give a view's corrections. Only the last are kept, since a gain is a large image."""
        if not self._camera or self._camera[0] != camera_key(view):
            self._camera = camera_key(view), Corrections(view, self._options.gain_rotation_flip)
        return self._camera[1]

    def write(self, source: Source, outputs: dict[str, Path]) -> dict[str, Any]:
        """Write a source's three sums or stacks, and give its figures."""
        from emrestore.learning.devices import choose_device, describe_device, is_out_of_memory

        options, views = self._options, source.views
        self._device = device = self._device or choose_device(options.device)
        shape, code = _sum_shape(source, options), options.sum_rotation_flip
        size = source.pixel_size_angstrom and source.pixel_size_angstrom * options.bin
        by_angle = sorted(range(len(views)), key=lambda index: views[index].angle_deg)
        figures: dict[int, dict[str, Any]] = {}
        with contextlib.ExitStack() as stack:
            meter = stack.enter_context(
                Meter(f"Summing {source.name} on {describe_device(device)}")
            )
            writers = {}
            for role, which in _SUMS.items():
                layout = Layout.new(shape, size, _labels(source, which, options), is_stack=True)
                writers[role] = stack.enter_context(new_mrc(outputs[role], layout))
            # The first exposure is the brightest, so it shows best how the gain lies.
            for index, view in enumerate(views):
                try:
                    sums, figures[index] = self._sum(source, view, device)
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    raise UserError(
                        f"{device} has too little memory for {view.movie.path}."
                    ) from error
                _check_gain_guess(figures[0], figures[index])
                z = by_angle.index(index)
                for role, write in writers.items():
                    box = slice(z, z + 1), slice(0, shape[1]), slice(0, shape[2])
                    write(box, turned(sums.pop(role), code)[None])
                meter.update((index + 1) / len(views))
        if source.is_series:
            angles = "".join(f"{views[index].angle_deg:.3f}\n" for index in by_angle)
            write_bytes(outputs["angles"], angles.encode())
        notes = _notes(source, list(figures.values()), options)
        for note in notes:
            log.warning("%s: %s", source.name, note)
        log.info("Wrote %s and its halves, from %s.", outputs["full"], _origin(source))
        return {
            "shape": shape,
            "pixel_size_angstrom": size,
            "sum_rotation_flip": code,
            "dose_weighted": any(view.dose for view in views),
            "device": describe_device(device),
            "notes": notes,
            "views": [figures[index] | {"order": index + 1} for index in by_angle],
        }

    def _sum(
        self, source: Source, view: View, device: "torch.device"
    ) -> tuple[dict[str, NDArray[np.float32]], dict[str, Any]]:
        import torch

        from emrestore.tomography.frames import Alignment, align
        from emrestore.tomography.sums import Exposure, sum_frames

        options, count, corrections = self._options, view.movie.shape[0], self.corrections(view)
        corrected, bad_pixels = corrections.frames(view.movie)

        def frame(index: int) -> torch.Tensor:
            return torch.from_numpy(corrected(index)).to(device)

        alignment = Alignment(np.zeros((count, 2)), None)
        if options.align:
            alignment = align(frame, count, options.alignment_band)
        exposure = None
        if view.dose and source.pixel_size_angstrom:
            exposure = Exposure(view.dose, source.pixel_size_angstrom, source.voltage_kv)
        sums = sum_frames(frame, alignment.drift, options.bin, exposure)
        gain = {
            "rotation_flip": corrections.code,
            "divides": corrections.divides,
            "guessed": corrections.is_guess,
        }
        return {role: image.cpu().numpy() for role, image in sums.items()}, {
            "movie": str(view.movie.path),
            "frames": count,
            "angle_deg": view.angle_deg,
            "dose": view.dose,
            "gain": view.gain and {"file": str(view.gain), **gain},
            "mended_pixels": bad_pixels,
            "drift_yx_pixels": alignment.drift.round(3).tolist(),
            "drift_error_pixels": alignment.error_pixels,
        }


def _check_gain_guess(first: dict[str, Any], latest: dict[str, Any]) -> None:
    """Refuse a series whose first movie got a gain that a brighter one shows to lie wrong."""
    guess, gain = first["gain"], latest["gain"]
    is_same_gain = guess and gain and guess["file"] == gain["file"]
    if is_same_gain and guess["rotation_flip"] != gain["rotation_flip"]:
        raise UserError(
            f"{first['movie']} is too faint to show how the gain lies, but {latest['movie']} "
            f"shows it. Give --gain-rotation-flip {gain['rotation_flip']}."
        )


def _labels(source: Source, which: str, options: HalvesOptions) -> list[str]:
    done = ", aligned" * options.align + ", dose-weighted" * any(v.dose for v in source.views)
    labels = [f"emrestore {__version__}: {which}{done}"]
    is_upright = options.sum_rotation_flip == source.views[0].movie.needed_code
    if source.tilt_axis_deg is not None and is_upright:
        # eTomo reads the axis from a title of this form.
        labels.append(f"    Tilt axis angle = {source.tilt_axis_deg:g}, binning = {options.bin}")
    return labels


def _notes(source: Source, views: list[dict[str, Any]], options: HalvesOptions) -> list[str]:
    notes, blind = [*source.notes], [view for view in views if view["drift_error_pixels"] is None]
    if blind and options.align:
        which = f"{len(blind)} of its movies have" if len(views) > 1 else "Its frames have"
        notes.append(f"{which} too little signal to measure drift, and were summed as they are.")
    if guesses := [view["gain"] for view in views if view["gain"] and view["gain"]["guessed"]]:
        notes.append(
            f"The gain's rotation and flip of {guesses[0]['rotation_flip']} is a guess, since the "
            "frames are too faint to show it. Check it, and give --gain-rotation-flip."
        )
    if (needed := source.views[0].movie.needed_code) and not options.sum_rotation_flip:
        how = "mirrored" if needed > 3 else "turned"
        notes.append(
            f"The sums lie as the frames were saved, which is {how} "
            f"from the microscope's own images. --sum-rotation-flip {needed} gives theirs."
        )
    return notes


def _origin(source: Source) -> str:
    if source.is_series:
        return f"{len(source.views)} movies"
    return f"a movie of {source.views[0].movie.shape[0]} frames"
