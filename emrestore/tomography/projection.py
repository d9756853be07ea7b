"""The projector and its adjoint."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from emrestore.contract.geometry import TiltGeometry

# A block of this many rows keeps the images that one voxel reads in the processor's cache.
_ROWS_PER_BLOCK = 64


class Projector:
    """Parallel projection about the y axis, with linear interpolation on the detector.

    Every slice across the axis shares one sparse matrix, so both directions are weighted
    look-ups of whole y rows.
    """

    def __init__(self, geometry: TiltGeometry, device: torch.device | str = "cpu") -> None:
        self.geometry = geometry
        width = geometry.width
        angles = torch.tensor(geometry.angles_deg, dtype=torch.float64, device=device).deg2rad()
        x = torch.arange(width, device=device)[:, None] - geometry.centre_x
        z = torch.arange(geometry.thickness, device=device)[:, None, None] - geometry.centre_z
        column = (x * angles.cos()).float() + (z * angles.sin() + geometry.centre_column).float()
        neighbours = column.floor()[..., None] + torch.arange(2, device=device)
        weights = 1 - (neighbours - column[..., None]).abs()
        weights *= (neighbours >= 0) & (neighbours < width)
        view_starts = torch.arange(len(angles), device=device, dtype=torch.int32)[:, None] * width
        pixels = neighbours.clamp(0, width - 1).int() + view_starts
        self._pixels = pixels.flatten(0, 1).flatten(1)
        self._weights = weights.flatten(0, 1).flatten(1)

    def project(self, volume: Tensor) -> Tensor:
        """Sum a `(z, y, x)` volume along each view's rays, into `(view, y, x)` images."""
        return _look_up_rows(volume, *self._transposed)

    def back_project(self, images: Tensor) -> Tensor:
        """Smear `(view, y, x)` images back along their rays, into a `(z, y, x)` volume."""
        voxels, reads = self._pixels.shape
        offsets = torch.arange(voxels, device=images.device, dtype=torch.int32) * reads
        return _look_up_rows(images, self._pixels.flatten(), offsets, self._weights.flatten())

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor, Tensor]:
        pixels, order = self._pixels.flatten().sort(stable=True)
        count = len(self.geometry.angles_deg) * self.geometry.width
        every_pixel = torch.arange(count, device=pixels.device, dtype=pixels.dtype)
        offsets = torch.searchsorted(pixels, every_pixel)
        return order // self._pixels.shape[1], offsets, self._weights.flatten()[order]


def _look_up_rows(source: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    _, height, width = source.shape
    result = source.new_empty(len(offsets) // width, height, width)
    for start in range(0, height, _ROWS_PER_BLOCK):
        rows = slice(start, start + _ROWS_PER_BLOCK)
        table = source[:, rows].transpose(1, 2).flatten(0, 1).contiguous()
        sums = embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)
        result[:, rows] = sums.unflatten(0, (-1, width)).transpose(1, 2)
    return result
