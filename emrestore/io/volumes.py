"""Writing volumes under their final names."""

from collections.abc import Iterable
from pathlib import Path

import mrcfile
import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import stream_like
from emrestore.contract.volumes import Box
from emrestore.io.atomic import replacing


def write_like(
    path: Path, pieces: Iterable[tuple[Box, NDArray[np.float32]]], like: MrcVolume, label: str
) -> None:
    """Write boxes that cover a volume as a float32 file that overlays `like`."""
    with replacing(path) as temporary:
        stream_like(temporary, pieces, like, label)


def write_array(path: Path, array: NDArray[np.float32], voxel_size_angstrom: float) -> None:
    """Write a volume that has no file behind it."""
    with replacing(path) as temporary:
        mrcfile.write(temporary, array, voxel_size=voxel_size_angstrom)
