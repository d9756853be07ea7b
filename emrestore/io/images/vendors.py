"""What a TIFF file's tags say of its pixel size, its data bar and its axes."""

import contextlib
import math
import re
from typing import Any

import tifffile

from emrestore.contract.image_names import labelled_bar_rows

_TESCAN_TAG = 50431
#: Zeiss gives its pixel size for an image of this width, whatever was stored.
_ZEISS_WIDTH = 1024
_ANGSTROMS = {
    **dict.fromkeys(("a", "å", "\\u00c5", "\\u212b", "angstrom", "angstroms"), 1.0),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 10.0),
    **dict.fromkeys(("um", "μm", "\\u00b5m", "micron", "microns", "micrometer"), 1e4),
    "pm": 0.01,
    "mm": 1e7,
    "m": 1e10,
}
_RESOLUTION_UNITS = {2: 2.54e8, 3: 1e8, 4: 1e7, 5: 1e4}
# Coarser resolutions are those of a screen or a printer.
_COARSEST_RESOLUTION_ANGSTROM = 1e4
_ODD_TAGS = (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError)


def pixel_size_angstrom(tiff: Any) -> float | None:
    """Give the width of a pixel. A user's calibration comes before the microscope's."""
    for reader in (_imagej, _ome, _zeiss, _thermo, _tescan, _resolution):
        with contextlib.suppress(*_ODD_TAGS):
            if 0 < (size := float(reader(tiff))) < math.inf:
                return float(f"{size:.7g}")
    return None


def spacing_angstrom(tiff: Any) -> float | None:
    """Give the distance between slices, which ImageJ and OME record."""
    with contextlib.suppress(*_ODD_TAGS):
        imagej = tiff.imagej_metadata or {}
        unit = str(imagej.get("zunit") or imagej["unit"]).casefold()
        return float(imagej["spacing"]) * _ANGSTROMS[unit]
    with contextlib.suppress(*_ODD_TAGS):
        return _ome_size(ome_pixels(tiff), "Z")
    return None


def ome_pixel_sizes(tiff: Any) -> list[float]:
    """Give the pixel size in Å of each image in an OME file that has one."""
    sizes = []
    for pixels in _ome_images(tiff):
        with contextlib.suppress(*_ODD_TAGS):
            sizes.append(_ome_size(pixels, "X"))
    return sizes


def data_bar_rows(tiff: Any) -> int | None:
    """Give the height of the data bar, which Thermo, Tescan and our own results record."""
    if rows := labelled_bar_rows([str(tiff.pages.first.software)]):
        return rows
    height, width = tiff.pages.first.imagelength, tiff.pages.first.imagewidth
    with contextlib.suppress(*_ODD_TAGS):
        scan = tiff.fei_metadata["Image"]
        if scan["ResolutionX"] == width and 0 < scan["ResolutionY"] <= height:
            return int(height - scan["ResolutionY"])
    with contextlib.suppress(*_ODD_TAGS):
        if (rows := int(_tescan_field(tiff, b"ImageStripSize"))) < height:
            return rows
    return None


def ome_pixels(tiff: Any) -> dict[str, Any]:
    """Give the attributes of the first image in an OME file, or nothing."""
    return next(iter(_ome_images(tiff)), {})


def _ome_images(tiff: Any) -> list[dict[str, Any]]:
    with contextlib.suppress(*_ODD_TAGS, SyntaxError):
        image = tifffile.xml2dict(tiff.ome_metadata or "<none/>")["OME"]["Image"]
        return [dict(one["Pixels"]) for one in (image if isinstance(image, list) else [image])]
    return []


def _per_pixel(tiff: Any) -> float:
    pixels, units = tiff.pages.first.tags["XResolution"].value
    return float(units / pixels)


def _imagej(tiff: Any) -> float:
    return _per_pixel(tiff) * _ANGSTROMS[str(tiff.imagej_metadata["unit"]).casefold()]


def _ome(tiff: Any) -> float:
    return _ome_size(ome_pixels(tiff), "X")


def _ome_size(pixels: dict[str, Any], axis: str) -> float:
    unit = str(pixels.get(f"PhysicalSize{axis}Unit", "um")).casefold()
    return float(pixels[f"PhysicalSize{axis}"]) * _ANGSTROMS[unit]


def _zeiss(tiff: Any) -> float:
    metres = tiff.sem_metadata[""][3]
    return float(metres * 1e10 * _ZEISS_WIDTH / tiff.pages.first.imagewidth)


def _thermo(tiff: Any) -> float:
    return float(tiff.fei_metadata["Scan"]["PixelWidth"]) * 1e10


def _tescan(tiff: Any) -> float:
    return _tescan_field(tiff, b"PixelSizeX") * 1e10


def _tescan_field(tiff: Any, name: bytes) -> float:
    content = bytes(tiff.pages.first.tags[_TESCAN_TAG].value)
    return float(re.findall(name + rb"=([-+.\deE]+)", content)[0])


def _resolution(tiff: Any) -> float:
    size = _per_pixel(tiff) * _RESOLUTION_UNITS[tiff.pages.first.resolutionunit]
    return size if size < _COARSEST_RESOLUTION_ANGSTROM else 0
