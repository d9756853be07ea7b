"""Weighted back-projection of aligned images, in pieces that take bounded memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from emrestore.contract.geometry import TiltGeometry
from emrestore.contract.tilt_series import RampFilter
from emrestore.contract.volumes import Box, Volume, box_shape, pieces
from emrestore.tomography.filters import ramp_filter
from emrestore.tomography.projection import RUN_ERROR_PX, Projector, Strip, run_rows

# Up to so many voxels times views, an exact result takes a second or two for any geometry.
_ALWAYS_EXACT = 2**27
_PIECE_BYTES = 500e6
# Upright slices need a margin, and have to be turned.
_TURNING_COST = 1.4
_BAND_ROWS = _SLAB_PLANES = 64
# With its margins, such a band is still one run of the projector's.
_TURNED_BAND_ROWS = 88
# The planes of an upright slab, and those that are turned at once and so stay in the cache.
_UPRIGHT_PLANES, _TURNED_PLANES = 32, 8
_FILTERED_AT_ONCE = {"cpu": 2**18, "cuda": 2**25}
# IMOD repeats the first and the last row so many times, before it takes the fill.
_CLAMPED_ROWS = 3


@dataclass(frozen=True, eq=False)
class Channel:
    """What one tomogram is made from. Several are made at once, for little more than one."""

    #: Aligned `(view, y, x)` images.
    images: Volume
    #: Each view's factor. 0 leaves it out.
    weights: NDArray[np.float64]
    #: What a view adds to a voxel that it does not see.
    fill: float
    #: For a logarithm of the images: what is added first, and the least value.
    logarithm: tuple[float, float] | None = None


class Reconstructor:
    """Makes any box of some channels' tomograms.

    An X tilt would make the projector's runs short. Unless `exact`, a large tomogram is therefore
    made on upright slices and then turned, as IMOD does by default, but with cubic interpolation.
    """

    def __init__(
        self,
        geometry: TiltGeometry,
        channels: Sequence[Channel],
        ramp: RampFilter,
        device: torch.device,
        exact: bool = False,
    ) -> None:
        self._shape, self._channels = geometry.shape, channels
        self._ramp, self._device = ramp, device
        exact = exact or math.prod(geometry.shape) * geometry.views <= _ALWAYS_EXACT
        self._projector = Projector(geometry, exact)
        self._to_upright: NDArray[np.float64] | None = None
        if not exact:
            to_upright = _to_upright(geometry)
            upright = geometry.regridded(geometry.shape, np.linalg.inv(to_upright))
            if run_rows(upright, RUN_ERROR_PX) > _TURNING_COST * self._projector.run_rows:
                self._projector, self._to_upright = Projector(upright, exact), to_upright

    def pieces(self) -> list[Box]:
        """Cut the tomogram into boxes that can be made side by side."""
        planes, width = self._shape[0], slice(0, self._shape[2])
        rows = _BAND_ROWS if self._to_upright is None else _TURNED_BAND_ROWS

        def size(planes: int, rows: int) -> int:
            return self.bytes_needed((slice(0, planes), slice(0, rows), width))

        while size(planes, rows) > _PIECE_BYTES and (planes > _SLAB_PLANES or rows > 8):
            thinner, narrower = (max(planes // 2, _SLAB_PLANES), rows), (planes, max(rows // 2, 8))
            choices = [sides for sides in (thinner, narrower) if sides != (planes, rows)]
            planes, rows = min(choices, key=lambda sides: size(*sides))
        bands, slabs = (pieces(slice(0, self._shape[a]), n) for a, n in ((1, rows), (0, planes)))
        return [(z, y, width) for y, z in itertools.product(bands, slabs)]

    def bytes_needed(self, box: Box) -> int:
        """Estimate the memory that making a box takes."""
        geometry, seen = self._projector.geometry, self._rows_seen(box)
        strip = geometry.views * geometry.image_shape[1] * (seen.stop - seen.start)
        slab = math.prod(box_shape((pieces(box[0], _SLAB_PLANES)[0], *box[1:])))
        return int(4 * len(self._channels) * (strip + 3 * slab)) + 2**26

    @torch.inference_mode()
    def make(self, box: Box) -> Iterator[tuple[Box, Tensor]]:
        """Yield a box's `(channel, z, y, x)` voxels, some planes at a time.

        Each slab overwrites the one before.
        """
        strip = self._strip(self._rows_seen(box))
        if self._to_upright is not None:
            yield from self._turned(strip, box)
            return
        memory = torch.empty(0, device=self._device)
        for planes in pieces(box[0], _SLAB_PLANES):
            slab = (planes, *box[1:])
            yield slab, self._projector.back_project_box(strip, slab, memory)

    def _rows_seen(self, box: Box) -> slice:
        if self._to_upright is None:
            return self._projector.rows_seen(box)
        seen = list(map(self._projector.rows_seen, self._upright_slabs(box)))
        return slice(min(rows.start for rows in seen), max(rows.stop for rows in seen))

    def _strip(self, rows: slice) -> Strip:
        """Read, filter and weigh some rows of every view."""
        geometry, device = self._projector.geometry, self._device
        (height, width), count = geometry.image_shape, rows.stop - rows.start
        values = torch.empty(geometry.views, width + 2, count, len(self._channels), device=device)
        wanted = np.arange(rows.start, rows.stop)
        unseen = torch.from_numpy((wanted < -_CLAMPED_ROWS) | (wanted >= height + _CLAMPED_ROWS))
        at_once = max(1, _FILTERED_AT_ONCE[device.type] // (count * width))
        for views in pieces(slice(0, geometry.views), at_once):
            for index, channel in enumerate(self._channels):
                read = channel.images[(views,)].take(wanted, axis=1, mode="clip")
                images = torch.from_numpy(read).to(device, torch.float32)
                if channel.logarithm:
                    images = (
                        images.add_(channel.logarithm[0]).clamp_(min=channel.logarithm[1]).log10_()
                    )
                weights = torch.tensor(channel.weights[views, None, None]).to(images)
                target, fill = values[views, :, :, index], channel.fill * (weights != 0)
                target[:, 1:-1] = (ramp_filter(images, self._ramp) * weights).transpose(1, 2)
                target[:, :1] = target[:, -1:] = fill
                if unseen.any():
                    target[:, :, unseen] = fill
        return Strip(values, rows.start)

    def _upright_places(self, box: Box) -> NDArray[np.float64]:
        """Give the `(2, z, y)` upright planes and rows of a box's lines."""
        assert self._to_upright is not None
        _, by_y, by_z, start = self._to_upright[2:0:-1, :, None, None].swapaxes(0, 1)
        z, y = np.ogrid[box[:2]]
        return np.asarray(by_z * z + by_y * y + start, np.float64)

    def _upright_slabs(self, box: Box) -> list[Box]:
        """Give the boxes of one shape that a box is interpolated from, each at its own rows.

        Their planes lie on one grid for all boxes, so that the projector can keep its weights.
        """
        planes, rows = np.floor(self._upright_places(box)).astype(int)
        lowest, highest = (planes - 1) // _UPRIGHT_PLANES, (planes + 2) // _UPRIGHT_PLANES
        numbers = range(lowest.min(), highest.max() + 1)
        own = [rows[(lowest == number) | (highest == number)] for number in numbers]
        height = int(max(map(np.ptp, own))) + 4
        corners = [(n * _UPRIGHT_PLANES, int(seen.min()) - 1) for n, seen in zip(numbers, own)]
        return [(slice(z, z + _UPRIGHT_PLANES), slice(y, y + height), box[2]) for z, y in corners]

    def _turned(self, strip: Strip, box: Box) -> Iterator[tuple[Box, Tensor]]:
        """Make upright slabs into a ring, and interpolate each of the box's planes from that."""
        slabs, places = self._upright_slabs(box), self._upright_places(box)[..., None]
        neighbours = np.floor(places) + np.arange(-1, 3)
        along_z, along_y = catmull_rom(np.abs(neighbours - places)).astype(np.float32)
        planes, rows = neighbours.astype(np.int32)
        number, plane = np.divmod(planes - slabs[0][0].start, _UPRIGHT_PLANES)
        parts = pieces(slice(0, len(planes)), _TURNED_PLANES)
        held, channels = 1 + max(int(np.ptp(number[part])) for part in parts), len(self._channels)
        ring = torch.empty(held, channels, *box_shape(slabs[0]), device=self._device)
        depth, height = ring.shape[2:4]
        first_rows = np.array([slab[1].start for slab in slabs])
        firsts = (number % held * channels * depth + plane) * height - first_rows[number]
        of_channel = torch.arange(channels, device=self._device)[:, None, None] * (depth * height)
        in_ring = [-1] * held
        for part in parts:
            for index in set(range(number[part].min(), number[part].max() + 1)) - set(in_ring):
                self._projector.back_project_box(strip, slabs[index], ring[index % held])
                in_ring[index % held] = index
            taps, shares = (
                torch.from_numpy(table.reshape(-1, 16)).to(self._device)
                for table in (
                    firsts[part, :, :, None] + rows[part, :, None],
                    along_z[part, :, :, None] * along_y[part, :, None],
                )
            )
            taps, shares = (taps + of_channel).flatten(0, 1), shares.repeat(channels, 1)
            turned = embedding_bag(taps, ring.flatten(0, 3), mode="sum", per_sample_weights=shares)
            slab = (slice(box[0].start + part.start, box[0].start + part.stop), *box[1:])
            yield slab, turned.view(-1, *box_shape(slab))


def _to_upright(geometry: TiltGeometry) -> NDArray[np.float64]:
    """Give the 4×4 turn about x after which a voxel's y is, on average, its row on the images."""
    _, by_y, by_z, start = geometry.matrices[..., 1, :].reshape(-1, 4).mean(axis=0)
    cosine, sine = np.array([by_y, -by_z]) / math.hypot(by_y, by_z)
    return np.array([[1, 0, 0, 0], [0, cosine, -sine, start], [0, sine, cosine, 0], [0, 0, 0, 1]])


def catmull_rom(t: NDArray[np.float64]) -> NDArray[np.float64]:
    """Give the weights of cubic interpolation, at distances from 0 to 2."""
    return np.where(t < 1, 1.5 * t**3 - 2.5 * t**2 + 1, -0.5 * t**3 + 2.5 * t**2 - 4 * t + 2)
