"""Any tilt geometry as a row of like 2D problems, one for each row of the aligned images."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample

from emrestore.contract.geometry import TiltGeometry
from emrestore.contract.volumes import Box, Volume
from emrestore.tomography.reconstruction import catmull_rom
from emrestore.tomography.slices import Slices

# Local alignments vary slowly, so their shifts are worked out at this many places across.
_KNOTS = 33


class Slicing:
    """Slices that lean with the X tilt, so that each is seen on one row of every image.

    The images are warped until the middle plane of every slice is seen exactly where `slices` says.
    `error_px` is what then remains, at the top and the bottom.
    """

    def __init__(self, geometry: TiltGeometry) -> None:
        _, by_y, by_z, start = geometry.matrices[..., 1, :].reshape(-1, 4).mean(axis=0)
        #: From a voxel's `(y, z, 1)` to its slice.
        self._to_slice = np.array([by_y, by_z, start])
        from_slice = np.eye(4)
        from_slice[1, 1:] = np.array([1, -by_z, -start]) / by_y
        self._geometry = geometry.regridded(geometry.shape, from_slice)
        planes, rows, width = geometry.shape
        middle = self._to_slice @ ((rows - 1) / 2, (planes - 1) / 2, 1)
        lines = self._geometry.matrices[..., 0, :].mean(axis=(0, 1))
        lines[:, 3] += lines[:, 1] * middle
        self.slices = Slices(lines[:, [0, 2, 3]], (planes, width), geometry.image_shape[1])
        sample = middle + np.linspace(-0.4, 0.4, 5) * rows
        strays = self._shifts(sample, 0) - self._shifts(sample, (planes - 1) / 2)
        self.error_px = math.sqrt(2 * np.mean(strays**2))

    def needed(self, box: Box) -> slice:
        """Give the slices that a box of the tomogram is interpolated from."""
        z, y = np.ix_(*([side.start, side.stop - 1] for side in box[:2]))
        places = self._places(z, y)
        return slice(math.floor(places.min()) - 1, math.floor(places.max()) + 3)

    def sinograms(self, images: Volume, rows: NDArray[np.int64]) -> Tensor:
        """Give `(slice, view, cell)`. Beyond the images, their edges are repeated."""
        (_, height, cells), (planes, width) = images.shape, self.slices.shape
        by_x, by_z, start = self.slices.lines.T[..., None]
        x = (np.arange(cells) - start - by_z * (planes - 1) / 2) / np.where(by_x == 0, 1e-9, by_x)
        knot = (x / max(1, width - 1)).clip(0, 1 - 1e-9) * (_KNOTS - 1)
        shifts, views = self._shifts(rows, (planes - 1) / 2), np.arange(len(x))[:, None]
        below, share = knot.astype(int), knot[..., None] % 1
        places = shifts[:, below, views] * (1 - share) + shifts[:, below + 1, views] * share
        places += np.stack(np.broadcast_arrays(np.arange(cells), rows[:, None, None]), axis=-1)
        first, stop = np.clip(
            [places[..., 1].min() - 2, places[..., 1].max() + 3], [0, 1], [height - 1, height]
        ).astype(int)
        read = np.array(images[slice(None), slice(first, stop), slice(None)], np.float32)
        grid = (2 * (places - (0, first)) + 1) / (cells, stop - first) - 1
        grid_by_view = torch.from_numpy(grid).float().transpose(0, 1)
        warped = grid_sample(
            torch.from_numpy(read)[:, None], grid_by_view, "bicubic", "border", False
        )
        return warped[:, 0].transpose(0, 1)

    def plane(
        self, lines: NDArray[np.float32], first: int, z: int, rows: slice
    ) -> NDArray[np.float32]:
        """Give some rows of plane z, from that line of each slice from `first` on."""
        places = self._places(z, np.arange(rows.start, rows.stop))[:, None] - first
        neighbours = np.floor(places).astype(int) + np.arange(-1, 3)
        weights = catmull_rom(np.abs(neighbours - places)).astype(np.float32)
        return np.asarray(np.einsum("yn,ynx->yx", weights, lines[neighbours]), np.float32)

    def _places(self, z: NDArray[np.int64] | int, y: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(
            self._to_slice[0] * y + self._to_slice[1] * z + self._to_slice[2], np.float64
        )

    def _shifts(
        self, rows: NDArray[np.int64] | NDArray[np.float64], z: float
    ) -> NDArray[np.float64]:
        """Give `(slice, knot, view, 2)`: where a plane is seen, less where `slices` sees it."""
        x = np.linspace(0, self.slices.shape[1] - 1, _KNOTS)
        shifts = self._geometry.positions(x, rows[:, None], z)
        shifts[..., 0] -= (
            np.column_stack([x, np.full_like(x, z), np.ones_like(x)]) @ self.slices.lines.T
        )
        shifts[..., 1] -= rows[:, None, None]
        return shifts
