"""The projector and its adjoint."""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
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
_KEPT_BYTES = 300 * 10**6


class Strip(NamedTuple):
    """Some rows of all the images, as `(view, column, row, channel)`.

    It has one more column on either side, which holds the value of everything beyond.
    """

    values: Tensor
    first_row: int


@dataclass(frozen=True)
class _Taps:
    """The sparse matrix from runs of pixels to the runs of voxels in a tile."""

    #: Each run of pixels: its column among all the views', and its first row less the voxels'.
    columns: Tensor
    rows: Tensor
    #: `(voxel, tap)`, with voxels in x-z order: a run of pixels, and its weight.
    indices: Tensor
    weights: Tensor

    def starts(self, strip: Strip, y: slice) -> Tensor:
        """Give the place in a strip of each run of pixels, for the voxels of some rows."""
        starts = self.rows.add(self.columns, alpha=strip.values.shape[2])
        return starts.add_(y.start - strip.first_row)

    @cached_property
    def transposed(self) -> tuple[Tensor, Tensor, Tensor]:
        """The same by run of pixels: the voxels, where each run's begin, and their weights."""
        indices, order = self.indices.flatten().sort(stable=True)
        every = torch.arange(len(self.rows), device=indices.device, dtype=indices.dtype)
        voxels, offsets = order // self.indices.shape[1], torch.searchsorted(indices, every)
        return voxels.int(), offsets.int(), self.weights.flatten()[order]


class Projector:
    """Parallel projection, with linear interpolation on the images.

    A run of voxels along y reads a run of pixels down each image, so both directions are weighted
    look-ups of whole runs. For a plain tilt about y that is exact. Otherwise the voxels drift off
    the pixels' run, and runs are as short as `run_rows` says: one row is exact for any geometry.
    """

    def __init__(self, geometry: TiltGeometry, exact: bool = True) -> None:
        self.geometry = geometry
        # Without drift, one band of rows has the same taps as the next.
        self._kept: dict[Hashable, _Taps] = {}
        self._bytes_to_keep = _KEPT_BYTES if _drift_px(geometry) < 1e-9 else 0
        self.run_rows = run_rows(geometry, _NEGLIGIBLE_PX if exact else RUN_ERROR_PX)

    def project(self, volume: Tensor) -> Tensor:
        """Sum a `(z, y, x)` volume along each view's rays, into `(view, y, x)` images."""
        strip = self._empty_strip(volume)
        for tile, taps in self._taps(strip, whole(self.geometry.shape)):
            runs = volume[tile].permute(2, 0, 1).flatten(0, 1).contiguous()
            voxels, offsets, weights = taps.transposed
            sums = embedding_bag(voxels, runs, offsets, mode="sum", per_sample_weights=weights)
            along = torch.arange(runs.shape[1], device=volume.device)
            places = taps.starts(strip, tile[1])[:, None] + along
            strip.values.view(-1).index_add_(0, places.flatten(), sums.flatten())
        return self._images_of(strip).contiguous()

    def back_project(self, images: Tensor) -> Tensor:
        """Smear `(view, y, x)` images back along their rays, into a `(z, y, x)` volume."""
        strip = self._empty_strip(images)
        self._images_of(strip).copy_(images)
        return self.back_project_box(strip, whole(self.geometry.shape), images.new_empty(0))[0]

    def back_project_box(self, strip: Strip, box: Box, into: Tensor) -> Tensor:
        """Give `(channel, z, y, x)` voxels, from a strip that has the box's `rows_seen`.

        They take the memory of `into`, which grows if it must.
        """
        channels, flat = strip.values.shape[3], strip.values.view(-1)
        result, table = into.resize_(channels, *box_shape(box)), flat.new_empty(0)
        for tile, taps in self._taps(strip, box):
            z, y, x = relative(tile, box)
            runs = flat.unfold(0, (y.stop - y.start) * channels, channels)
            torch.index_select(runs, 0, taps.starts(strip, tile[1]), out=table.resize_(0))
            sums = embedding_bag(taps.indices, table, mode="sum", per_sample_weights=taps.weights)
            target = result[:, z, y, x].permute(1, 2, 0, 3)
            target.copy_(_transposed(sums.view(target.shape[3], -1)).view(target.shape))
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

    def _taps(self, strip: Strip, box: Box) -> Iterator[tuple[Box, _Taps]]:
        planes, columns = _TILE[strip.values.device.type]
        tiles = [*itertools.product(_even_pieces(box[0], planes), pieces(box[2], columns))]
        for y in _even_pieces(box[1], self.run_rows):
            lines = None
            for z, x in tiles:
                key = (strip.values.device, z.start, z.stop, x.start, x.stop)
                if (taps := self._kept.get(key)) is None:
                    near, step = lines = lines or self._lines(box, y)
                    here = slice(x.start - box[2].start, x.stop - box[2].start)
                    first = near[here] + (z.start - box[0].start) * step[here]
                    taps = _tile_taps(strip.values, z.stop - z.start, first, step[here])
                    if self._bytes_to_keep > 0:
                        self._kept[key] = taps
                        self._bytes_to_keep -= taps.indices.nbytes + taps.weights.nbytes
                yield (z, y, x), taps

    def _lines(self, box: Box, y: slice) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Give where the first plane's runs begin, from row y on, and their move with a plane."""
        x, middle = np.arange(box[2].start, box[2].stop), (y.stop - y.start - 1) / 2
        near, far = self.geometry.positions(x, y.start + middle, [[box[0].start], [box[0].stop]])
        step = (far - near) / (box[0].stop - box[0].start)
        return near + np.array([1, -middle - y.start]), step


