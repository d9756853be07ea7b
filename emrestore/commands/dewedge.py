"""`emrestore dewedge`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from emrestore.bindings.imod import tables
from emrestore.bindings.mrc.header import read_header
from emrestore.commands import half_tomograms as halves
from emrestore.commands.denoise import restore_all
from emrestore.commands.imaging import angles_of, check_defocus_file, with_ranges
from emrestore.commands.inputs import check_model_file
from emrestore.commands.series import find_series, within_tilt
from emrestore.contract.checks import check_model_suits
from emrestore.contract.errors import UserError
from emrestore.contract.imaging import Imaging, checked_range
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.denoising import DewedgeOptions
from emrestore.contract.pairing import PairPaths, pair_halves
from emrestore.contract.tilt_series import TiltSeries
from emrestore.io.model_header import stored_header


def run(options: DewedgeOptions, outcome: Outcome) -> None:
    """Train unless there is a model to apply, then fill each pair's wedge."""
    check_defocus_file(options)
    if options.model:
        check_model_file(options.model)
        header = stored_header(options.model)
        method, wedge = header.get("method", "cryocare"), header.get("wedge")
        check_model_suits(method, wedge, True, options.has_defocus, options.fine_tune)
    if _are_tomograms(options):
        if options.withhold_beyond:
            raise UserError("--withhold-beyond needs the tilt series. Give that as --input.")
        pairs = halves.given_tomograms(replace(options, angles=None))
        return restore_all(with_ranges(pairs, options, {}), "dewedged", options, outcome)

    inputs = halves.series_inputs(options)
    if options.input and not inputs:
        raise UserError(
            f"--input {options.input[0]} is no tilt series or project. A tomogram's wedge is "
            "filled from its two halves: give --even and --odd."
        )
    found = [] if options.tilt_range else find_series(inputs, options.even, options.odd, options)
    is_ours = not halves.made_by_relion(inputs, options)
    of_series = {series.name: _imaging(series, options, is_ours) for series in found}
    pairs = with_ranges(halves.half_tomograms(options, outcome), options, of_series)
    if options.withhold_beyond:
        return restore_all(pairs, "check", options, outcome, partial(_check, found, options))
    return restore_all(pairs, "dewedged", options, outcome)


def _are_tomograms(options: DewedgeOptions) -> bool:
    """Tell half tomograms from half stacks, which have a plane for each of their angles."""
    if options.input or options.thickness or options.kind == "tilt-series":
        return False
    if options.kind not in ("auto", "volume"):
        raise UserError(f"--kind {options.kind} has no missing wedge.")
    first = pair_halves(options.even, options.odd, [])[0]
    angles = angles_of(first, options) if options.kind == "auto" else None
    return not angles or len(tables.read_angles(angles)) != read_header(first.even).shape[0]


def _imaging(series: TiltSeries, options: DewedgeOptions, is_ours: bool) -> Imaging:
    kept = within_tilt(series, options.withhold_beyond)
    if options.withhold_beyond and len(kept.used) in (0, len(series.used)):
        raise UserError(
            f"{series.source} has no view {'beyond' if kept.used else 'within'} "
            f"{options.withhold_beyond:g}°. Choose another --withhold-beyond."
        )
    angles = kept.used_angles_deg
    return Imaging(checked_range(angles[0], angles[-1], str(series.source)), is_trusted=is_ours)


def _check(
    found: Sequence[TiltSeries], options: DewedgeOptions, pair: PairPaths, result: Path
) -> dict[str, Any]:
    from emrestore.commands.withheld import Withheld

    series = next(series for series in found if series.name == pair.name)
    return Withheld(series, pair, options).figures(result)
