"""`emrestore export`."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from emrestore.bindings import relion
from emrestore.bindings.imod.geometry import ROTATED, make_plan
from emrestore.bindings.imod.stacks import check_halves_belong, write_stack
from emrestore.bindings.imod.writing import project_texts, safe_name
from emrestore.bindings.mrc.header import read_header
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import Layout
from emrestore.commands.batch import Item, fingerprint, identities, run_items
from emrestore.commands.progress import log
from emrestore.commands.reconstruct import check_plan
from emrestore.commands.series import find_series, sort_out
from emrestore.commands.star_results import StarResults
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome, Record
from emrestore.contract.options.tomography import ExportOptions, GeometryOptions
from emrestore.contract.pairing import find_volumes
from emrestore.contract.tilt_series import TiltSeries
from emrestore.contract.volumes import describe, whole
from emrestore.io.atomic import replacing, write_bytes
from emrestore.io.volumes import new_mrc

_LEAST_OVERLAY = 0.5


def run(options: ExportOptions, outcome: Outcome) -> None:
    """Write one project into `--output`, or several into folders of it, or a STAR file."""
    if options.format == "relion":
        return _to_relion(options, outcome)
    found = find_series(options.input, options.even, options.odd, options)
    tomograms = _tomograms([series.name for series in found], options)
    files = [*(path for series in found for path in series.files), *tomograms.values()]
    problems, projects, is_many = Problems(), [], len(found) > 1 or options.watch
    for series in found:
        with problems.gather():
            name = safe_name(series.name)
            folder = options.destination / name if is_many else options.destination
            projects.append(_Project(series, folder, tomograms.get(series.name), options))
            projects[-1].item.check_place(identities(files), options.overwrite, problems)
    if len({project.item.record_path for project in projects}) < len(projects):
        problems.add("Two series have names that IMOD cannot tell apart. Export them one by one.")
    problems.raise_any()
    outcome.items += run_items((project.item, project.write) for project in projects)


def _tomograms(names: Sequence[str], options: ExportOptions) -> dict[str, Path]:
    """Give each series' denoised tomogram, if any are given."""
    problems = Problems()
    files = find_volumes(options.tomogram, "--tomogram", problems)
    problems.raise_any()
    if len(names) == len(files) == 1:
        return {names[0]: files[0]}
    by_stem = {file.stem: file for file in files}
    found = {name: by_stem[stem] for name in names if (stem := f"{name}_denoised") in by_stem}
    if files and (lacking := [name for name in names if name not in found]):
        raise UserError(f"--tomogram has no {lacking[0]}_denoised.mrc.")
    return found


def _to_relion(options: ExportOptions, outcome: Outcome) -> None:
    stars, rest = sort_out(options.input, "auto")
    if rest or {star.suffix.lower() for star in stars} != {".star"} or not options.tomogram:
        raise UserError(
            "--format relion adds --tomogram to an --input that is a tomograms.star. RELION needs "
            "doses and defoci that other projects lack, so import those with RELION itself."
        )
    tomograms = _tomograms([name for s in stars for name in relion.read_tomograms(s)], options)
    star = StarResults(stars, options)
    star.write({name: {"denoised": file} for name, file in tomograms.items()}, made_here=False)
    outcome.items.append(Record("tomograms", "done", outputs={"star": str(star.path.absolute())}))


def _does_not_fit(tomogram: Path, series: TiltSeries, cause: str) -> UserError:
    return UserError(
        f"{tomogram} does not overlay the tomogram of {series.source}: {cause}. Export the very "
        "project or series that it was made from, with the same options."
    )


class _Project:
    """One series as an IMOD project."""

    def __init__(
        self, series: TiltSeries, folder: Path, tomogram: Path | None, options: ExportOptions
    ) -> None:
        check_plan(series, None)
        if options.bin not in (None, make_plan(series).binning):
            raise UserError(f"{series.source} is exported at its own binning. Leave out --bin.")
        name, self._series = safe_name(series.name), series
        self._texts = project_texts(series, name, sys.executable)
        # Without a full stack, the halves' sum stands for it.
        self._stacks = {f"{name}.mrc": [series.full] if series.full else list(series.halves or ())}
        for half, stack in zip(("even", "odd"), series.halves or ()):
            self._stacks[f"{name}_{half}.mrc"] = [stack]
        self._tomogram = tomogram and (MrcVolume(tomogram), self._layout_of(tomogram))
        outputs = {file: folder / file for file in (*self._stacks, *self._texts)}
        outputs |= {"denoised": folder / f"{name}_denoised.mrc"} if tomogram else {}
        sources = {
            "files": fingerprint([*series.files, *filter(None, [tomogram])]),
            "options": dataclasses.asdict(options.only(GeometryOptions)),
        }
        self.item = Item(series.name, folder / f"{name}_export.result.json", outputs, sources)

    def write(self) -> dict[str, Any]:
        """Write every file."""
        outputs = self.item.outputs
        check_halves_belong(self._series)
        if self._tomogram:
            self._check_overlay(self._tomogram[0].path)
        for file, parts in self._stacks.items():
            with replacing(outputs[file]) as temporary:
                write_stack(temporary, parts, self._series.pixel_size_angstrom)
        for file, text in self._texts.items():
            write_bytes(outputs[file], text.encode(errors="surrogateescape"))
        if self._tomogram:
            volume, layout = self._tomogram
            with new_mrc(outputs["denoised"], layout) as write:
                for z in range(volume.shape[0]):
                    box = slice(z, z + 1), *whole(volume.shape)[1:]
                    write(box, volume[box])
        log.info("Wrote the IMOD project %s", self.item.record_path.parent)
        return {"notes": list(self._series.notes)}

    def _check_overlay(self, tomogram: Path) -> None:
        from emrestore.commands.tomograms import coarse_overlay

        fit = coarse_overlay(self._series, tomogram, self._binning, self.item.outputs["denoised"])
        if fit < _LEAST_OVERLAY:
            raise _does_not_fit(tomogram, self._series, f"they correlate at {fit:.2f}")

    def _layout_of(self, tomogram: Path) -> Layout:
        """Give a tomogram the header by which 3dmod fits models to it, at its own binning."""
        header, own = read_header(tomogram), make_plan(self._series)
        binning = round(own.binning * own.geometry.shape[2] / header.shape[2])
        self._binning = max(binning, 1)
        plan = make_plan(self._series, self._binning)
        if plan.geometry.shape != header.shape:
            raise UserError(
                f"{tomogram} is {describe(header.shape)}, but {self._series.source} gives "
                f"{describe(own.geometry.shape)}. Give the same --thickness and --bin as it had."
            )
        moved = (
            np.abs(np.subtract(header.imod_origin, plan.origin)).max() / plan.voxel_size_angstrom
        )
        if np.allclose(header.imod_angles, ROTATED) and moved > 0.3:
            raise _does_not_fit(tomogram, self._series, "its header has another origin")
        size, labels = plan.voxel_size_angstrom, header.labels
        return Layout.new(header.shape, size, labels, imod_origin=plan.origin, imod_angles=ROTATED)
