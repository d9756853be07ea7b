"""The projector and its adjoint."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from emrestore.contract.geometry import TiltGeometry
from emrestore.contract.volumes import Box, box_shape, pieces, relative, whole

# With up to so many rows in a run, the pixels that neighbouring voxels read stay in the cache.
_LONGEST_RUN = 96
#: The RMS error of a voxel's place on the images that a run may cost, in pixels.
RUN_ERROR_PX = 0.025
# Planes and columns of the voxels that one look-up serves. On the CPU its tensors stay under
# 2 MB, above which each comes as fresh pages.
_TILE = {"cpu": (40, 64), "cuda": (128, 1024)}
_NEGLIGIBLE_PX = 1e-6


class Strip(NamedTuple):
    """Some rows of all the images, as `(view, column, row, channel)`.

    It has one more column on either side, which holds the value of everything beyond.
    """

    values: Tensor
    first_row: int


class _Taps(NamedTuple):
    """The sparse matrix from runs of pixels to the runs of voxels in a tile."""

    tile: Box
    #: The place in the strip of each run of pixels.
    starts: Tensor
    #: `(voxel, tap)`, with voxels in x-z order: a run of pixels, and its weight.
    indices: Tensor
    weights: Tensor


class Projector:
    """Parallel projection, with linear interpolation on the images.

    A run of voxels along y reads a run of pixels down each image, so both directions are weighted
    look-ups of whole runs. For a plain tilt about y that is exact. Otherwise the voxels drift off
    the pixels' run, and runs are as short as `run_rows` says: one row is exact for any geometry.
    """

    def __init__(self, geometry: TiltGeometry, exact: bool = True) -> None:
        self.geometry = geometry
        self.run_rows = run_rows(geometry, _NEGLIGIBLE_PX if exact else RUN_ERROR_PX)

    def project(self, volume: Tensor) -> Tensor:
        """Sum a `(z, y, x)` volume along each view's rays, into `(view, y, x)` images."""
        strip = self._empty_strip(volume)
        for taps in self._taps(strip, whole(self.geometry.shape)):
            runs = volume[taps.tile].permute(2, 0, 1).flatten(0, 1).contiguous()
            indices, order = taps.indices.flatten().sort(stable=True)
            every = torch.arange(len(taps.starts), device=volume.device, dtype=indices.dtype)
            sums = embedding_bag(
                order // taps.indices.shape[1],
                runs,
                torch.searchsorted(indices, every),
                mode="sum",
                per_sample_weights=taps.weights.flatten()[order],
            )
            places = taps.starts[:, None] + torch.arange(runs.shape[1], device=volume.device)
            strip.values.view(-1).index_add_(0, places.flatten(), sums.flatten())
        return self._images_of(strip).contiguous()

    def back_project(self, images: Tensor) -> Tensor:
        """Smear `(view, y, x)` images back along their rays, into a `(z, y, x)` volume."""
        strip = self._empty_strip(images)
        self._images_of(strip).copy_(images)
        return self.back_project_box(strip, whole(self.geometry.shape))[0]

    def back_project_box(self, strip: Strip, box: Box) -> Tensor:
        """Give `(channel, z, y, x)` voxels, from a strip that has the box's `rows_seen`."""
        channels, flat = strip.values.shape[3], strip.values.view(-1)
        result, table = flat.new_empty(channels, *box_shape(box)), flat.new_empty(0)
        for taps in self._taps(strip, box):
            z, y, x = relative(taps.tile, box)
            runs = flat.unfold(0, (y.stop - y.start) * channels, channels)
            torch.index_select(runs, 0, taps.starts, out=table.resize_(0))
            sums = embedding_bag(taps.indices, table, mode="sum", per_sample_weights=taps.weights)
            target = result[:, z, y, x].permute(1, 2, 0, 3)
            target.copy_(sums.view(target.shape[3], -1).T.contiguous().view(target.shape))
        return result

    def rows_seen(self, box: Box) -> slice:
        """Give the rows that a box's voxels read. They may lie beyond the images."""
        corners = itertools.product(*((side.start, side.stop - 1) for side in box[::-1]), [1])
        rows = self.geometry.matrices[..., 1, :] @ np.array([*corners]).T
        # A run's ends may be a little off its voxels' own rows.
        return slice(math.floor(rows.min()) - 2, math.ceil(rows.max()) + 4)

    def _empty_strip(self, like: Tensor) -> Strip:
        seen, (height, width) = (
            self.rows_seen(whole(self.geometry.shape)),
            self.geometry.image_shape,
        )
        first, stop = min(0, seen.start), max(height, seen.stop)
        return Strip(like.new_zeros(self.geometry.views, width + 2, stop - first, 1), first)

    def _images_of(self, strip: Strip) -> Tensor:
        rows = slice(-strip.first_row, self.geometry.image_shape[0] - strip.first_row)
        return strip.values[:, 1:-1, rows, 0].transpose(1, 2)

    def _taps(self, strip: Strip, box: Box) -> Iterator[_Taps]:
        planes, columns = _TILE[strip.values.device.type]
        x, ends = np.arange(box[2].start, box[2].stop), [[box[0].start], [box[0].stop]]
        for y in _even_pieces(box[1], self.run_rows):
            middle = (y.stop - y.start - 1) / 2
            near, far = self.geometry.positions(x, y.start + middle, ends)
            near += 1, -middle - strip.first_row
            far += 1, -middle - strip.first_row
            step = (far - near) / (box[0].stop - box[0].start)
            for z, part in itertools.product(_even_pieces(box[0], planes), pieces(box[2], columns)):
                here = slice(part.start - box[2].start, part.stop - box[2].start)
                first = near[here] + (z.start - box[0].start) * step[here]
                yield _tile_taps(strip.values, (z, y, part), first, step[here])


