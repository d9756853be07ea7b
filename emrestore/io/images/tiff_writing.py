"""Writing a TIFF file a strip at a time."""

import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from emrestore import __version__
from emrestore.contract.volumes import Shape
from emrestore.io.atomic import replacing
from emrestore.io.images.scratch import bands

_STRIP_PIXELS = 2**18
# Offsets end at 4 GiB, and LZW can make noise half as large again.
_CLASSIC_BYTES = 2**32 * 0.6
_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_NOT_OME_TYPES = ("int64", "uint64", "float16")


@dataclass(frozen=True)
class Form:
    """All of a TIFF file but its values. `shape` and `axes` leave out the samples."""

    shape: Shape
    axes: str
    dtype: np.dtype[Any]
    samples: int = 1
    #: "imagej", "ome", or "" for neither.
    flavour: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    bigtiff: bool = False
    compression: int = 1
    #: More arguments of tifffile's `write`.
    tags: dict[str, Any] = field(default_factory=dict)

    @property
    def strips(self) -> list[slice]:
        """The rows of each of a page's strips."""
        return bands(self.shape[-2], self.shape[-1], _STRIP_PIXELS)

    def calibrated(
        self, pixel_size_angstrom: float | None, spacing_angstrom: float | None = None
    ) -> "Form":
        """Record a pixel size, and the spacing of slices, where Fiji finds them."""
        if not pixel_size_angstrom:
            return self
        size_nm = pixel_size_angstrom / 10
        needs_ome = self.flavour == "ome" or self.dtype.name not in _IMAGEJ_TYPES or self.bigtiff
        if needs_ome and self.dtype.name not in _NOT_OME_TYPES:
            sizes = {f"PhysicalSize{axis}": size_nm for axis in "XY"}
            sizes |= {"PhysicalSizeZ": spacing_angstrom / 10} if spacing_angstrom else {}
            units = {f"{name}Unit": "nm" for name in sizes}
            kept = self.metadata if self.flavour == "ome" else {}
            return replace(self, flavour="ome", metadata=kept | sizes | units)
        old = ("spacing", "yunit", "zunit")
        metadata = {key: value for key, value in self.metadata.items() if key not in old}
        metadata |= {"spacing": spacing_angstrom / 10} if spacing_angstrom else {}
        tags = self.tags | {"resolution": (1 / size_nm,) * 2, "resolutionunit": 1}
        return replace(self, flavour="imagej", metadata=metadata | {"unit": "nm"}, tags=tags)


def write_strips(path: Path, form: Form, strips: Iterable[NDArray[Any]], label: str) -> None:
    """Write the strips of each page in turn."""
    shape, axes = form.shape, form.axes
    tags: dict[str, Any] = {"photometric": "minisblack"} | form.tags
    if form.samples > 1:
        shape, axes, tags["planarconfig"] = (*shape, form.samples), axes + "S", "contig"
    metadata: dict[str, Any] = form.metadata | {"axes": axes}
    flavour = form.flavour
    if flavour:
        tags.pop("description", None)
    if flavour == "imagej":
        metadata |= {key: _escaped(metadata[key]) for key in metadata if key.endswith("unit")}
        if form.dtype.name not in _IMAGEJ_TYPES or ("colormap" in tags and form.dtype != np.uint8):
            # tifffile does not write these as ImageJ's, but the description still holds the unit.
            flavour, tags["description"] = "", tifffile.imagej_description(shape, **metadata)
    is_large = form.dtype.itemsize * math.prod(shape) > _CLASSIC_BYTES
    # ImageJ reads its own uncompressed files at any size, and has no BigTIFF.
    bigtiff = form.bigtiff or (is_large and (form.flavour != "imagej" or form.compression != 1))
    encode = tifffile.TIFF.COMPRESSORS[form.compression]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ImageJ")
        kinds: dict[str, Any] = {"imagej": flavour == "imagej", "ome": flavour == "ome"}
        with tifffile.TiffWriter(path, bigtiff=bigtiff, **kinds) as writer:
            writer.write(
                (bytes(encode(np.ascontiguousarray(strip).tobytes())) for strip in strips),
                shape=shape,
                dtype=form.dtype,
                compression=form.compression,
                rowsperstrip=form.strips[0].stop,
                metadata=metadata if flavour else None,
                software=label.encode("ascii", "replace").decode(),
                **tags,
            )


def _escaped(unit: Any) -> str:
    """Spell a unit such as µm in ASCII, as ImageJ does."""
    return re.sub(r"[^ -~]", lambda match: f"\\u{ord(match[0]):04X}", str(unit))


def write_tiff(path: Path, array: NDArray[Any], pixel_size_angstrom: float | None = None) -> None:
    """Write a `(y, x)` or `(z, y, x)` array that has no file behind it."""
    form = Form(array.shape, "ZYX"[-array.ndim :], array.dtype).calibrated(pixel_size_angstrom)
    strips = (plane[rows] for plane in array.reshape(-1, *array.shape[-2:]) for rows in form.strips)
    with replacing(path) as temporary:
        write_strips(temporary, form, strips, f"emrestore {__version__}")
