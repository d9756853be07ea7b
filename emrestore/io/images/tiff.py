"""TIFF files: plain, BigTIFF, ImageJ and OME, with any compression."""

import contextlib
import logging
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from emrestore.bindings.mrc.header import truncated
from emrestore.contract.errors import UserError
from emrestore.contract.volumes import describe
from emrestore.io.images import scratch, vendors
from emrestore.io.images.files import ImageFile, Result, reading
from emrestore.io.images.tiff_writing import Form, write_strips
from emrestore.io.images.tones import Tones

# None, LZW, Deflate (twice), LZMA and Zstandard. Others become LZW.
_KEPT_COMPRESSIONS = (1, 5, 8, 32946, 34925, 50000)
# Make, model, orientation, date, artist and copyright, and then vendors' private tags.
_KEPT_TAGS, _FIRST_PRIVATE_TAG = (271, 272, 274, 306, 315, 33432), 32768
_BYTE_TYPES, _IMAGEJ_TAGS = (1, 2, 7), (50838, 50839)
_KEPT_IMAGEJ = ("unit", "spacing", "finterval", "tunit", "yunit", "zunit", "mode", "Info", "Labels")
# ImageJ's function from stored integers to values, its coefficients, and their unit.
_IMAGEJ_VALUES = ("cf", *(f"c{index}" for index in range(5)), "vunit")
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_MOST_SEGMENT_BYTES = 2**31
# Zstandard packs a blank page best of all, into 4 bytes for each 128 KiB.
_MOST_PACKING = 2**15


