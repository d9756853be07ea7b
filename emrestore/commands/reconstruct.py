"""`emrestore reconstruct`, and the half tomograms that `denoise` and `train` make on the way."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from emrestore.bindings.imod.geometry import make_plan
from emrestore.commands.batch import Item, Work, at_end, fingerprint, identities, run_items
from emrestore.commands.series import find_series
from emrestore.commands.star_results import StarResults
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.base import DeviceOptions, Options, OutputOptions
from emrestore.contract.options.tomography import ReconstructOptions, TomogramOptions
from emrestore.contract.tilt_series import TiltSeries

VOLUME_ENDINGS = (".mrc", ".rec", ".map")


def run(options: ReconstructOptions, outcome: Outcome) -> None:
    """Reconstruct each series, and its halves if it has any or is to be split."""
    found = find_series(options.input, options.even, options.odd, options)
    output, places = options.destination, []
    is_file = check_one_file(output, len(found))
    for series in found:
        is_halved = series.halves or series.earlier_split or options.split != "none"
        marks = {"full": ""} | ({"even": "_even", "odd": "_odd"} if is_halved else {})
        places.append(
            {
                role: output.with_stem(output.stem + mark)
                if is_file
                else output / f"{series.name}{mark}_rec.mrc"
                for role, mark in marks.items()
            }
        )
    star = StarResults([] if is_file else [series.source for series in found], options)
    outcome.items += run_items(reconstructions(found, places, options))
    at_end(star.write_records)


def reconstructions(
    found: Sequence[TiltSeries], places: Sequence[Mapping[str, Path]], options: Options
) -> list[tuple[Item, Work]]:
    """Check every series and its outputs, and give the work of making them."""
    settings, problems, items = options.only(TomogramOptions), Problems(), []
    inputs = identities(path for series in found for path in series.files)
    for series, outputs in zip(found, places, strict=True):
        with problems.gather():
            check_plan(series, settings.bin)
        sources: dict[str, Any] = {
            "files": fingerprint(series.files),
            "options": dataclasses.asdict(settings),
        }
        sources["views"] = series.used
        record = next(iter(outputs.values())).with_suffix(".result.json")
        items.append(Item(series.name, record, dict(outputs), sources))
        items[-1].check_place(inputs, options.only(OutputOptions).overwrite, problems)
    problems.raise_any()
    device = options.only(DeviceOptions).device
    return [
        (item, partial(_make, series, settings, device, item))
        for series, item in zip(found, items, strict=True)
    ]


def check_one_file(output: Path, count: int) -> bool:
    """Tell whether `--output` is itself the result, and refuse that for several."""
    is_file = output.suffix.lower() in VOLUME_ENDINGS
    if is_file and count > 1:
        raise UserError(
            f"--output {output} is one file, but there are {count} tomograms. Give a folder."
        )
    return is_file


def check_plan(series: TiltSeries, binning: int | None) -> None:
    """Refuse a series whose tomogram has no thickness, or is too large."""
    if series.reconstruction.thickness is None:
        raise UserError(f"Give --thickness for {series.source}, in unbinned pixels.")
    make_plan(series, binning)


def _make(series: TiltSeries, options: TomogramOptions, device: str, item: Item) -> dict[str, Any]:
    from emrestore.commands.tomograms import make_tomograms

    return make_tomograms(series, options, device, item.outputs)
