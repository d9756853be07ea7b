"""`emrestore filter`."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from numpy.typing import NDArray

from emrestore import __version__
from emrestore.commands.batch import Item, identities, run_items
from emrestore.commands.image_files import open_inputs, result_item, write_result
from emrestore.commands.progress import Meter, log
from emrestore.contract.errors import Problems
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.segmentation import (
    FILTER_USERS,
    FilterArrayOptions,
    FilterOptions,
    FilterSettings,
)
from emrestore.contract.volumes import Box, Volume, box_shape
from emrestore.io.images import Image


def run(options: FilterOptions, outcome: Outcome) -> None:
    """Filter each volume in 3D, and each plane of anything else by itself."""
    images = open_inputs(options.input, "--input", options, options.kind)
    problems, work = Problems(), []
    inputs = identities(path for image in images for path in image.paths)
    sources = asdict(options.only(FilterSettings))
    for image in images:
        with problems.gather():
            only = len(images) == 1
            item = result_item(image, options.method, options.destination, sources, options, only)
            item.check_place(inputs, options.overwrite, problems)
            work.append((item, partial(_write, image, item, options)))
    problems.raise_any()
    outcome.items += run_items(work)


def pieces(
    stack: Volume, name: str, axes: int, options: FilterArrayOptions
) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Yield a filtered stack in `(z, y, x)` boxes."""
    from emrestore.learning.baselines import filtered
    from emrestore.learning.devices import choose_device, describe_device
    from emrestore.learning.planes import planes_of

    # The Gaussian and the median are scipy's and numpy's.
    device, done = choose_device(options.device if options.method == "nad" else "cpu"), 0
    with Meter(f"Filtering {name} on {describe_device(device)}") as meter:
        for plane in planes_of(stack, name, axes):
            for box, values in filtered(plane, options, device, options.tile_memory_gb):
                yield box, values
                done += math.prod(box_shape(box))
                meter.update(done / math.prod(stack.shape))


def _write(image: Image, item: Item, options: FilterOptions) -> dict[str, Any]:
    axes = 3 if image.kind == "volume" else 2
    used = [name for name, methods in FILTER_USERS.items() if options.method in methods]
    summary = ", ".join([options.method, *(f"{name} {getattr(options, name):g}" for name in used)])
    result = pieces(image, str(image.path), axes, options)
    write_result(item, result, image, options, f"emrestore {__version__}: {summary}")
    log.info("Wrote %s: %s, in %dD.", item.outputs["result"], summary, axes)
    return {"summary": summary, "axes": axes, "shape": image.shape}
