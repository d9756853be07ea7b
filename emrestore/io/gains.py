"""Gain references: MRC, TIFF, Thermo's .gain and DigitalMicrograph's DM4."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Shape, describe
from emrestore.io.images.files import reading
from emrestore.io.images.image import is_tiff
from emrestore.io.images.tiff import full_pages, opened_tiff
from emrestore.io.movies import MAX_FRAME_PIXELS

GAIN_ENDING = re.compile(r"\.(mrc|tiff?|gain|dm4)$", re.IGNORECASE)


def read_gain(path: Path) -> NDArray[np.float32]:
    """Read a `(y, x)` gain reference in IMOD's row order. Bad pixels are 0."""
    if is_tiff(path):
        gain = _read_tiff(path)[::-1]
    elif path.suffix.lower() == ".dm4":
        gain = _read_dm4(path)[::-1]
    else:
        volume = MrcVolume(path)
        _check(path, volume.shape)
        gain = np.array(volume.imod_image(0), np.float32)
    gain = np.where(np.isfinite(gain) & (gain > 0), gain, np.float32(0))
    if np.count_nonzero(gain) < 0.75 * gain.size:
        raise UserError(f"{path} is not a gain reference: too many of its values are not above 0.")
    return gain


def _check(path: Path, shape: Shape) -> None:
    if shape[0] > 1 or shape[1] * shape[2] > MAX_FRAME_PIXELS:
        raise UserError(
            f"{path} is {describe(shape)}, but a gain reference is one image of at most "
            f"{MAX_FRAME_PIXELS:,} pixels."
        )


def _read_tiff(path: Path) -> NDArray[np.float32]:
    with opened_tiff(path) as tiff:
        (page,) = full_pages(path, tiff, [tiff.pages.first])
        planes = page.samplesperpixel * (1 if path.suffix.lower() == ".gain" else len(tiff.pages))
        _check(path, (planes, page.imagelength, page.imagewidth))
        gain = np.array(page.asarray(), np.float32)
        for tag in page.tags.values():
            text = tag.value.decode("latin-1") if isinstance(tag.value, bytes) else tag.value
            if isinstance(text, str) and "<defects" in text:
                _mark_thermo_defects(gain, text)
    return gain


def _mark_thermo_defects(gain: NDArray[np.float32], xml: str) -> None:
    """Zero the rows, columns, areas and points that a .gain file lists. Ranges hold both ends."""
    for kind, text in re.findall(r"<(row|col|area|point)>([^<]*)<", xml):
        numbers = [int(word) for word in re.findall(r"\d+", text)]
        if kind in ("row", "col"):
            (gain if kind == "row" else gain.T)[numbers[0] : numbers[-1] + 1] = 0
        else:
            gain[numbers[1] : numbers[-1] + 1, numbers[0] : numbers[-2] + 1] = 0


def _read_dm4(path: Path) -> NDArray[np.float32]:
    import dm4

    with reading(path, "DM4"), path.open("rb") as stream:
        if stream.read(4) != b"\0\0\0\4":
            raise ValueError("it is not of version 4")
        file: Any = dm4.DM4File(stream)
        # A thumbnail may come first.
        image = file.read_directory().named_subdirs["ImageList"].unnamed_subdirs[-1]
        content = image.named_subdirs["ImageData"]
        tags = content.named_subdirs["Dimensions"].unnamed_tags
        width, height, *more = (int(file.read_tag_data(tag)) for tag in tags)
        _check(path, (max(more, default=1), height, width))
        values = np.asarray(file.read_tag_data(content.named_tags["Data"]), np.float32)
        return values.reshape(height, width)
