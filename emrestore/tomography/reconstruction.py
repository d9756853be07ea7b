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
        planes, rows, width = self._shape[0], _BAND_ROWS, slice(0, self._shape[2])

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
        geometry, seen = self._projector.geometry, self._projector.rows_seen(self._source(box))
        strip = geometry.views * geometry.image_shape[1] * (seen.stop - seen.start)
        slab = math.prod(box_shape(self._source((pieces(box[0], _SLAB_PLANES)[0], *box[1:]))))
        return int(4 * len(self._channels) * (strip + 3 * slab)) + 2**26

    @torch.inference_mode()
    def make(self, box: Box) -> Iterator[tuple[Box, Tensor]]:
        """Yield a box's `(channel, z, y, x)` voxels, some planes at a time.

        Each slab overwrites the one before.
        """
        memory = torch.empty(0, device=self._device)
        strip = self._strip(self._projector.rows_seen(self._source(box)))
        for planes in pieces(box[0], _SLAB_PLANES):
            slab = (planes, *box[1:])
            values = self._projector.back_project_box(strip, self._source(slab), memory)
            yield slab, values if self._to_upright is None else self._turned(values, slab)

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

    def _upright_places(self, z: NDArray[np.int64], y: NDArray[np.int64]) -> NDArray[np.float64]:
        """Give the `(2, z, y)` upright planes and rows of some of the tomogram's."""
        assert self._to_upright is not None
        _, by_y, by_z, start = self._to_upright[2:0:-1, :, None, None].swapaxes(0, 1)
        return np.asarray(by_z * z[:, None] + by_y * y + start, np.float64)

    def _source(self, box: Box) -> Box:
        """Give the projector's voxels that a box is interpolated from."""
        if self._to_upright is None:
            return box
        places = self._upright_places(*(np.array([s.start, s.stop - 1]) for s in box[:2]))
        return (*(slice(math.floor(p.min()) - 1, math.floor(p.max()) + 3) for p in places), box[2])

    def _turned(self, upright: Tensor, box: Box) -> Tensor:
        places = self._upright_places(*(np.arange(s.start, s.stop) for s in box[:2]))[..., None]
        neighbours = np.floor(places) + np.arange(-1, 3)
        along_z, along_y = catmull_rom(np.abs(neighbours - places))
        planes, rows = (n - side.start for n, side in zip(neighbours, self._source(box)))
        indices = planes[..., None] * upright.shape[2] + rows[..., None, :]
        weights = along_z[..., None] * along_y[..., None, :]
        taps = torch.tensor(indices.reshape(-1, 16), dtype=torch.int64, device=self._device)
        shares = torch.tensor(weights.reshape(-1, 16)).to(upright)
        lines = upright.flatten(0, 2)
        firsts = torch.arange(0, len(lines), len(lines) // len(upright), device=self._device)
        taps, shares = (taps + firsts[:, None, None]).flatten(0, 1), shares.repeat(len(upright), 1)
        turned = embedding_bag(taps, lines, mode="sum", per_sample_weights=shares)
        return turned.view(-1, *box_shape(box))


def _to_upright(geometry: TiltGeometry) -> NDArray[np.float64]:
    """Give the 4×4 turn about x after which a voxel's y is, on average, its row on the images."""
    _, by_y, by_z, start = geometry.matrices[..., 1, :].reshape(-1, 4).mean(axis=0)
    cosine, sine = np.array([by_y, -by_z]) / math.hypot(by_y, by_z)
    return np.array([[1, 0, 0, 0], [0, cosine, -sine, start], [0, sine, cosine, 0], [0, 0, 0, 1]])


def catmull_rom(t: NDArray[np.float64]) -> NDArray[np.float64]:
    """Give the weights of cubic interpolation, at distances from 0 to 2."""
    return np.where(t < 1, 1.5 * t**3 - 2.5 * t**2 + 1, -0.5 * t**3 + 2.5 * t**2 - 4 * t + 2)
