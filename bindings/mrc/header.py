"""Reading an MRC header as loosely as IMOD does, and making a strict one that means the same."""

from __future__ import annotations

import bz2
import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Sequence

import mrcfile
import numpy as np

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Shape, describe

MAX_SIDE = 2**15
_MAX_PLANES = 2**20
MAX_VOXELS = 2**36
#: No stream of gzip or PNG unpacks to more than so many times its length.
MOST_DEFLATION = 1032
_MAX_EXTENDED_BYTES = 2**28
_FOUR_BIT_MODE = 101
_MODES = (0, 1, 2, 6, 12, _FOUR_BIT_MODE)
_IMOD_STAMP = 1146047817
_SIGNED_BYTES, _INVERTED_ORIGIN, _FOUR_BIT_BYTES = 1, 4, 16
_EXTENDED_TYPES = (b"CCP4", b"MRCO", b"SERI", b"AGAR", b"FEI1", b"FEI2", b"HDF5")
_CAMERA_TYPES = (b"SERI", b"AGAR", b"FEI1", b"FEI2")
_VERSIONS = (20140, 20141)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


@dataclass(frozen=True)
class MrcHeader:
    """An MRC file's header. `fields` is mrcfile's record of it."""

    fields: Any

    @property
    def shape(self) -> Shape:
        """The size as `(z, y, x)`. A single image has a z of 1."""
        # The older 4-bit form is mode 0, and gives the width in bytes.
        per_item = 2 if self.is_four_bit and self.fields.mode == 0 else 1
        return int(self.fields.nz), int(self.fields.ny), int(self.fields.nx) * per_item

    @property
    def is_four_bit(self) -> bool:
        """Whether each byte holds two pixels, the first in its low half."""
        flagged = self.fields.mode == 0 and (self._imod_flags or 0) & _FOUR_BIT_BYTES
        return bool(self.fields.mode == _FOUR_BIT_MODE or flagged)

    @property
    def stored_shape(self) -> Shape:
        """The size of the array of `dtype` on disk."""
        depth, height, width = self.shape
        return depth, height, (width + 1) // 2 if self.is_four_bit else width

    @property
    def is_stack(self) -> bool:
        """Whether the header marks separate images. Many writers of stacks do not."""
        by_camera = self.fields.nsymbt > 0 and self.fields.exttyp.item() in _CAMERA_TYPES
        return bool(self.fields.ispg == 0 and (self.fields.mz <= 1 or by_camera))

    @property
    def imod_flips_rows(self) -> bool:
        """Whether IMOD takes the rows as stored from the top, as Thermo's programs store them."""
        is_thermo = self.fields.exttyp.item() in (b"FEI1", b"FEI2")
        return bool(is_thermo and self.fields.nversion == 20140 and self._imod_flags is None)

    @property
    def is_from_imod(self) -> bool:
        """Whether it has the stamp of IMOD's library, which SerialEM uses too."""
        return self._imod_flags is not None

    @property
    def labels(self) -> list[str]:
        """The titles that programs have left."""
        texts = self.fields.label[: max(0, self.fields.nlabl)]
        return [
            label for text in texts if (label := text.decode("ascii", "replace").strip("\0 \t\r\n"))
        ]

    @property
    def imod_angles(self) -> list[float]:
        """The first and the current turns about x, y and z. They tell a rotated tomogram."""
        return self._words(172, 6, "f4")

    @property
    def data_offset(self) -> int:
        """The byte at which the voxels begin."""
        return 1024 + int(self.fields.nsymbt)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The voxels' type, with bytes taken as signed. See `bytes_are_signed`."""
        if self.is_four_bit:
            return np.dtype(np.uint8)
        dtype: np.dtype[Any] = mrcfile.utils.data_dtype_from_header(self.fields)
        return dtype

    @property
    def file_bytes(self) -> int:
        """The length that the file must have."""
        return self.data_offset + math.prod(self.stored_shape) * self.dtype.itemsize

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

    def copy_geometry(self, target: Any) -> None:
        """Give a new file's header this one's place in space."""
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
        set_imod_angles(target, self.imod_angles)
        if self.extended_header_is_standard:
            target.exttyp = source.exttyp
            set_bytes(target, 128, source.tobytes()[128:132])  # The layout of a section's record.


def set_imod_angles(fields: Any, angles: Sequence[float]) -> None:
    """Store the six angles of `MrcHeader.imod_angles`."""
    set_bytes(fields, 172, np.array(angles, "f4").tobytes())


def mark_unsigned_bytes(fields: Any) -> None:
    """Say in IMOD's way that mode 0 is unsigned. MRC2014 has only signed bytes."""
    fields.nversion, fields.origin = 0, tuple(0 - value for value in fields.origin.item())
    set_bytes(fields, 152, np.array([_IMOD_STAMP, 0], "i4").tobytes())


def set_bytes(fields: Any, offset: int, content: bytes) -> None:
    """Fill part of bytes 112 to 196, which the standard leaves to programs."""
    extra = bytearray(fields.extra2.tobytes())
    extra[offset - 112 : offset - 112 + len(content)] = content
    fields.extra2 = np.void(bytes(extra))


def read_header(path: Path) -> MrcHeader:
    """Read and check a header, without touching the voxels."""
    try:
        with open_stream(path) as stream:
            start, length = stream.read(1024), path.stat().st_size
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from error
    if len(start) < 1024:
        raise UserError(f"{path} is truncated, or not an MRC file: it has only {len(start)} bytes.")
    # Machine stamps are often wrong, but the size makes sense in only one byte order.
    layouts = [mrcfile.dtypes.HEADER_DTYPE.newbyteorder(order) for order in "<>"]
    readings = [MrcHeader(np.frombuffer(start, d).reshape(()).view(np.recarray)) for d in layouts]
    header = min(readings, key=lambda reading: max(size % 2**32 for size in reading.shape))
    _check(path, header, length)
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


def truncated(path: Path) -> UserError:
    """Word the error of a file that ends too early."""
    return UserError(f"{path} is truncated or damaged. Copy it again, or wait until it is written.")


def check_length(path: Path, header: MrcHeader, length: int) -> None:
    """Refuse a file that is shorter than its header says."""
    if length < header.file_bytes:
        raise UserError(
            f"{path} is truncated: its header describes {header.file_bytes:,} bytes, but it has "
            f"{length:,}. Copy it again, or wait until it is written."
        )


def _check(path: Path, header: MrcHeader, length: int) -> None:
    shape, fields = header.shape, header.fields
    if min(shape) < 1 or max(shape) >= 2**24 or not 0 <= fields.nsymbt <= _MAX_EXTENDED_BYTES:
        raise UserError(f"{path} is not an MRC file, or its header is damaged.")
    if fields.mode not in _MODES:
        raise UserError(f"{path} has MRC mode {fields.mode}. Use mode 0, 1, 2, 6, 12 or 101.")
    if not is_compressed(path):
        check_length(path, header, length)
    elif path.suffix.lower() == ".gz" and header.file_bytes > MOST_DEFLATION * length:
        raise truncated(path)
    if max(shape[1:]) > MAX_SIDE or shape[0] > _MAX_PLANES or math.prod(shape) > MAX_VOXELS:
        raise UserError(
            f"{path} is {describe(shape)}, over the limit of {MAX_SIDE:,} voxels a side, "
            f"{_MAX_PLANES:,} planes or {MAX_VOXELS:,} voxels in all. Bin or crop it."
        )
    if fields.mapr == -2:
        raise UserError(
            f"{path} stores its rows upside down (mapr = -2), which a valid result could not "
            "record. Rewrite it first, for instance with IMOD's newstack."
        )
