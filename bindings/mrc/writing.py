"""Writing an MRC volume or stack a box at a time."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Callable, Iterable, Iterator, Sequence

import mrcfile
import numpy as np
from numpy.typing import DTypeLike, NDArray

from emrestore.bindings.mrc.header import mark_unsigned_bytes, set_imod_angles
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, Shape, pieces

Write = Callable[[Box, "NDArray[Any]"], None]
# Sums over so many values stay exact enough in float32, and in the processor's cache.
_RUN_VALUES = 2**17
_ONES = np.ones(_RUN_VALUES, np.float32)


@dataclass(frozen=True)
class Layout:
    """All of a new file but its values and their statistics."""

    fields: Any
    dtype: np.dtype[Any]
    extended: bytes = b""

    @classmethod
    def new(
        cls,
        shape: Shape,
        voxel_size_angstrom: float | None,
        labels: Sequence[str],
        *,
        dtype: DTypeLike = np.float32,
        is_stack: bool = False,
        imod_origin: Sequence[float] = (0, 0, 0),
        imod_angles: Sequence[float] = (0,) * 6,
    ) -> Layout:
        """Describe a `(z, y, x)` file. The origin is `(x, y, z)`, as IMOD is to read it."""
        fields = np.zeros((), mrcfile.dtypes.HEADER_DTYPE).view(np.recarray)
        fields.map, fields.nversion = b"MAP ", 20141
        fields.machst = mrcfile.utils.machine_stamp_from_byte_order("=")
        fields.cellb, fields.mapc, fields.mapr, fields.maps = (90, 90, 90), 1, 2, 3
        dtype = np.dtype(dtype).newbyteorder("=")
        fields.mode = 0 if dtype == np.uint8 else mrcfile.utils.mode_from_dtype(dtype)
        fields.nz, fields.ny, fields.nx = fields.mz, fields.my, fields.mx = shape
        fields.ispg, fields.mz = (0, 1) if is_stack else (1, shape[0])
        fields.cella = tuple(
            (voxel_size_angstrom or 0) * int(n) for n in (fields.mx, fields.my, fields.mz)
        )
        # IMOD negates the origin of an MRC2014 file.
        fields.origin = tuple(0 - value for value in imod_origin)
        set_imod_angles(fields, imod_angles)
        # As IMOD does, a full list keeps its first label and loses the next.
        kept = [label.encode("ascii", "replace") for label in [*labels[:1], *labels[1:][-9:]]]
        fields.label, fields.nlabl = kept + [b""] * (10 - len(kept)), len(kept)
        return cls(fields, dtype)

    @classmethod
    def like(
        cls, source: MrcVolume, label: str, *, dtype: DTypeLike = np.float32, is_stack: bool = False
    ) -> Layout:
        """Describe a file that overlays `source`, and has its labels and one more."""
        header = source.header
        layout = cls.new(
            source.shape, None, [*header.labels, label], dtype=dtype, is_stack=is_stack
        )
        fields = layout.fields
        header.copy_geometry(fields)
        if is_stack:
            fields.cella.z, fields.mz = fields.cella.z / fields.mz, 1
        extended = source.extended_header() if header.extended_header_is_standard else b""
        fields.nsymbt = len(extended)
        return cls(fields, layout.dtype, extended)

    @property
    def shape(self) -> Shape:
        """The size as `(z, y, x)`."""
        return int(self.fields.nz), int(self.fields.ny), int(self.fields.nx)


@contextlib.contextmanager
def writing(path: Path, layout: Layout) -> Iterator[Write]:
    """Give a function that writes a box. The boxes must cover the file, each voxel once.

    Values for an integer file are rounded and clipped. Threads may write at the same time.
    """
    fields, shape, dtype = layout.fields.copy(), layout.shape, layout.dtype
    offset, statistics = fields.nbytes + len(layout.extended), _Statistics()

    def write(box: Box, values: NDArray[Any]) -> None:
        if dtype.kind in "iu" and values.dtype != dtype:
            _check_finite(float(values.sum(dtype=np.float64)))
            values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        if values.shape[2] < shape[2]:
            np.memmap(file, dtype, "r+", offset, shape)[box] = values
        for part in pieces(slice(0, len(values)), max(1, _RUN_VALUES // values[0].size)):
            planes = np.ascontiguousarray(values[part], dtype)
            statistics.add(planes.reshape(-1))
            # Whole rows go by a plain write, which is twice as fast as filling mapped pages.
            rows_are_whole = planes.shape[2] == shape[2]
            for z, plane in enumerate(
                planes if rows_are_whole else (), (box[0].start or 0) + part.start
            ):
                start = offset + (z * shape[1] + (box[1].start or 0)) * shape[2] * dtype.itemsize
                _write_at(file, plane, start)

    with path.open("w+b") as file:
        # A full disk must fail here: in a mapped page it would kill the process.
        _reserve(file, offset + dtype.itemsize * math.prod(shape))
        yield write
        _check_finite(statistics.squares)
        fields.dmin, fields.dmax = statistics.least, statistics.greatest
        fields.dmean, fields.rms = statistics.mean, math.sqrt(statistics.squares / statistics.count)
        if dtype == np.uint8:
            mark_unsigned_bytes(fields)
        file.seek(0)
        file.write(fields.tobytes() + layout.extended)


def stream(path: Path, boxes: Iterable[tuple[Box, NDArray[Any]]], layout: Layout) -> None:
    """Write boxes that cover a file."""
    with writing(path, layout) as write:
        for box, values in boxes:
            write(box, values)


def _check_finite(total: float) -> None:
    if not math.isfinite(total):
        raise UserError("The result is not finite, so it was not kept.")


def _write_at(file: IO[bytes], plane: NDArray[Any], start: int) -> None:
    content = plane.reshape(-1).view(np.uint8)
    while content.size:
        done = os.pwrite(file.fileno(), content.data, start)
        content, start = content[done:], start + done


def _reserve(file: IO[bytes], length: int) -> None:
    file.truncate(length)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, length)


class _Statistics:
    """Running extremes, mean, and sum of squared deviations (Chan's pairwise update)."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0
        self.least, self.greatest = math.inf, -math.inf
        self._lock = threading.Lock()

    def add(self, values: NDArray[Any]) -> None:
        for start in range(0, values.size, _RUN_VALUES):
            run = values[start : start + _RUN_VALUES].astype(np.float32, copy=False)
            least, greatest = float(run.min()), float(run.max())
            mean, squares = _moments(run)
            if mean**2 * run.size > 4 * squares:
                # So far from zero, the sums have cancelled.
                pivot = np.float32(mean)
                offset, squares = _moments(run - pivot)
                mean = float(pivot) + offset
            with self._lock:
                self.least, self.greatest = min(self.least, least), max(self.greatest, greatest)
                step, share = mean - self.mean, run.size / (self.count + run.size)
                self.squares += max(squares, 0) + step**2 * self.count * share
                self.mean += step * share
                self.count += run.size


def _moments(run: NDArray[np.float32]) -> tuple[float, float]:
    """Give the mean, and the sum of squared deviations."""
    mean = float(run @ _ONES[: run.size]) / run.size
    return mean, float(run @ run) - mean**2 * run.size
