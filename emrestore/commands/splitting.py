"""`emrestore halves` for tilt series that have no frames."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from emrestore import __version__
from emrestore.bindings.imod.tables import table_text
from emrestore.bindings.mrc.header import read_header
from emrestore.bindings.mrc.writing import Layout
from emrestore.commands.batch import Item, fingerprint, identities, run_items
from emrestore.commands.progress import log
from emrestore.commands.series import find_series
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.halves import HalvesOptions
from emrestore.contract.options.tomography import GeometryOptions, SplitOptions, StackOptions
from emrestore.contract.tilt_series import SPLIT_TITLES, TiltSeries, reduced_axis
from emrestore.io.atomic import write_bytes
from emrestore.io.volumes import new_mrc

_HALVES = ("even", "odd")


def run(inputs: Sequence[Path], options: HalvesOptions, outcome: Outcome) -> None:
    """Write two stacks for each series, each with its own angles and transforms."""
    found = find_series(inputs, (), (), GeometryOptions(**vars(options.only(StackOptions))))
    problems, items = Problems(), []
    protected = identities(path for series in found for path in series.files)
    for series in found:
        if (
            options.split == "none"
            or not series.full
            or (series.halves and options.split == "auto")
        ):
            problems.add(
                f"{series.source} has even and odd frames already, or --split is none. To split "
                "its full stack all the same, give --split pixels or --split tilts."
            )
        endings = {"": ".mrc", "_angles": ".tlt"} | ({"_xf": ".xf"} if series.alignment else {})
        outputs = {
            half + role: options.destination / f"{series.name}_{half}{ending}"
            for role, ending in endings.items()
            for half in _HALVES
        }
        settings = dataclasses.asdict(options.only(SplitOptions))
        record = options.destination / f"{series.name}_halves.result.json"
        sources = {"files": fingerprint(series.files), "options": settings}
        items.append(Item(series.name, record, outputs, sources))
        items[-1].check_place(protected, options.overwrite, problems)
    problems.raise_any()
    both = zip(found, items, strict=True)
    outcome.items += run_items((i, partial(_split, s, options, i.outputs)) for s, i in both)


def _split(series: TiltSeries, options: HalvesOptions, outputs: dict[str, Path]) -> dict[str, Any]:
    from emrestore.commands.views import Views
    from emrestore.learning.devices import choose_device

    views, header = Views(series, choose_device(options.device)), read_header(series.full[0].path)
    halving, notes = views.choose_halving(options.split)
    binning = 2 if halving == "pixels" else 1
    if min(views.shape) < binning:
        raise UserError(f"The images of {series.source} are too small to split.")
    shape = tuple(reduced_axis(size, binning)[0] for size in views.shape)
    size = series.pixel_size_angstrom or header.voxel_size_angstrom
    for start, half in enumerate(_HALVES):
        used = series.used if halving == "pixels" else series.used[start::2]
        title = f"emrestore {__version__}: {half} stack, {SPLIT_TITLES[halving]}"
        layout = Layout.new(
            (len(used), *shape),
            size and size * binning,
            [*header.labels, title],
            is_stack=True,
            imod_origin=header.imod_origin,
        )
        with new_mrc(outputs[half], layout) as write:
            for index, view in enumerate(used):
                role = half if halving == "pixels" else "full"
                ((_, image),) = views.reduced(view, halving, [role], binning, antialias=0)
                write(
                    (slice(index, index + 1), *map(slice, (0, 0), shape)), image.cpu().numpy()[None]
                )
        angles = series.reconstruction.angles_deg[used]
        write_bytes(outputs[f"{half}_angles"], table_text(angles).encode())
        if series.alignment:
            transforms = series.alignment.transforms[used] / (1, 1, 1, 1, binning, binning)
            write_bytes(outputs[f"{half}_xf"], table_text(transforms).encode())
    notes += ["They are binned by 2, as the pixel split needs."] * (binning == 2)
    if series.source.suffix.lower() in (".com", ".star"):
        notes.append(
            "These stacks lack the project's positioning, X tilt and local alignments. For half "
            "tomograms that overlay its own, run emrestore reconstruct --split on the project."
        )
    for note in notes:
        log.warning("%s: %s", series.name, note)
    log.info("Wrote %s and %s", outputs["even"], outputs["odd"])
    return {"halves": halving, "binning": binning, "notes": notes}
