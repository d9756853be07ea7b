"""`emrestore psf`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.commands.batch import Item, fingerprint, identities
from emrestore.commands.image_files import open_inputs
from emrestore.commands.progress import log, tell
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import IMAGE_ENDING
from emrestore.contract.jobs import Outcome, to_json
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.options.sem import MAX_SCANS, PsfOptions
from emrestore.contract.psf_file import FORMAT_VERSION
from emrestore.contract.psf_plots import blur_text, noise_text
from emrestore.contract.volumes import centred, describe
from emrestore.io.atomic import write_bytes
from emrestore.io.images import Image

_MAX_PIXELS, _MAX_PIXELS_IN_ALL = 4096 * 3072, 2**27


def run(options: PsfOptions, outcome: Outcome) -> None:
    """Measure one field, and print what was found."""
    images, path = open_inputs(options.input, "--input", options, "images"), options.destination
    _check_scans(images)
    if IMAGE_ENDING.search(path.name):
        raise UserError(f"--output {path} is an image's name. Give a folder, or a NAME.json.")
    if path.suffix.lower() != ".json":
        path /= f"{images[0].name}_{'noise' if options.noise_only else 'psf'}.json"
    outputs = {"result": path}
    if not options.noise_only:
        outputs["report"] = path.with_suffix(".report.png")
    paths = [file for image in images for file in image.paths]
    sources = {"scans": fingerprint(paths), "noise_only": options.noise_only}
    sources |= asdict(options.only(ImageOptions))
    item, problems = (
        Item(images[0].name, path.with_suffix(".result.json"), outputs, sources),
        Problems(),
    )
    item.check_place(identities(paths), options.overwrite, problems)
    problems.raise_any()
    outcome.items.append(record := item.run(partial(_measure, images, item)))
    if record.status == "done":
        if not options.noise_only:
            tell(f"{blur_text(record.figures)}.")
        tell(f"{noise_text(record.figures['noise'])}.")
        for note in record.figures["notes"]:
            log.warning("%s", note)


def _check_scans(images: Sequence[Image]) -> None:
    first, count = images[0], sum(image.shape[0] for image in images)
    way_out = "Give repeated scans of one field, or only one scan."
    if count > MAX_SCANS:
        raise UserError(f"There are {count} scans, over the limit of {MAX_SCANS}. {way_out}")
    for image in images[1:]:
        if image.shape[1:] != first.shape[1:]:
            raise UserError(
                f"{first.path} is {describe(first.shape[1:])} but {image.path} is "
                f"{describe(image.shape[1:])}. {way_out}"
            )
        sizes = first.pixel_size_angstrom, image.pixel_size_angstrom
        if sizes[0] and sizes[1] and not math.isclose(sizes[0], sizes[1], rel_tol=0.01):
            raise UserError(f"{first.path} and {image.path} differ in pixel size. {way_out}")


def _read_scans(images: Sequence[Image]) -> tuple[list[str], list[NDArray[np.float32]]]:
    """Give each scan's name and values. Of large scans, the middle is enough."""
    shape, count = images[0].shape[1:], sum(image.shape[0] for image in images)
    most = min(_MAX_PIXELS, _MAX_PIXELS_IN_ALL // count)
    height = min(shape[0], max(math.isqrt(most), most // shape[1]))
    sides = height, min(shape[1], most // height)
    box = centred(shape, sides)
    if sides != shape:
        log.info("Measuring the middle %s pixels.", describe(sides))
    names, scans = [], []
    for image in images:
        for z in range(image.shape[0]):
            names.append(f"page {z + 1} of {image.path}" if image.shape[0] > 1 else str(image.path))
            scans.append(image[(slice(z, z + 1), *box)][0].astype(np.float32))
            if not np.isfinite(scans[-1]).all():
                raise UserError(f"{names[-1]} has pixels that are NaN or infinite.")
    return names, scans


def _measure(images: Sequence[Image], item: Item) -> dict[str, Any]:
    from emrestore.quality.psf_report import describe_psf, psf_png
    from emrestore.sem.repeats import Repeats

    repeats = Repeats(*_read_scans(images))
    size = next((one.pixel_size_angstrom / 10 for one in images if one.pixel_size_angstrom), None)
    psf = repeats.psf() if "report" in item.outputs else None
    noise = asdict(repeats.noise) | {"sigma": math.sqrt(max(0, repeats.noise.variance_at_zero))}
    fields = {
        "format_version": FORMAT_VERSION,
        "pixel_size_nm": size,
        **(describe_psf(psf, size) if psf else {"notes": []}),
        "noise": noise,
        "levels": np.percentile(repeats.mean, (0.5, 99.5)).tolist(),
        "shifts_px": repeats.shifts,
    }
    if psf:
        write_bytes(item.outputs["report"], psf_png(item.name, repeats.mean, psf, fields))
    write_bytes(item.outputs["result"], to_json(fields).encode())
    log.info("Wrote %s", " and ".join(map(str, item.outputs.values())))
    return {name: value for name, value in fields.items() if name != "profile"}
