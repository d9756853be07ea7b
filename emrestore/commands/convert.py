"""The job behind Scipion's import of SEM images: they become MRC files, which all plugins read."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from emrestore import __version__
from emrestore.bindings.mrc.writing import Layout
from emrestore.commands.batch import Item, fingerprint, identities, run_items
from emrestore.commands.image_files import open_inputs
from emrestore.contract.errors import Problems
from emrestore.contract.image_names import EIGHT_BITS, FROM_THE_TOP, bar_label, safe_name
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.images import ConvertOptions, ImageOptions
from emrestore.io.images import Image
from emrestore.io.images.scratch import bands
from emrestore.io.volumes import new_mrc

# Programs disagree on the sign of MRC's bytes, so those get 16 bits.
_TYPES = {"uint8": "uint16", "int8": "int16", "uint16": "uint16", "int16": "int16"}


def run(options: ConvertOptions, outcome: Outcome) -> None:
    """Convert each image. All of them must have a pixel size."""
    images = open_inputs(options.input, "--input", options, options.kind)
    problems, items = Problems(), []
    inputs = identities(path for image in images for path in image.paths)
    settings = dataclasses.asdict(options.only(ImageOptions))
    for image in images:
        if not image.pixel_size_angstrom:
            problems.add(f"{image.path} does not record its pixel size. Give --pixel-size-nm.")
        path = options.destination / f"{safe_name(image.name)}.mrc"
        sources = {"image": fingerprint(image.paths), **settings}
        items.append(Item(image.name, path.with_suffix(".result.json"), {"result": path}, sources))
        items[-1].check_place(inputs, options.overwrite, problems)
    problems.raise_any()
    both = zip(images, items, strict=True)
    outcome.items += run_items(
        (i, partial(_convert, image, i.outputs["result"])) for image, i in both
    )


def _convert(image: Image, path: Path) -> dict[str, Any]:
    labels = [FROM_THE_TOP] * image.files[0].starts_at_top + [f"emrestore {__version__}: imported"]
    labels += [bar_label(image.bar_rows)] * bool(image.bar_rows)
    labels += [EIGHT_BITS] * image.files[0].has_8_bits
    shape = (image.shape[0], *image.files[0].shape[1:])
    dtype = np.dtype(_TYPES.get(image.dtype.name, "float32"))
    layout = Layout.new(
        shape, image.pixel_size_angstrom, labels, dtype=dtype, is_stack=shape[0] == 1
    )
    planes = ((file, z) for file in image.files for z in range(file.shape[0]))
    with new_mrc(path, layout) as write:
        for index, (file, z) in enumerate(planes):
            for rows in bands(*shape[1:]):
                box = (slice(index, index + 1), rows, slice(0, shape[2]))
                write(box, file.grey(z, rows)[None].astype(dtype))
    return {
        "shape": shape,
        "pixel_size_angstrom": image.pixel_size_angstrom,
        "bar_rows": image.bar_rows,
    }