class _Damage(logging.Filter):
    """Gathers tifffile's errors, which it only logs, and drops its notes on odd tags."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and "TiffPages" in record.getMessage():
            self.messages.append(record.getMessage())
        return False


@contextlib.contextmanager
def opened_tiff(path: Path) -> Iterator[Any]:
    """Open a TIFF file, and refuse one whose chain of pages is cut."""
    damage, logger = _Damage(), logging.getLogger("tifffile")
    logger.addFilter(damage)
    try:
        with reading(path, "TIFF"), tifffile.TiffFile(path) as tiff:
            if not tiff.pages:
                raise truncated(path)
            yield tiff
    finally:
        logger.removeFilter(damage)
    if damage.messages:
        raise truncated(path)


def full_pages(path: Path, tiff: Any, chosen: Sequence[Any] = ()) -> list[Any]:
    """Give the chosen pages, or all but thumbnails. They must be whole, and alike."""
    pages = list(chosen or [page for page in tiff.pages if not page.is_reduced] or tiff.pages)
    for page in pages:
        if (page.shaped, page.dtype) != (pages[0].shaped, pages[0].dtype):
            raise UserError(
                f"{path} has pages of {describe(pages[0].shape)} {pages[0].dtype} and of "
                f"{describe(page.shape)} {page.dtype}. Save them as separate files."
            )
        if not _is_whole(page, tiff.filehandle.size):
            raise truncated(path)
    return pages


def _is_whole(page: Any, file_bytes: int) -> bool:
    """Tell whether all strips or tiles are there, and could hold the pixels that are claimed."""
    starts, lengths = page.dataoffsets, page.databytecounts
    # tifffile would fill a missing one with zeros.
    if not 0 < math.prod(page.chunked) <= min(len(starts), len(lengths)) or 0 in (
        *starts,
        *lengths,
    ):
        return False
    packing = 1 if page.compression == 1 else _MOST_PACKING
    is_enough = page.size * page.bitspersample <= 8 * packing * min(sum(lengths), file_bytes)
    return bool(is_enough and max(map(sum, zip(starts, lengths))) <= file_bytes)


class TiffFile(ImageFile):
    """The pages of a TIFF file, as planes. Uncompressed ones are read in place."""

    def __init__(self, path: Path) -> None:
        self.path, self._key = path, object()
        with opened_tiff(path) as tiff:
            pages = full_pages(path, tiff)
            first = pages[0]
            separate, depth, height, width, samples = first.shaped
            if first.dtype is None or first.dtype.kind not in "buif" or samples > 4:
                raise UserError(f"{path} does not hold grey images. Save it as 8, 16 or 32 bits.")
            _check_content(path, tiff, first)
            self._page_shape = (separate * depth, height, width, samples)
            self._dtype = np.dtype(np.uint8 if first.dtype.kind == "b" else first.dtype)
            self._on_disk = self._dtype.newbyteorder(tiff.byteorder)
            self._pages = [(p.offset, p.dataoffsets[0] if p.is_final else None) for p in pages]
            self._add_pages_without_tags(tiff, first)
            self.shape = (len(self._pages) * separate * depth, height, width)
            self.check_size()
            if not first.is_final and math.prod(first.chunks) > _MOST_SEGMENT_BYTES:
                raise UserError(f"{path} has strips over the limit of 2 GiB. Save it in tiles.")
            self.tones = Tones(samples, _palette(first))
            self.pixel_size_angstrom = vendors.pixel_size_angstrom(tiff)
            self._spacing = vendors.spacing_angstrom(tiff)
            self.bar_rows = vendors.data_bar_rows(tiff)
            self._form = self._read_form(tiff, first)
        self.has_one_axis = sum(size > 1 for size in self._form.shape[:-2]) <= 1
        weakref.finalize(self, scratch.forget, self._key, len(self._pages))

    def _add_pages_without_tags(self, tiff: Any, first: Any) -> None:
        """Beyond 4 GiB, ImageJ writes tags for the first page only."""
        count = (tiff.imagej_metadata or {}).get("images", 1)
        if count > 1 and len(self._pages) == 1 and first.is_final:
            start = first.dataoffsets[0]
            if start + count * first.nbytes > tiff.filehandle.size:
                raise truncated(self.path)
            self._pages = [(0, start + index * first.nbytes) for index in range(count)]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the grey values."""
        return self._dtype

    def stored(self, z: int, rows: slice, columns: slice = slice(None)) -> NDArray[Any]:
        """Read `(y, x, samples)` as the file has them."""
        index, plane = divmod(z, self._page_shape[0])
        tags_at, values_at = self._pages[index]
        if values_at is None:
            page = scratch.unpacked((self._key, index), partial(self._unpack, index, tags_at))
        else:
            page = scratch.Mapped(self.path, self._on_disk, self._page_shape, values_at)
        with reading(self.path, "TIFF"):
            return page[plane, rows, columns]

    def _unpack(self, index: int, tags_at: int) -> scratch.Mapped:
        unpacked = scratch.Mapped.temporary(self._dtype, self._page_shape)
        with opened_tiff(self.path) as tiff:
            tiff.filehandle.seek(tags_at)
            page: Any = tifffile.TiffPage(tiff, index=index)
            target, since = unpacked.writable(), 0
            for values, (sample, z, y, x, _), _ in page.segments(maxworkers=1, buffersize=2**24):
                if values is None:
                    continue
                z += sample * page.imagedepth
                for rows in scratch.bands(*values.shape[1:3]):
                    band = values[:, rows]
                    place = target[z:, y + rows.start :, x:][tuple(map(slice, band.shape))]
                    place[...] = band[tuple(map(slice, place.shape))]
                    if (since := since + band.nbytes) > 2**26:
                        target, since = unpacked.writable(), 0
        return unpacked

    def _read_form(self, tiff: Any, first: Any) -> Form:
        flavour, metadata, sizes = "", {}, {}
        if pixels := vendors.ome_pixels(tiff):
            flavour = "ome"
            metadata = {k: v for k, v in pixels.items() if k.startswith(("PhysicalSize", "Time"))}
            order = str(pixels.get("DimensionOrder", "XYZCT"))[:1:-1]
            sizes = {axis: pixels.get(f"Size{axis}", 1) for axis in order}
        elif imagej := tiff.imagej_metadata:
            flavour = "imagej"
            metadata = {k: imagej[k] for k in (*_KEPT_IMAGEJ, *_IMAGEJ_VALUES) if k in imagej}
            names = {"T": "frames", "Z": "slices", "C": "channels"}
            sizes = {axis: imagej.get(name, 1) for axis, name in names.items()}
        if math.prod(sizes.values()) != self.shape[0]:
            sizes = {"Z": self.shape[0]}
        sizes = {axis: size for axis, size in sizes.items() if size > 1}
        tags: dict[str, Any] = {
            "extratags": list(_kept_tags(tiff, first)),
            "photometric": "miniswhite" if first.photometric == 0 else "minisblack",
        }
        if all(first.tags.valueof(name, (0, 0))[1] for name in ("XResolution", "YResolution")):
            tags["resolution"] = tuple(first.tags[f"{axis}Resolution"].value for axis in "XY")
            tags["resolutionunit"] = first.resolutionunit
        if first.description and not tiff.is_shaped:
            tags["description"] = first.description.encode()
        return Form(
            (*sizes.values(), *self.shape[1:]),
            "".join(sizes) + "YX",
            self._dtype,
            flavour=flavour,
            metadata=metadata,
            bigtiff=tiff.is_bigtiff,
            compression=first.compression if first.compression in _KEPT_COMPRESSIONS else 5,
            tags=tags,
        )

    def write_result(self, path: Path, result: Result) -> None:
        """Write a TIFF file with this one's axes, compression, palette and vendor tags."""
        form, tones = replace(self._form, dtype=result.dtype), self.tones
        if result.dtype == self.dtype and tones.palette is not None:
            colormap = np.zeros((3, 256**self.dtype.itemsize), np.uint16)
            colormap[:, : len(tones.palette)] = tones.palette.T.astype(np.uint16) * 257
            form = replace(form, tags=form.tags | {"photometric": "palette", "colormap": colormap})
        elif result.dtype == self.dtype and tones.samples > 1:
            colour = {"photometric": "rgb"} if tones.samples > 2 else {}
            form = replace(form, samples=tones.samples, tags=form.tags | colour)
        if result.dtype != self.dtype:
            kept = {key: value for key, value in form.metadata.items() if key not in _IMAGEJ_VALUES}
            form = replace(form, metadata=kept)
        if size := result.pixel_size_angstrom:
            form = form.calibrated(size, self._spacing and self.new_spacing(self._spacing, size))
        strips = (samples for *_, samples in self.result_bands(result, form.strips))
        write_strips(path, form, strips, result.software)