def run_rows(geometry: TiltGeometry, error_px: float) -> int:
    """Give the longest run whose voxels keep within an RMS error of their places."""
    # The rows of a run of n are off its middle by the root of (n² - 1) / 12.
    longest = math.hypot(1, math.sqrt(12) * error_px / max(_drift_px(geometry), 1e-12))
    return int(min(longest, _LONGEST_RUN))


def _drift_px(geometry: TiltGeometry) -> float:
    """Give the RMS by which a step along y is not one row down the images."""
    z, y, x = np.ix_(*(np.linspace(0, size - 1, 9) for size in geometry.shape))
    drift = geometry.positions(x, y + 1, z) - geometry.positions(x, y, z) - (0, 1)
    return math.sqrt(2 * np.mean(drift**2))


def _transposed(matrix: Tensor) -> Tensor:
    """Transpose by a channel shuffle, which on the CPU is three times as fast as a plain copy."""
    pixel = matrix.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixel, len(matrix)).view(-1, len(matrix))


def _even_pieces(side: slice, longest: int) -> list[slice]:
    length = side.stop - side.start
    return pieces(side, math.ceil(length / math.ceil(length / longest)))


def _tile_taps(
    values: Tensor, planes: int, first: NDArray[np.float64], step: NDArray[np.float64]
) -> _Taps:
    """Interpolate at `(x, view, 2)` columns and rows of a strip, which move by `step` a plane."""
    (views, width, _, _), device = values.shape, values.device
    last = first + (planes - 1) * step
    corner = np.floor(np.minimum(first, last).min(axis=0) + _NEGLIGIBLE_PX)
    reach = (np.maximum(first, last).max(axis=0) - corner).max(axis=0)
    between_rows = reach[1] > _NEGLIGIBLE_PX
    # The margin is for the second tap, and for rounding to single precision.
    columns, rows = int(reach[0] + 2.01), int(reach[1] + 2.01) if between_rows else 1

    view, corner_at = np.arange(views)[:, None, None], corner.astype(np.int64)[:, None, None]
    column = (corner_at[..., 0] + np.arange(columns)[:, None]).clip(0, width - 1)
    runs = np.array(np.broadcast_arrays(view * width + column, corner_at[..., 1] + np.arange(rows)))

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
    of_columns, of_rows = torch.from_numpy(runs.reshape(2, -1)).to(device)
    return _Taps(of_columns, of_rows, indices.flatten(1), torch.cat(weights, dim=1))
