"""Reading an MRC header as loosely as IMOD does, and making a strict one that means the same."""

from __future__ import annotations

import bz2
import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import mrcfile
import numpy as np

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Shape, describe

MAX_SIDE = 2**15
MAX_VOXELS = 2**36
_MAX_EXTENDED_BYTES = 2**28
_MODES = (0, 1, 2, 6, 12)
_IMOD_STAMP = 1146047817
_SIGNED_BYTES, _INVERTED_ORIGIN = 1, 4
_EXTENDED_TYPES = (b"CCP4", b"MRCO", b"SERI", b"AGAR", b"FEI1", b"FEI2", b"HDF5")
_VERSIONS = (20140, 20141)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


@dataclass(frozen=True)
class MrcHeader:
    """An MRC file's header. `fields` is mrcfile's record of it."""

    fields: Any

    @property
    def shape(self) -> Shape:
        """The size as `(z, y, x)`. A single image has a z of 1."""
        return int(self.fields.nz), int(self.fields.ny), int(self.fields.nx)

    @property
    def data_offset(self) -> int:
        """The byte at which the voxels begin."""
        return 1024 + int(self.fields.nsymbt)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The voxels' type, with bytes taken as signed. See `bytes_are_signed`."""
        dtype: np.dtype[Any] = mrcfile.utils.data_dtype_from_header(self.fields)
        return dtype

    @property
    def file_bytes(self) -> int:
        """The length that the file must have."""
        return self.data_offset + math.prod(self.shape) * self.dtype.itemsize

    @property
    def bytes_are_signed(self) -> bool | None:
        """Whether mode 0 is signed, which older programs left open. None if it does not say."""
        if self._imod_flags is not None:
            return bool(self._imod_flags & _SIGNED_BYTES)
        if self.fields.dmin >= 0 and self.fields.dmax > 127:
            return False
        if self.fields.nversion in _VERSIONS or self.fields.dmin < 0 < self.fields.dmax < 128:
            return True
        return None

    @property
    def voxel_size_angstrom(self) -> float | None:
        """The size along x, or None for 0 and exactly 1, which writers put when they lack it."""
        size = float(self.fields.cella.x) / int(self.fields.mx) if self.fields.mx > 0 else 0.0
        return round(size, 5) if 0 < size < math.inf and size != 1 else None

    @property
    def imod_origin(self) -> tuple[float, float, float]:
        """The `(x, y, z)` origin as IMOD reads it, where position = index × size - origin."""
        standard = self.fields.nversion in _VERSIONS
        if self.fields.map.item()[:3] != b"MAP" and not standard:
            # Before the map stamp was introduced, its place held the origin.
            z, x, y = self._words(208, 3, "f4")
        else:
            x, y, z = self.fields.origin.item()
        sign = -1 if standard or (self._imod_flags or 0) & _INVERTED_ORIGIN else 1
        return sign * x, sign * y, sign * z

    @property
    def _imod_flags(self) -> int | None:
        stamp, flags = self._words(152, 2, "i4")
        return flags if stamp == _IMOD_STAMP else None

    def _words(self, offset: int, count: int, kind: str) -> list[Any]:
        dtype = np.dtype(kind).newbyteorder(self.fields.nx.dtype.byteorder)
        return list(np.frombuffer(self.fields.tobytes(), dtype, count, offset).tolist())

    @property
    def extended_header_is_standard(self) -> bool:
        """Whether a valid file can carry this one's extended header."""
        return self.fields.exttyp.item() in _EXTENDED_TYPES and self.fields.nx.dtype.isnative

    def copy_geometry(self, target: Any, label: str) -> None:
        """Give a new file's header this one's place in space and its labels, and add `label`."""
        source = self.fields
        for name in ("nxstart", "nystart", "nzstart", "cellb"):
            target[name] = source[name]
        if min(source.mx, source.my, source.mz) > 0:
            target.mx, target.my, target.mz = source.mx, source.my, source.mz
        target.cella = tuple(np.nan_to_num(np.maximum(source.cella.item(), 0)))
        if {int(source.mapc), int(source.mapr), int(source.maps)} == {1, 2, 3}:
            target.mapc, target.mapr, target.maps = source.mapc, source.mapr, source.maps
        # The new file is MRC2014, whose origin IMOD negates on reading.
        target.origin = tuple(0 - value for value in self.imod_origin)
        # IMOD flips the rows of version 20140 files with an FEI extended header and no IMOD stamp.
        if source.nversion in _VERSIONS and self._imod_flags is None:
            target.nversion = source.nversion
        # IMOD tells a rotated tomogram from an unrotated one by six angles at byte 172.
        extra = bytearray(target.extra2.tobytes())
        extra[60:84] = np.array(self._words(172, 6, "f4"), "f4").tobytes()
        if self.extended_header_is_standard:
            target.exttyp = source.exttyp
            extra[16:20] = source.extra2.tobytes()[16:20]  # The layout of a section's record.
        target.extra2 = np.void(bytes(extra))
        kept = [text for text in source.label[: max(0, source.nlabl)] if text.strip(b" \0\t\r\n")]
        # As IMOD does, a full list keeps its first label and loses the next.
        labels = kept[:1] + kept[1:][-8:] + [label.encode("ascii", "replace")]
        target.label = labels + [b""] * (10 - len(labels))
        target.nlabl = len(labels)