def _check_content(path: Path, tiff: Any, page: Any) -> None:
    if page.compression in _JPEG_COMPRESSIONS:
        raise UserError(
            f"{path} has JPEG compression, which has changed the noise. Use the original."
        )
    # Unless told otherwise, tifffile marks any stack of three or four planes as RGB.
    is_stack = tiff.is_shaped and page.dtype.itemsize > 1
    if page.photometric == 2 and page.shaped[0] > 1 and not is_stack:
        raise UserError(
            f"{path} is a colour image. Save the signal as grey or, if it is a stack from "
            'tifffile, with photometric="minisblack".'
        )
    sizes = vendors.ome_pixel_sizes(tiff)
    if sizes and max(sizes) > 1.01 * min(sizes):
        raise UserError(
            f"{path} holds images with pixels of {min(sizes) / 10:g} and of {max(sizes) / 10:g} "
            "nm. Save them as separate files."
        )


def _palette(page: Any) -> NDArray[np.uint8] | None:
    if page.photometric != 3 or page.colormap is None:
        return None
    # Some writers store 8-bit colours, against the standard.
    colours = page.colormap.T
    return np.asarray(colours >> 8 if colours.max() > 255 else colours, np.uint8)


def _kept_tags(tiff: Any, page: Any) -> Iterator[tuple[int, int, int, Any, bool]]:
    for tag in page.tags.values():
        is_private = tag.code >= _FIRST_PRIVATE_TAG and tag.code not in _IMAGEJ_TAGS
        if tag.dtype in _BYTE_TYPES and (is_private or tag.code in _KEPT_TAGS):
            tiff.filehandle.seek(tag.valueoffset)
            yield tag.code, int(tag.dtype), tag.count, tiff.filehandle.read(tag.count), True
        elif tag.code in _KEPT_TAGS:
            yield tag.code, int(tag.dtype), tag.count, tag.value, True
