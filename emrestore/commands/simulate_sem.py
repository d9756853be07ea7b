"""`emrestore simulate --cross` and `--input`: scans by a simulated SEM."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from emrestore import __version__
from emrestore.commands.batch import Item, identities
from emrestore.commands.image_files import open_inputs, result_item, write_result
from emrestore.commands.progress import log
from emrestore.contract.errors import Problems
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.sem import SemSceneOptions
from emrestore.contract.options.simulation import SimulateOptions
from emrestore.contract.volumes import Box, whole
from emrestore.io.images import Image, write_tiff
from emrestore.sem.blur import Blur, blurred

_MAX_PIXELS = 2**25
_DRIFT_PX = 3


def run(options: SimulateOptions, outcome: Outcome) -> None:
    """Scan the cross target, or each clean image."""
    sources = asdict(options.only(SemSceneOptions)) | {"seed": options.seed}
    del sources["input"]
    folder, name, problems = options.destination, options.name, Problems()
    images = open_inputs(options.input, "--input", options, "images") if options.input else []
    work = []
    if options.cross:
        outputs = {role: folder / f"{name}_{role}.tif" for role in ("scan", "truth")}
        item = Item(name, folder / f"{name}.scene.json", outputs, sources)
        work.append((item, partial(_crosses, options, item)))
    for index, image in enumerate(images):
        if math.prod(image.shape[1:]) > _MAX_PIXELS:
            problems.add(f"{image.path} is over the limit of {_MAX_PIXELS:,} pixels a slice.")
        item = result_item(image, "scan", folder, sources, options, len(images) == 1)
        work.append((item, partial(_rescan, options, item, image, index)))
    inputs = identities(path for image in images for path in image.paths)
    for item, _ in work:
        item.check_place(inputs, options.overwrite, problems)
    problems.raise_any()
    outcome.items += [item.run(simulate) for item, simulate in work]


def _blur(options: SimulateOptions) -> Blur:
    minor = options.sigma * math.sqrt(2 / (1 + options.astigmatism**2))
    return Blur(minor * options.astigmatism, minor, options.astigmatism_deg)


def _noisy(view: Any, options: SimulateOptions, rng: np.random.Generator) -> Any:
    from emrestore.simulation.sem import add_noise

    return add_noise(view, options.noise_sigma, options.noise_alpha, options.noise_correlation, rng)


def _crosses(options: SimulateOptions, item: Item) -> dict[str, Any]:
    from emrestore.simulation.sem import cross_target, scan_target

    rng = np.random.default_rng(options.seed)
    target = cross_target(options.size, options.angles_deg, options.texture, rng)
    drifts = [[0.0, 0.0], *rng.uniform(-_DRIFT_PX, _DRIFT_PX, (options.scans - 1, 2)).tolist()]
    truth, views = scan_target(target, _blur(options), options.airy, drifts)
    scans = np.stack([_noisy(view, options, rng) for view in views])
    size = options.pixel_size_nm and 10 * options.pixel_size_nm
    write_tiff(item.outputs["scan"], scans if len(scans) > 1 else scans[0], size)
    write_tiff(item.outputs["truth"], truth, size)
    log.info("Wrote %s", " and ".join(map(str, item.outputs.values())))
    return {"blur": asdict(_blur(options)), "drifts_px": drifts}


def _rescan(options: SimulateOptions, item: Item, image: Image, index: int) -> dict[str, Any]:
    rng = np.random.default_rng([options.seed, index])

    def slices() -> Iterator[tuple[Box, Any]]:
        for z in range(image.shape[0]):
            box = (slice(z, z + 1), *whole(image.shape[1:]))
            view = next(blurred(image[box][0], _blur(options), options.airy))
            yield box, _noisy(view, options, rng)[None]

    write_result(item, slices(), image, options, f"emrestore {__version__}: simulated scan")
    log.info("Wrote %s", item.outputs["result"])
    return {"blur": asdict(_blur(options))}
