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
from emrestore.contract.image_names import FROM_THE_TOP, labelled_bar_rows
from emrestore.contract.options.fit import FitUpsampleOptions
from emrestore.contract.volumes import Shape, pieces, whole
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
        sides, step = shape[shape[0] == 1 :], 1 if image.files[0].starts_at_top else -1
        form = Form(sides, "ZYX"[-len(sides) :], np.dtype(np.float32)).calibrated(size)
        strips = (plane[::step][rows] for plane in planes() for rows in form.strips)
        with replacing(path) as temporary:
            write_strips(temporary, form, strips, _LABEL)
    else:
        with new_mrc(path, _layout(image, shape, size, factor)) as write:
            for z, plane in enumerate(planes()):
                write((slice(z, z + 1), *whole(shape)[1:]), plane[None])
    log.info("Wrote %s. Its added frequencies are inferred, not measured.", path)
    given = {"coefficients_given": int(known.sum()), "coefficients": len(known)}
    return {"device": describe_device(device), "shape": shape, "voxel_size_angstrom": size, **given}


def _layout(image: Image, shape: Shape, size: float | None, factor: int) -> Layout:
    """Describe a file over the same field as the input, with finer pixels in x and y."""
    if not isinstance(first := image.files[0], MrcFile):
        return Layout.new(shape, size, [FROM_THE_TOP, _LABEL], is_stack=True)
    header = first.volume.header
    labels = [label for label in header.labels if not labelled_bar_rows([label])]
    place: dict[str, Any] = {"imod_origin": header.imod_origin, "imod_angles": header.imod_angles}
    layout = Layout.new(shape, size, [*labels, _LABEL], is_stack=header.is_stack, **place)
    old, new = header.fields, layout.fields
    if size and header.voxel_size_angstrom and min(old.my, old.mz) > 0:
        scale = size * factor / header.voxel_size_angstrom
        new.cella.y = scale * old.cella.y / old.my / factor * new.my
        new.cella.z = scale * old.cella.z / old.mz * new.mz
    return layout
