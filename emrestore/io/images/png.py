"""PNG files."""

import weakref
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.PngImagePlugin import PngImageFile, PngInfo

from emrestore.bindings.mrc.header import MOST_DEFLATION, truncated
from emrestore.contract.image_names import labelled_bar_rows
from emrestore.io.images import scratch
from emrestore.io.images.files import ImageFile, Result, reading
from emrestore.io.images.tiff_writing import Form, write_strips
from emrestore.io.images.tones import Tones

# A PNG is decoded and encoded in one piece.
_MOST_BYTES = 2**31
_PIXEL_SIZE = "Pixel size (angstrom)"


class PngFile(ImageFile):
    """A PNG image of 8 or 16 bits."""

    def __init__(self, path: Path) -> None:
        self.path, self._key = path, object()
        with reading(path, "PNG"), PngImageFile(path) as png:
            self.shape, self._mode, self._info = (1, png.height, png.width), png.mode, png.info
            samples, palette = len(png.getbands()), None
            if png.mode == "P" and png.palette:
                palette = np.frombuffer(bytes(png.palette.palette), np.uint8).reshape(-1, 3)
            self.pixel_size_angstrom = float(png.info.get(_PIXEL_SIZE, 0)) or None
            self.bar_rows = labelled_bar_rows([str(png.info.get("Software"))]) or None
            if samples > 1 and ";16" in str(png.tile[0].args):
                raise ValueError("it has 16-bit colour. Save it as 16-bit grey")
            # A pixel may be one bit.
            if png.height * png.width > 8 * MOST_DEFLATION * path.stat().st_size:
                raise truncated(path)
        self.tones = Tones(samples, palette)
        self.check_size(_MOST_BYTES // (4 if samples > 1 else 2))
        weakref.finalize(self, scratch.forget, self._key, 1)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the grey values."""
        return np.dtype(np.uint16 if self._mode.startswith("I") else np.uint8)

    def stored(self, z: int, rows: slice, columns: slice = slice(None)) -> NDArray[Any]:
        """Read `(y, x, samples)` as the file has them."""
        return scratch.unpacked((self._key, 0), self._unpack)[rows, columns]

    def _unpack(self) -> scratch.Mapped:
        _, height, width = self.shape
        page = scratch.Mapped.temporary(self.dtype, (height, width, self.tones.samples))
        with reading(self.path, "PNG"), PngImageFile(self.path) as png:
            for rows in scratch.bands(height, width):
                page[rows] = np.atleast_3d(np.asarray(png.crop((0, rows.start, width, rows.stop))))
        return page

    def write_result(self, path: Path, result: Result) -> None:
        """Write a PNG with this one's texts, or a TIFF if the result has another type."""
        size = result.pixel_size_angstrom or self.pixel_size_angstrom
        if result.dtype != self.dtype:
            form = Form(self.shape[1:], "YX", result.dtype).calibrated(size)
            strips = (samples for *_, samples in self.result_bands(result, form.strips))
            write_strips(path, form, strips, result.software)
            return
        _, height, width = self.shape
        self.stored(0, slice(0, 1))  # The decoder's memory is free again before more is taken.
        png = PIL.Image.new({"1": "L", "I": "I;16"}.get(self._mode, self._mode), (width, height))
        for _, rows, samples in self.result_bands(result, scratch.bands(height, width)):
            band = PIL.Image.frombytes(png.mode, (width, len(samples)), samples.tobytes())
            png.paste(band, (0, rows.start))
        if self.tones.palette is not None:
            png.putpalette(self.tones.palette.tobytes())
        texts = {str(key): text for key, text in self._info.items() if isinstance(text, str)}
        texts |= {"Software": result.software} | ({_PIXEL_SIZE: repr(size)} if size else {})
        chunks = PngInfo()
        for key, text in texts.items():
            chunks.add_text(key, text)
        png.save(path, "PNG", pnginfo=chunks, dpi=self._info.get("dpi"), compress_level=3)
