"""Dose-fractionated movies: MRC, TIFF and EER, with their rows in IMOD's order."""

import math
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc.header import truncated
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Shape, describe
from emrestore.io.images import vendors
from emrestore.io.images.image import is_tiff
from emrestore.io.images.tiff import full_pages, opened_tiff

#: Gives frame `index` as a `(y, x)` array of counts, which must not be changed.
RawFrames = Callable[[int], NDArray[Any]]
MAX_FRAMES, MAX_FRAME_PIXELS, MAX_DECODED_BYTES = 1000, 2**28, 2**34
_EER_COMPRESSIONS, _EER_NOTES_TAG = (65000, 65001, 65002), 65001
_LEAST_SIDE = 16
#: IMOD's codes for the values of an EER file's orientation tag.
_ORIENTATION_CODES = {2: 4, 3: 2, 4: 6, 5: 5, 6: 3, 7: 7, 8: 1}


class Movie:
    """A movie's header. Only `load` touches the frames."""

    #: `(frames, y, x)`. The frames of an EER file are its fractions.
    shape: Shape
    #: The frames in the file, before those of an EER file are summed.
    stored_frames: int
    pixel_size_angstrom: float | None
    #: What the program that saved it has noted, a line each.
    titles: list[str]

    def __init__(self, path: Path, eer_fractions: int) -> None:
        self.path, self.is_eer, self._is_packed, self._decoded_bytes = path, False, False, 0
        self._orientation = 1
        self._volume = None if is_tiff(path) else MrcVolume(path)
        if self._volume:
            header = self._volume.header
            self.shape, self.titles = header.shape, header.labels
            self.stored_frames = header.shape[0]
            self.pixel_size_angstrom = header.voxel_size_angstrom
        else:
            with opened_tiff(path) as tiff:
                self._read_tags(tiff, eer_fractions)

    def _read_tags(self, tiff: Any, eer_fractions: int) -> None:
        pages = self._pages(tiff)
        first = pages[0]
        if first.shaped[1] * first.shaped[4] > 1 or first.dtype is None:
            raise UserError(f"{self.path} is not a movie: its pages are not grey images.")
        self.is_eer = first.compression in _EER_COMPRESSIONS
        self.titles = tiff.pages.first.description.splitlines()
        self.pixel_size_angstrom = vendors.pixel_size_angstrom(tiff)
        packing = all(words in "".join(self.titles[:1]) for words in ("SerialEMCCD", "4 bits pack"))
        self._is_packed = packing and first.bitspersample == 8
        count, width = len(pages) * first.shaped[0], first.imagewidth * (1 + self._is_packed)
        self.stored_frames = count
        if self.is_eer:
            self._read_eer_notes(str(tiff.pages.first.tags.valueof(_EER_NOTES_TAG, "")), count)
            count, self._orientation = min(count, eer_fractions), first.tags.valueof(274, 1)
        self.shape = (count, first.imagelength, width)
        self._decoded_bytes = math.prod(self.shape) * first.dtype.itemsize

    def _read_eer_notes(self, xml: str, count: int) -> None:
        about = dict(re.findall(r'name="([^"]+)"[^>]*>([^<]+)<', xml))
        if count < int(about.get("numberOfFrames", 0)):
            raise truncated(self.path)
        # Without a calibration, this is the size on the sensor.
        if 0 < (size := float(about.get("sensorPixelSize.width", 0))) < 1e-7:
            self.pixel_size_angstrom = float(f"{size * 1e10:.6g}")
        self.titles = [about.get("eerGainReference", "")]

    def _pages(self, tiff: Any) -> list[Any]:
        # An EER file may begin with a summed image.
        events = [page for page in tiff.pages if page.compression in _EER_COMPRESSIONS]
        return full_pages(self.path, tiff, events)

    def check(self) -> None:
        """Refuse a movie that cannot be split, or that is over a limit."""
        count, *sides = self.shape
        if count < 2:
            raise UserError(f"{self.path} has one frame, and halves need a movie of two or more.")
        if min(sides) < _LEAST_SIDE or math.prod(sides) > MAX_FRAME_PIXELS or count > MAX_FRAMES:
            raise UserError(
                f"{self.path} is {describe(self.shape)}. A movie may have up to {MAX_FRAMES:,} "
                f"frames, from {_LEAST_SIDE} pixels a side to {MAX_FRAME_PIXELS:,} in all."
            )
        if self._decoded_bytes > MAX_DECODED_BYTES:
            raise UserError(f"{self.path} is over the limit of 16 GiB for a decoded movie.")

    def title_code(self, word: str) -> int | None:
        """Give the rotation code that SerialEM noted after "r/f" or "need"."""
        noted = [title for title in self.titles if " r/f " in title]
        match = re.search(rf" {word} ([0-7])\b", "\n".join(noted))
        return int(match[1]) if match else None

    @property
    def needed_code(self) -> int:
        """The rotation and flip that would give the sums the microscope's own orientation."""
        return _ORIENTATION_CODES.get(self._orientation) or self.title_code("need") or 0

    def load(self) -> RawFrames:
        """Decode the frames into memory, or for an MRC file read each when it is asked for."""
        if self._volume:
            return partial(self._mrc_frame, self._volume, _is_shifted(self._volume))
        with opened_tiff(self.path) as tiff, ThreadPoolExecutor(_threads()) as pool:
            tiff.filehandle.set_lock(True)
            pages = self._pages(tiff)
            pages[0].init_decode()
            if self.is_eer:
                groups = np.array_split(np.arange(len(pages)), self.shape[0])
                frames = list(pool.map(_count_events, ([pages[i] for i in g] for g in groups)))
            else:
                frames = [plane for page in pool.map(self._decode, pages) for plane in page]
        return lambda index: frames[index][::-1]

    def _decode(self, page: Any) -> NDArray[Any]:
        values: NDArray[Any] = page.asarray(squeeze=False, maxworkers=1)[:, 0, :, :, 0]
        if self._is_packed:
            values = np.stack([values & 15, values >> 4], -1).reshape(-1, *self.shape[1:])
        return values

    @staticmethod
    def _mrc_frame(volume: MrcVolume, is_shifted: bool, index: int) -> NDArray[Any]:
        image = volume.imod_image(index)
        return image if is_shifted or volume.dtype != np.int8 else image.astype(np.int16) - 128


def _is_shifted(volume: MrcVolume) -> bool:
    """Tell whether signed bytes are counts less 128, as IMOD stores them, or the counts."""
    if volume.dtype != np.int8:
        return False
    first, second = volume[slice(2), slice(None, None, 1 + volume.shape[1] // 512)].astype(float)
    # A few values below zero may be hot pixels that have wrapped around.
    if volume.header.is_from_imod or np.mean(first < 0) > 0.01:
        return True
    # Counts vary by as much as their mean. Scaled ones vary more, but then they pile up at zero.
    mean, variance = first.mean(), np.var(first - second) / 2
    return bool(mean**2 > 4 * variance and 0.7 < variance / (mean + 128) < 1.5)


def _count_events(pages: list[Any]) -> NDArray[Any]:
    counts = np.zeros(pages[0].shape, np.min_scalar_type(len(pages)))
    for page in pages:
        # Adding strip by strip spares a copy of each of the many frames.
        for events, (_, _, top, _, _), _ in page.segments(maxworkers=1):
            if events is not None:
                counts[top : top + events.shape[1]] += events[0, :, :, 0].view(np.uint8)
    return counts


def _threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else min(8, os.cpu_count() or 1)
