"""`emrestore deconvolve`."""

from dataclasses import asdict
from functools import partial
from typing import Any

from emrestore import __version__
from emrestore.commands.batch import Item, identities, run_items
from emrestore.commands.image_files import open_inputs, result_item, write_result
from emrestore.commands.progress import log
from emrestore.commands.scans import Scan, ScanSettings
from emrestore.contract.errors import Problems
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.sem import DeconvolveOptions, RestorationOptions
from emrestore.contract.psf_plots import noise_text
from emrestore.io.images import Image


def run(options: DeconvolveOptions, outcome: Outcome) -> None:
    """Restore each image, and each slice of a stack by itself."""
    problems, work = Problems(), []
    with problems.gather():
        settings = ScanSettings(options)
    with problems.gather():
        images = open_inputs(options.input, "--input", options, options.kind)
    problems.raise_any()
    files = [options.psf, options.noise, *(path for image in images for path in image.paths)]
    inputs = identities(filter(None, files))
    tag = "deconvolved" if options.method == "nlms-scd" else "denoised"
    for image in images:
        with problems.gather():
            size = image.pixel_size_angstrom and image.pixel_size_angstrom / 10
            scan = settings.scan(image, str(image.path), size)
            sources = asdict(options.only(RestorationOptions))
            sources |= {"blur": scan.blur and asdict(scan.blur), "noise": settings.noise_fields}
            item = result_item(image, tag, options.destination, sources, options, len(images) == 1)
            item.check_place(inputs, options.overwrite, problems)
            work.append((item, partial(_write, image, scan, item, options)))
    problems.raise_any()
    outcome.items += run_items(work)


def _write(image: Image, scan: Scan, item: Item, options: DeconvolveOptions) -> dict[str, Any]:
    label = f"emrestore {__version__}: {options.method.upper()}"
    write_result(item, scan.pieces(), image, options, label)
    figures = scan.figures()
    result = item.outputs["result"]
    place = result if len(item.outputs) == 1 else result.parent
    log.info("Wrote %s, on %s. %s.", place, figures["device"], noise_text(figures["noise"]))
    return figures
