"""Arrays that live in files, so that no image has to fit in memory."""

import contextlib
import functools
import glob
import itertools
import math
import os
import socket
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.contract.errors import no_room
from emrestore.contract.volumes import Box, Shape
from emrestore.io.atomic import is_in_use, owner_mark

_PREFIX = "emrestore-"
_BAND_PIXELS = 2**21
_MOST_UNPACKED_BYTES = 2**33


class Mapped:
    """An array in a file. Each access maps it anew, so that its pages do not stay resident."""

    def __init__(self, path: Path, dtype: np.dtype[Any], shape: Shape, offset: int = 0) -> None:
        self.path, self.dtype, self.shape, self._offset = path, dtype, shape, offset
        self.nbytes = dtype.itemsize * math.prod(shape)

    @classmethod
    def temporary(cls, dtype: np.dtype[Any], shape: Shape, beside: Path | None = None) -> "Mapped":
        """Make an array of zeros whose file is removed with it."""
        # Under this name, writing `beside` again clears what a killed run has left.
        prefix, folder = (
            (f".{beside.name}.", beside.parent) if beside else (_PREFIX, _tidy_folder())
        )
        handle, name = tempfile.mkstemp(f".{owner_mark()}.part", prefix, folder)
        mapped = cls(Path(name), dtype, shape)
        weakref.finalize(mapped, mapped.path.unlink, missing_ok=True)
        try:
            # A full disk must fail here: in a mapped page it would kill the process.
            os.ftruncate(handle, mapped.nbytes)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(handle, 0, mapped.nbytes)
        except OSError as error:
            raise no_room(folder, error) from error
        finally:
            os.close(handle)
        return mapped

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return np.asarray(np.memmap(self.path, self.dtype, "r", self._offset, self.shape)[index])

    def __setitem__(self, index: Any, values: NDArray[Any]) -> None:
        self.writable()[index] = values

    def writable(self) -> NDArray[Any]:
        """Map the array for writing. Its pages stay resident for as long as this is held."""
        return np.asarray(np.memmap(self.path, self.dtype, "r+", self._offset, self.shape))


@functools.cache
def _tidy_folder() -> Path:
    """Give the temporary folder, rid of the pages that this machine's killed runs unpacked."""
    folder = Path(tempfile.gettempdir())
    for path in folder.glob(f"{_PREFIX}*.{glob.escape(socket.gethostname())}-*.part"):
        if not is_in_use(path):
            with contextlib.suppress(OSError):
                path.unlink()
    return folder


Plane = Mapped | NDArray[Any]
_unpacked: OrderedDict[tuple[object, int], Mapped] = OrderedDict()
_lock = threading.Lock()


def unpacked(key: tuple[object, int], unpack: Callable[[], Mapped]) -> Mapped:
    """Decompress a page only once, while the pages last used fit in 8 GiB of temporary files."""
    with _lock:
        if key not in _unpacked:
            _unpacked[key] = unpack()
            spare = _MOST_UNPACKED_BYTES - sum(page.nbytes for page in list(_unpacked.values()))
            while spare < 0 and len(_unpacked) > 1:
                spare += _unpacked.popitem(last=False)[1].nbytes
        _unpacked.move_to_end(key)
        return _unpacked[key]


def forget(owner: object, pages: int) -> None:
    """Remove the unpacked pages of a file that is no longer open."""
    for index in range(pages):
        _unpacked.pop((owner, index), None)


def bands(height: int, width: int, pixels: int = _BAND_PIXELS) -> list[slice]:
    """Cut an image's rows into bands of about so many pixels."""
    step = max(1, pixels // width)
    return [slice(row, min(height, row + step)) for row in range(0, height, step)]


def planes_in_order(
    pieces: Iterable[tuple[Box, NDArray[Any]]], shape: Shape, beside: Path
) -> Iterator[Plane]:
    """Turn boxes that cover a `(z, y, x)` shape in any order into its planes, as they fill up."""
    waiting: dict[int, Mapped] = {}
    filled: dict[int, int] = {}
    area, wanted = shape[1] * shape[2], 0
    for box, values in pieces:
        for z, part in zip(itertools.count(box[0].start or 0), values):
            if z == wanted and part.size == area:
                yield part
                wanted += 1
            else:
                if z not in waiting:
                    waiting[z] = Mapped.temporary(part.dtype, shape[1:], beside)
                waiting[z][box[1:]] = part
                filled[z] = filled.get(z, 0) + part.size
            while filled.get(wanted) == area:
                yield waiting.pop(wanted)
                wanted += 1
    if wanted != shape[0]:
        raise ValueError(f"the pieces do not cover plane {wanted} exactly once")
