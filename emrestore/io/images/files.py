"""What all image files have in common, and MRC files as such."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import Layout, writing
from emrestore.contract.errors import UserError
from emrestore.contract.image_names import EIGHT_BITS, FROM_THE_TOP, bar_label, labelled_bar_rows
from emrestore.contract.volumes import Shape, describe
from emrestore.io.images.scratch import Plane, bands
from emrestore.io.images.tones import Tones, to_type

MAX_PIXELS = 2**32


@dataclass(frozen=True)
class Result:
    """What a new file holds that differs from the file it was made from."""

    #: The planes above the data bar, in order.
    planes: Iterable[Plane]
    dtype: np.dtype[Any]
    label: str
    #: Given only if it is not the source's own.
    pixel_size_angstrom: float | None = None
    bar_rows: int = 0

    @property
    def software(self) -> str:
        """The label and the data bar's height, for a TIFF or PNG file."""
        return f"{self.label} ({bar_label(self.bar_rows)})" if self.bar_rows else self.label


class ImageFile:
    """One file of `(z, y, x)` grey values, data bar included."""

    path: Path
    shape: Shape
    pixel_size_angstrom: float | None = None
    #: What the file says of its data bar. None if it says nothing.
    bar_rows: int | None = None
    #: Whether the planes could be one volume, and not channels or time points as well.
    has_one_axis = True
    #: Whether the first row is shown at the top.
    starts_at_top = True
    tones = Tones(1)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the grey values."""
        raise NotImplementedError

    @property
    def has_8_bits(self) -> bool:
        """Whether the values are on a scale of 256 levels."""
        return self.dtype.itemsize == 1

    def stored(self, z: int, rows: slice, columns: slice = slice(None)) -> NDArray[Any]:
        """Read `(y, x, samples)` as the file has them."""
        raise NotImplementedError

    def write_result(self, path: Path, result: Result) -> None:
        """Write a file of this one's format, with its tags and its data bar."""
        raise NotImplementedError

    def grey(self, z: int, rows: slice, columns: slice = slice(None)) -> NDArray[Any]:
        """Read `(y, x)` grey values."""
        return self.tones.grey(self.stored(z, rows, columns))

    def result_bands(
        self, result: Result, cuts: list[slice]
    ) -> Iterator[tuple[int, slice, NDArray[Any]]]:
        """Give a result's z, rows and samples. Another type than the file's has plain grey."""
        for z, plane in zip(range(self.shape[0]), result.planes, strict=True):
            height = plane.shape[0]
            for rows in cuts:
                grey = to_type(plane[rows], result.dtype)
                if rows.stop > height:
                    bar = self.grey(z, slice(max(height, rows.start), rows.stop))
                    grey = np.concatenate([grey, bar.astype(result.dtype)])
                if self.tones.is_plain or result.dtype != self.dtype:
                    yield z, rows, grey[..., None]
                else:
                    yield z, rows, self.tones.stored(grey, self.stored(z, rows))

    def new_spacing(self, spacing: float, pixel_size: float) -> float:
        """Give the slices' spacing beside a corrected pixel size. Cubic voxels stay cubic."""
        is_cubic = math.isclose(spacing, self.pixel_size_angstrom or 1, rel_tol=1e-3)
        return pixel_size if is_cubic or not spacing else spacing

    def check_size(self, most: int = MAX_PIXELS) -> None:
        """Refuse an image that is empty or too large, before it is read."""
        if not 0 < self.shape[1] * self.shape[2] <= most:
            raise UserError(
                f"{self.path} is {describe(self.shape[1:])}. The limit for one image of this "
                f"format is {most:,} pixels."
            )


@contextlib.contextmanager
def reading(path: Path, format_name: str) -> Iterator[None]:
    """Turn whatever a decoder raises for a damaged file into one message."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UserError(f"{path} cannot be read as {format_name}: {cause}.") from error


class MrcFile(ImageFile):
    """An MRC image, stack or volume, with its rows as stored."""

    def __init__(self, path: Path) -> None:
        self.path, self.volume = path, MrcVolume(path)
        header = self.volume.header
        self.shape, self.pixel_size_angstrom = self.volume.shape, header.voxel_size_angstrom
        self.bar_rows = labelled_bar_rows(header.labels)
        self.starts_at_top = FROM_THE_TOP in header.labels

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the grey values."""
        return self.volume.dtype.newbyteorder("=")

    @property
    def has_8_bits(self) -> bool:
        """Whether the values are on a scale of 256 levels."""
        return super().has_8_bits or EIGHT_BITS in self.volume.header.labels

    def stored(self, z: int, rows: slice, columns: slice = slice(None)) -> NDArray[Any]:
        """Read `(y, x, 1)` values."""
        return self.volume[slice(z, z + 1), rows, columns][0, :, :, None]

    def write_result(self, path: Path, result: Result) -> None:
        """Write an MRC file that overlays this one."""
        is_stack = self.volume.header.is_stack
        layout = Layout.like(self.volume, result.label, dtype=result.dtype, is_stack=is_stack)
        fields = layout.fields
        if size := result.pixel_size_angstrom:
            spacing = self.new_spacing(float(fields.cella.z) / max(1, int(fields.mz)), size)
            fields.cella = size * int(fields.mx), size * int(fields.my), spacing * int(fields.mz)
        if result.bar_rows != self.bar_rows:
            fields.nlabl = min(len(fields.label), int(fields.nlabl) + 1)
            fields.label[int(fields.nlabl) - 1] = bar_label(result.bar_rows).encode()
        with writing(path, layout) as write:
            for z, rows, samples in self.result_bands(result, bands(*self.shape[1:])):
                write((slice(z, z + 1), rows, slice(0, self.shape[2])), samples[None, ..., 0])
