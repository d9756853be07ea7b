"""Where a tomogram's voxels fall on the aligned images of its tilt series."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from emrestore.contract.volumes import Box, Shape, box_shape


@dataclass(frozen=True, eq=False)
class TiltGeometry:
    """A tomogram in z-y-x order, and aligned images whose tilt axis is about vertical.

    Local alignments give a grid of patches. A voxel is seen at the bilinear blend of the places
    where its four nearest patches see it. Without them the grid has one patch.
    """

    shape: Shape
    #: The images' rows and columns.
    image_shape: Shape
    #: `(patch y, patch x, view, 2, 4)`: from a voxel's indices `(x, y, z, 1)` to column and row.
    matrices: NDArray[np.float64]
    #: `(2, 4)`: from the same indices to the x and y of the patch grid.
    to_patches: NDArray[np.float64] = field(default_factory=lambda: np.zeros((2, 4)))

    @classmethod
    def single_axis(cls, angles_deg: Sequence[float], shape: Shape) -> TiltGeometry:
        """Tilt about y, onto images of the tomogram's height and width, with IMOD's centres."""
        matrices = view_matrices(angles_deg, 0.0) @ translation(-imod_centre(shape))
        matrices[..., 3] += (shape[2] - 1) / 2, (shape[1] - 1) / 2
        return cls(shape, shape[1:], matrices[None, None])

    @property
    def views(self) -> int:
        """The number of images."""
        return int(self.matrices.shape[2])

    def positions(self, x: ArrayLike, y: ArrayLike, z: ArrayLike) -> NDArray[np.float64]:
        """Give `(..., view, 2)` columns and rows for voxel indices that broadcast to `(...)`."""
        points = np.stack(np.broadcast_arrays(x, y, z, 1.0), axis=-1)
        rows, columns = self.matrices.shape[:2]
        place = np.clip(points @ self.to_patches.T, 0, (columns - 1, rows - 1))
        across, down = (
            (1 - np.abs(place[..., axis, None] - np.arange(count))).clip(min=0)
            for axis, count in enumerate((columns, rows))
        )
        near = np.flatnonzero(down.reshape(-1, rows).any(axis=0))
        terms = (
            down[..., near, None, None] * across[..., None, :, None] * points[..., None, None, :]
        )
        table = np.moveaxis(self.matrices[near], 4, 2).reshape(-1, 2 * self.views)
        seen: NDArray[np.float64] = terms.reshape(-1, len(table)) @ table
        return seen.reshape(*points.shape[:-1], self.views, 2)

    @property
    def centre_voxel(self) -> NDArray[np.float64]:
        """The `(z, y, x)` index that stays nearest to the images' centre in every view."""
        rows = self.matrices.mean(axis=(0, 1)).reshape(-1, 4)
        centre = np.tile((np.array(self.image_shape[::-1]) - 1) / 2, self.views)
        place = np.linalg.lstsq(rows[:, :3], centre - rows[:, 3], rcond=None)[0]
        return np.asarray(place[::-1], np.float64)

    def regridded(self, shape: Shape, to_old: NDArray[Any]) -> TiltGeometry:
        """Describe other voxels. The 4×4 `to_old` turns their indices into the present ones."""
        return replace(
            self, shape=shape, matrices=self.matrices @ to_old, to_patches=self.to_patches @ to_old
        )

    def cropped(self, box: Box) -> TiltGeometry:
        """Describe a box of the tomogram."""
        return self.regridded(box_shape(box), translation([side.start for side in box[::-1]]))

    def coarsened(self, factor: float) -> TiltGeometry:
        """Make voxels and pixels `factor` times as large, from the same corners."""
        to_old = np.diag([factor, factor, factor, 1.0])
        to_old[:3, 3] = (factor - 1) / 2
        coarse = self.regridded(_divided(self.shape, factor), to_old)
        matrices = (coarse.matrices - (0, 0, 0, (factor - 1) / 2)) / factor
        return replace(coarse, image_shape=_divided(self.image_shape, factor), matrices=matrices)


def view_matrices(angles_deg: ArrayLike, x_tilts_deg: ArrayLike) -> NDArray[np.float64]:
    """Give `(..., 2, 4)` matrices that turn about x, then about y, and project along z."""
    tilt, x_tilt = np.deg2rad(np.broadcast_arrays(angles_deg, x_tilts_deg))
    zero = np.zeros_like(tilt)
    across = [np.cos(tilt), np.sin(x_tilt) * np.sin(tilt), np.cos(x_tilt) * np.sin(tilt), zero]
    along = [zero, np.cos(x_tilt), -np.sin(x_tilt), zero]
    return np.stack([np.stack(across, -1), np.stack(along, -1)], -2)


def imod_centre(shape: Shape) -> NDArray[np.float64]:
    """Give the `(x, y, z)` index of a tomogram's centre. IMOD rounds x down and z up."""
    return np.array([shape[2] // 2 - 0.5, (shape[1] - 1) / 2, (shape[0] + 1) // 2 - 0.5])


def translation(shift: ArrayLike) -> NDArray[np.float64]:
    """Give the square matrix that adds `shift` to a point that ends in 1."""
    matrix = np.eye(np.size(shift) + 1)
    matrix[:-1, -1] = shift
    return matrix


def _divided(shape: Shape, factor: float) -> Shape:
    return tuple(max(1, int(size / factor + 1e-9)) for size in shape)
