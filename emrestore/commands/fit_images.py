"""Enlarging one image or stack with an SRes network."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from emrestore import __version__
from emrestore.bindings.mrc.writing import Layout
from emrestore.commands.progress import Meter, log
from emrestore.contract.errors import UserError
from emrestore.contract.image_names import labelled_bar_rows
from emrestore.contract.options.fit import FitUpsampleOptions
from emrestore.contract.volumes import pieces, whole
from emrestore.io.atomic import replacing
from emrestore.io.images import Image
from emrestore.io.images.files import MrcFile
from emrestore.io.images.tiff_writing import Form, write_strips
from emrestore.io.volumes import new_mrc
from emrestore.learning.devices import choose_device, describe_device
from emrestore.learning.model import Model, on_device
from emrestore.learning.networks.sres import SRes
from emrestore.learning.upsampling import known_coefficients, upsampled

_PIXELS_AT_ONCE = 2**20
_LABEL = f"emrestore {__version__}: FIT SRes. The added frequencies are inferred."


def enlarge(
    image: Image, model: Model, options: FitUpsampleOptions, path: Path, as_tiff: bool
) -> dict[str, Any]:
    """Write the result as float32, without any data bar, and give the figures for its record."""
    device, factor = choose_device(options.device), options.factor
    network = cast(SRes, on_device(model.network, device).eval())
    known = known_coefficients(network, factor, options.rings, device)
    shape = image.shape[0], image.shape[1] * factor, image.shape[2] * factor
    size = image.pixel_size_angstrom and image.pixel_size_angstrom / factor

    def planes() -> Iterator[NDArray[np.float32]]:
        with Meter(f"Enlarging {image.name}") as meter:
            for part in pieces(slice(0, shape[0]), max(1, _PIXELS_AT_ONCE // math.prod(shape[1:]))):
                values = image[(part,)].astype(np.float32)
                if not np.isfinite(values).all():
                    raise UserError(f"{image.path} has values that are not finite.")
                yield from upsampled(network, values, factor, known)
                meter.update(part.stop / shape[0])

    if as_tiff:
        sides = shape[shape[0] == 1 :]
        form = Form(sides, "ZYX"[-len(sides) :], np.dtype(np.float32)).calibrated(size)
        with replacing(path) as temporary:
            write_strips(
                temporary, form, (p[rows] for p in planes() for rows in form.strips), _LABEL
            )
    else:
        first = image.files[0]
        labels = first.volume.header.labels if isinstance(first, MrcFile) else []
        kept = [label for label in labels if not labelled_bar_rows([label])]
        with new_mrc(path, Layout.new(shape, size, [*kept, _LABEL], is_stack=True)) as write:
            for z, plane in enumerate(planes()):
                write((slice(z, z + 1), *whole(shape)[1:]), plane[None])
    log.info("Wrote %s. Its added frequencies are inferred, not measured.", path)
    given = {"coefficients_given": int(known.sum()), "coefficients": len(known)}
    return {"device": describe_device(device), "shape": shape, "voxel_size_angstrom": size, **given}
