"""Writing MRC files under their final names."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import Layout, Write, stream, writing
from emrestore.contract.volumes import Box, whole
from emrestore.io.atomic import replacing


@contextlib.contextmanager
def new_mrc(path: Path, layout: Layout) -> Iterator[Write]:
    """Give a function that writes a box. The file gets its name when the block ends well."""
    with replacing(path) as temporary, writing(temporary, layout) as write:
        yield write


def write_like(
    path: Path, pieces: Iterable[tuple[Box, NDArray[Any]]], like: MrcVolume, label: str
) -> None:
    """Write boxes that cover a volume as a float32 file that overlays `like`."""
    with replacing(path) as temporary:
        stream(temporary, pieces, Layout.like(like, label))


def write_array(path: Path, array: NDArray[Any], voxel_size_angstrom: float) -> None:
    """Write a volume that has no file behind it."""
    with new_mrc(path, Layout.new(array.shape, voxel_size_angstrom, [])) as write:
        write(whole(array.shape), array)
