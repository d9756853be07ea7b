"""Reading an MRC volume a box at a time."""

from __future__ import annotations

import tempfile
import zlib
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc import header as mrc_header
from emrestore.contract.errors import no_room
from emrestore.contract.volumes import Box, whole


class MrcVolume:
    """A `(z, y, x)` volume on disk.

    Each read maps the file anew. That costs microseconds, and it lets a run hold any number of
    volumes, with no open files and no mapped pages left behind.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = mrc_header.read_header(path)
        self.shape = self.header.shape

    def __getitem__(self, box: Box) -> NDArray[Any]:
        stored = self._map(self.dtype)
        if not self.header.is_four_bit:
            return stored[box]
        packed = stored[box[:2]]
        pixels = np.empty((*packed.shape[:-1], 2 * packed.shape[-1]), np.uint8)
        pixels[..., 0::2], pixels[..., 1::2] = packed & 15, packed >> 4
        return pixels[..., : self.shape[2]][(slice(None), slice(None), *box[2:])]

    def imod_image(self, index: int, as_stored: bool = False) -> NDArray[Any]:
        """Read one section with the values that IMOD gets, and its rows unless `as_stored`."""
        image: NDArray[Any] = self[(slice(index, index + 1),)][0]
        if image.dtype == np.int8:
            image = image.view(np.uint8) ^ np.uint8(128)
        return image[::-1] if self.header.imod_flips_rows and not as_stored else image

    def extended_header(self) -> bytes:
        """Read the bytes between the header and the voxels."""
        with mrc_header.open_stream(self.path) as stream:
            return stream.read(self.header.data_offset)[1024:]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values that are read."""
        if self.header.dtype != np.int8:
            return self.header.dtype
        signed = self.header.bytes_are_signed
        if signed is None:
            # The wrong reading wraps around, and so has the larger spread.
            middle = self._map(np.dtype(np.int8))[self.shape[0] // 2]
            signed = bool(middle.std() < middle.view(np.uint8).std())
        return np.dtype(np.int8 if signed else np.uint8)

    def _map(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        try:
            source = self._unpacked if mrc_header.is_compressed(self.path) else self.path
            offset, shape = self.header.data_offset, self.header.stored_shape
            return np.asarray(np.memmap(source, dtype, "r", offset, shape))
        except (OSError, ValueError, EOFError, zlib.error) as error:
            raise mrc_header.unreadable(self.path, error) from error

    @cached_property
    def _unpacked(self) -> IO[bytes]:
        # It has no name, so that not even a killed run leaves it behind.
        file = tempfile.TemporaryFile()  # noqa: SIM115 - lives with self
        with mrc_header.open_stream(self.path) as stream:
            while chunk := stream.read(min(2**24, self.header.file_bytes - file.tell())):
                try:
                    file.write(chunk)
                    file.flush()
                except OSError as error:
                    raise no_room(tempfile.gettempdir(), error) from error
        mrc_header.check_length(self.path, self.header, file.tell())
        return file


def read_array(volume: MrcVolume) -> NDArray[np.float32]:
    """Read a whole volume."""
    return np.array(volume[whole(volume.shape)], np.float32)
