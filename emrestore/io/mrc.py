"""MRC volumes, read and written a box at a time."""

import math
import os
import tempfile
import zlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import mrcfile
import numpy as np
from numpy.typing import NDArray

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, whole
from emrestore.io import mrc_header
from emrestore.io.atomic import replacing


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
        return self._map(self._dtype)[box]

    def extended_header(self) -> bytes:
        """Read the bytes between the header and the voxels."""
        with mrc_header.open_stream(self.path) as stream:
            return stream.read(self.header.data_offset)[1024:]

    @cached_property
    def _dtype(self) -> np.dtype[Any]:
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
            source = self._unpacked.name if mrc_header.is_compressed(self.path) else self.path
            return np.asarray(np.memmap(source, dtype, "r", self.header.data_offset, self.shape))
        except (OSError, ValueError, EOFError, zlib.error) as error:
            raise mrc_header.unreadable(self.path, error) from error

    @cached_property
    def _unpacked(self) -> IO[bytes]:
        file = tempfile.NamedTemporaryFile(prefix="emrestore-")  # noqa: SIM115 - lives with self
        with mrc_header.open_stream(self.path) as stream:
            while chunk := stream.read(min(2**24, self.header.file_bytes - file.tell())):
                file.write(chunk)
        file.flush()
        mrc_header.check_length(self.path, self.header, file.tell())
        return file


def write_like(
    path: Path, pieces: Iterable[tuple[Box, NDArray[np.float32]]], like: MrcVolume, label: str
) -> None:
    """Stream boxes that cover a volume into a float32 file that overlays `like`."""
    extended = like.extended_header() if like.header.extended_header_is_standard else b""
    with replacing(path) as temporary:
        with mrcfile.new(temporary) as empty:
            header = empty.header.copy()
        header.mode, header.ispg, header.nsymbt = 2, 1, len(extended)
        header.nz, header.ny, header.nx = header.mz, header.my, header.mx = like.shape
        like.header.copy_geometry(header, label)
        offset, statistics = header.nbytes + len(extended), _Statistics()
        with temporary.open("r+b") as file:
            # A full disk must fail here: in a mapped page it would kill the process.
            _reserve(file, offset + 4 * math.prod(like.shape))
            for box, values in pieces:
                np.memmap(file, np.float32, "r+", offset, like.shape)[box] = values
                statistics.add(values)
            if not math.isfinite(statistics.squares):
                raise UserError(
                    f"{path} was not written: the model gave values that are not finite."
                )
            header.dmin, header.dmax = statistics.least, statistics.greatest
            header.dmean, header.rms = (
                statistics.mean,
                math.sqrt(statistics.squares / statistics.count),
            )
            file.seek(0)
            file.write(header.tobytes() + extended)


def write_array(path: Path, array: NDArray[np.float32], voxel_size_angstrom: float) -> None:
    """Write a volume that has no file behind it."""
    with replacing(path) as temporary:
        mrcfile.write(temporary, array, voxel_size=voxel_size_angstrom)


def read_array(volume: MrcVolume) -> NDArray[np.float32]:
    """Read a whole volume."""
    return np.array(volume[whole(volume.shape)], np.float32)


def _reserve(file: IO[bytes], length: int) -> None:
    file.truncate(length)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, length)


class _Statistics:
    """Running extremes, mean, and sum of squared deviations (Chan's pairwise update)."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0
        self.least, self.greatest = math.inf, -math.inf

    def add(self, values: NDArray[np.float32]) -> None:
        for plane in values:
            self.least = min(self.least, float(plane.min()))
            self.greatest = max(self.greatest, float(plane.max()))
            exact = plane.astype(np.float64)
            mean = float(exact.mean())
            exact -= mean
            step, share = mean - self.mean, plane.size / (self.count + plane.size)
            self.squares += float(np.einsum("ij,ij", exact, exact)) + step**2 * self.count * share
            self.mean += step * share
            self.count += plane.size
