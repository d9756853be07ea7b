"""One input: a file or a folder of slices, seen as the `(z, y, x)` above its data bar."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc.header import unreadable
from emrestore.contract.errors import UserError
from emrestore.contract.image_names import MRC_ENDING, stem_of
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.volumes import Box, Shape, describe
from emrestore.io.atomic import replacing
from emrestore.io.images import data_bar
from emrestore.io.images.files import ImageFile, MrcFile, Result
from emrestore.io.images.png import PngFile
from emrestore.io.images.scratch import planes_in_order
from emrestore.io.images.tiff import TiffFile

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MOST_COLOURED = 0.1


class Image:
    """A `Volume` of grey values that is read as it is needed."""

    def __init__(self, files: Sequence[ImageFile], name: str, options: ImageOptions) -> None:
        first = files[0]
        self.files, self.name = list(files), name
        self.paths = [file.path for file in files]
        #: What messages call it: the file, or the folder of the slices.
        self.path = first.path if len(files) == 1 else first.path.parent
        #: "images", "volume" or "tilt-series".
        self.kind = "images"
        _check_slices(files)
        self._given_size = options.pixel_size_nm and 10 * options.pixel_size_nm
        if not self._given_size:
            _check_pixel_sizes(files)
        self.pixel_size_angstrom = self._given_size or first.pixel_size_angstrom
        given, (_, height, width) = options.data_bar_rows, first.shape
        self.bar_rows = _bar_rows(first) if given is None else given
        if self.bar_rows >= height:
            raise UserError(
                f"{first.path} has {height} rows, and a data bar of {self.bar_rows} leaves none. "
                "Give another --data-bar-rows."
            )
        self.shape: Shape = (sum(file.shape[0] for file in files), height - self.bar_rows, width)
        self._check_grey()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values that are read."""
        return self.files[0].dtype

    def __getitem__(self, box: Box) -> NDArray[Any]:
        sides = zip((*box, slice(None), slice(None)), self.shape)
        planes, rows, columns = (range(size)[side] for side, size in sides)
        values = np.empty((len(planes), len(rows), len(columns)), self.dtype)
        for target, z in zip(values, planes):
            file, z = (self.files[0], z) if len(self.files) == 1 else (self.files[z], 0)
            target[...] = file.grey(z, *(slice(r.start, r.stop, r.step) for r in (rows, columns)))
        return values

    def write(
        self,
        paths: Sequence[Path],
        pieces: Iterable[tuple[Box, NDArray[Any]]],
        dtype: np.dtype[Any],
        label: str,
    ) -> None:
        """Write boxes that cover `shape` as a file like each of this image's files."""
        planes = planes_in_order(pieces, self.shape, paths[0])
        with contextlib.ExitStack() as stack:
            for file, path in zip(self.files, paths, strict=True):
                own = itertools.islice(planes, file.shape[0])
                result = Result(own, dtype, label, self._given_size, self.bar_rows)
                file.write_result(stack.enter_context(replacing(path)), result)
            # Whatever makes the pieces gets to run to its end.
            next(planes, None)

    def _check_grey(self) -> None:
        file = self.files[0]
        if file.tones.samples > 2:
            rows, columns = (slice(0, size, 1 + size // 256) for size in self.shape[1:])
            if file.tones.coloured(file.stored(0, rows, columns)).mean() > _MOST_COLOURED:
                raise UserError(f"{file.path} is a colour image. Save the signal as grey.")


def is_tiff(path: Path) -> bool:
    """Tell a TIFF file by what it holds, whatever its name says."""
    return _start(path) in _TIFF_STARTS


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise unreadable(path, error) from error


def open_file(path: Path) -> ImageFile:
    """Open a TIFF, PNG or MRC file."""
    if (start := _start(path)) in _TIFF_STARTS:
        return TiffFile(path)
    if start == b"\x89PNG":
        return PngFile(path)
    if MRC_ENDING.search(path.name):
        return MrcFile(path)
    if start.startswith(b"\xff\xd8\xff"):
        raise UserError(
            f"{path} is a JPEG file, whose compression has changed the noise. Use the original."
        )
    raise UserError(f"{path} is not a TIFF, PNG or MRC file.")


def open_image(path: Path, options: ImageOptions | None = None) -> Image:
    """Open one file."""
    return Image([open_file(path)], stem_of(path), options or ImageOptions())


def _bar_rows(file: ImageFile) -> int:
    if file.bar_rows is not None:
        return file.bar_rows
    _, height, width = file.shape
    if file.dtype.kind == "f":
        return 0
    return data_bar.bar_rows(
        file.grey(0, slice(height - data_bar.searched_rows(height, width), height))
    )


def _check_slices(files: Sequence[ImageFile]) -> None:
    first = files[0]
    for file in files[1:]:
        if (file.shape, file.dtype, type(file)) != (first.shape, first.dtype, type(first)):
            raise UserError(
                f"{first.path} is {describe(first.shape[1:])} {first.dtype} but {file.path} is "
                f"{describe(file.shape[1:])} {file.dtype}. The slices of a volume need one size, "
                "type and format. Take them as separate images, with --kind images."
            )


def _check_pixel_sizes(files: Sequence[ImageFile]) -> None:
    sizes = [(file.path, size / 10) for file in files if (size := file.pixel_size_angstrom)]
    for path, size in sizes[1:]:
        if not math.isclose(size, sizes[0][1], rel_tol=0.01):
            raise UserError(
                f"{sizes[0][0]} has pixels of {sizes[0][1]:g} nm but {path} has {size:g} nm. Take "
                "them as separate images, with --kind images, or give the true --pixel-size-nm."
            )