def run_rows(geometry: TiltGeometry, error_px: float) -> int:
    """Give the longest run whose voxels keep within an RMS error."""
    z, y, x = np.ix_(*(np.linspace(0, size - 1, 9) for size in geometry.shape))
    drift = geometry.positions(x, y + 1, z) - geometry.positions(x, y, z) - (0, 1)
    # The rows of a run of n are off its middle by the root of (n² - 1) / 12.
    longest = math.hypot(1, error_px / max(math.sqrt(np.mean(drift**2) / 6), 1e-12))
    return int(min(max(longest, 1), _LONGEST_RUN))


def _even_pieces(side: slice, longest: int) -> list[slice]:
    length = side.stop - side.start
    return pieces(side, math.ceil(length / math.ceil(length / longest)))


def _tile_taps(
    values: Tensor, tile: Box, first: NDArray[np.float64], step: NDArray[np.float64]
) -> _Taps:
    """Interpolate at `(x, view, 2)` columns and rows of a strip, which move by `step` a plane."""
    planes, device = tile[0].stop - tile[0].start, values.device
    views, width, height, _ = values.shape
    last = first + (planes - 1) * step
    corner = np.floor(np.minimum(first, last).min(axis=0) + _NEGLIGIBLE_PX)
    reach = (np.maximum(first, last).max(axis=0) - corner).max(axis=0)
    between_rows = reach[1] > _NEGLIGIBLE_PX
    # The margin is for the second tap, and for rounding to single precision.
    columns, rows = int(reach[0] + 2.01), int(reach[1] + 2.01) if between_rows else 1

    view, corner_at = np.arange(views)[:, None, None], corner.astype(np.int64)[:, None, None]
    column = (corner_at[..., 0] + np.arange(columns)[:, None]).clip(0, width - 1)
    starts = (view * width + column) * height + corner_at[..., 1] + np.arange(rows)

    z = torch.arange(planes, device=device, dtype=torch.float32)[:, None]

    def places(axis: int) -> Tensor:
        at, by = (torch.tensor(v[:, None, :, axis], device=device) for v in (first - corner, step))
        return torch.addcmul(at.float(), by.float(), z).flatten(0, 1)

    place = places(0)
    nearest, share, neighbours = place.int(), place.frac_(), [0, rows]
    weights = [1 - share, share]
    if between_rows:
        place = places(1)
        nearest, share = place.int().add_(nearest, alpha=rows), place.frac_()
        upper = [weight * share for weight in weights]
        weights = [weight.sub_(part) for weight, part in zip(weights, upper)] + upper
        neighbours += [1, rows + 1]
    offsets = np.add.outer(neighbours, np.arange(views) * columns * rows).astype(np.int32)
    indices = nearest[:, None] + torch.from_numpy(offsets).to(device)
    starts_at = torch.from_numpy(starts.ravel()).to(device)
    return _Taps(tile, starts_at, indices.flatten(1), torch.cat(weights, dim=1))
