"""Writing an MRC volume a box at a time."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import IO, Iterable

import mrcfile
import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box


def stream_like(
    path: Path, pieces: Iterable[tuple[Box, NDArray[np.float32]]], like: MrcVolume, label: str
) -> None:
    """Stream boxes that cover a volume into a new float32 file that overlays `like`."""
    extended = like.extended_header() if like.header.extended_header_is_standard else b""
    with mrcfile.new(str(path)) as empty:
        header = empty.header.copy()
    header.mode, header.ispg, header.nsymbt = 2, 1, len(extended)
    header.nz, header.ny, header.nx = header.mz, header.my, header.mx = like.shape
    like.header.copy_geometry(header, label)
    offset, statistics = header.nbytes + len(extended), _Statistics()
    with path.open("r+b") as file:
        # A full disk must fail here: in a mapped page it would kill the process.
        _reserve(file, offset + 4 * math.prod(like.shape))
        for box, values in pieces:
            np.memmap(file, np.float32, "r+", offset, like.shape)[box] = values
            statistics.add(values)
        if not math.isfinite(statistics.squares):
            raise UserError(f"The result for {like.path} is not finite, so it was not kept.")
        header.dmin, header.dmax = statistics.least, statistics.greatest
        header.dmean, header.rms = statistics.mean, math.sqrt(statistics.squares / statistics.count)
        file.seek(0)
        file.write(header.tobytes() + extended)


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