def read_header(path: Path) -> MrcHeader:
    """Read and check a header, without touching the voxels."""
    try:
        with open_stream(path) as stream:
            start = stream.read(1024)
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from error
    if len(start) < 1024:
        raise UserError(f"{path} is truncated, or not an MRC file: it has only {len(start)} bytes.")
    # Machine stamps are often wrong, but the size makes sense in only one byte order.
    layouts = [mrcfile.dtypes.HEADER_DTYPE.newbyteorder(order) for order in "<>"]
    readings = [MrcHeader(np.frombuffer(start, d).reshape(()).view(np.recarray)) for d in layouts]
    header = min(readings, key=lambda reading: max(size % 2**32 for size in reading.shape))
    _check(path, header)
    return header


def is_compressed(path: Path) -> bool:
    """Tell a gzip or bzip2 file by its name."""
    return path.suffix.lower() in _OPENERS


def open_stream(path: Path) -> IO[bytes]:
    """Open a file's uncompressed bytes."""
    stream: IO[bytes] = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
    return stream


def unreadable(path: Path, error: Exception) -> UserError:
    """Word the error of a file that cannot be read."""
    return UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.")


def check_length(path: Path, header: MrcHeader, length: int) -> None:
    """Refuse a file that is shorter than its header says."""
    if length < header.file_bytes:
        raise UserError(
            f"{path} is truncated: its header describes {header.file_bytes:,} bytes, but it has "
            f"{length:,}. Copy it again, or wait until it is written."
        )


def _check(path: Path, header: MrcHeader) -> None:
    shape, fields = header.shape, header.fields
    if min(shape) < 1 or max(shape) >= 2**24 or not 0 <= fields.nsymbt <= _MAX_EXTENDED_BYTES:
        raise UserError(f"{path} is not an MRC file, or its header is damaged.")
    if fields.mode not in _MODES:
        raise UserError(f"{path} has MRC mode {fields.mode}. Use mode 0, 1, 2, 6 or 12.")
    if not is_compressed(path):
        check_length(path, header, path.stat().st_size)
    if max(shape) > MAX_SIDE or math.prod(shape) > MAX_VOXELS:
        raise UserError(
            f"{path} is {describe(shape)}, over the limit of {MAX_SIDE:,} voxels a side or "
            f"{MAX_VOXELS:,} in all. Bin or crop it."
        )
    if fields.mapr == -2:
        raise UserError(
            f"{path} stores its rows upside down (mapr = -2), which a valid result could not "
            "record. Rewrite it first, for instance with IMOD's newstack."
        )
