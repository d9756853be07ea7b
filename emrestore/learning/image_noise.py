"""Measuring the noise of the training images, and shaping the blind spot to cover it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from emrestore.learning.masking import BlindSpot
from emrestore.learning.planes import Array, blocks_of, finest_detail
from emrestore.sem.noise import LAGS, MAX_IMAGES, NoiseModel, estimate_noise

# A correlation counts from this share of the strongest on, but the threshold stays within these.
_LEAST_SHARE, _THRESHOLDS = 0.25, (0.06, 0.11)
# The noise must end this soon along one axis, or the specimen is hidden with it.
_MOST_REACH, _MOST_CORRELATION = {2: 2, 3: 1}, 0.65
_BLOCK = 16


@dataclass(frozen=True)
class ImageNoise:
    """The noise of some standardised windows."""

    model: NoiseModel
    #: For each axis, the correlation at lags from 1.
    correlations: tuple[tuple[float, ...], ...]
    #: The share that the noise has in the variance of the flattest regions.
    share_where_flat: float
    #: Whether it is bell-shaped, and neither clipped nor coarsely rounded.
    is_gaussian: bool

    @property
    def reach(self) -> list[int]:
        """The last lag that counts, along each axis."""
        sizes = np.abs(self.correlations)
        # A volume has so little contrast that even a weak correlation would pass for structure.
        share = _LEAST_SHARE * (len(sizes) == 2)
        counts = sizes > np.clip(share * sizes.max(), *_THRESHOLDS)
        reach: list[int] = (counts * np.arange(1, LAGS + 1)).max(1).tolist()
        return reach

    @property
    def is_white(self) -> bool:
        """Whether no correlation at all was found."""
        return bool(np.abs(self.correlations).max() < 0.025)

    @property
    def can_be_hidden(self) -> bool:
        """Whether a blind spot can cover the noise and leave something to learn from."""
        axes = zip(self.reach, self.correlations, strict=True)
        most = _MOST_REACH[len(self.correlations)]
        return any(reach <= most and lags[0] < _MOST_CORRELATION for reach, lags in axes)

    @property
    def blind_spot(self) -> BlindSpot:
        """A spot that covers the noise: as narrow as it can be along the cleanest axis.

        Along axes where the noise reaches further, everything is hidden. That covers scan streaks
        and a tomogram's rays however long they are, and every pixel of the line or plane is scored.
        """
        reach = self.reach
        least = min(reach)
        if len(reach) == 3 and sorted(reach)[1] > 0:
            cleanest = min(range(3), key=lambda axis: (reach[axis], self.correlations[axis][0]))
            return BlindSpot(tuple(least if axis == cleanest else None for axis in range(3)))
        return BlindSpot(tuple(least if one == least else None for one in reach))

    def describe(self, unit: float) -> dict[str, Any]:
        """Give the figures for a model's header. `unit` is the windows' unit, in grey levels."""
        names = "zyx"[-len(self.correlations) :]
        lags = {name: np.round(one, 3).tolist() for name, one in zip(names, self.correlations)}
        return {"sd": self.model.sd * unit, "correlation": lags}


def measure_noise(windows: Sequence[Array]) -> ImageNoise:
    """Measure the noise of `(y, x)` or `(z, y, x)` windows, which are NaN in their padding."""
    windows = _spread(windows)
    if windows[0].ndim == 2:
        images = [np.nan_to_num(window) for window in windows]
        model = estimate_noise(images)
        correlations = [model.across, model.along]
    else:
        # The estimator takes the noise for a product along its two axes. A missing wedge is no
        # such product, so the axis along which it smears is left out and measured on its own.
        smeared = _smeared_axis(windows)
        turned = [np.moveaxis(window, smeared, 0) for window in windows]
        images = [np.nan_to_num(image) for image in _spread([i for w in turned for i in w])]
        model = estimate_noise(images)
        correlations = [model.across, model.along]
        whitest = 1 + int(np.abs(correlations).sum(1).argmin())
        correlations.insert(smeared, _between_planes(turned, whitest))
    return ImageNoise(model, tuple(correlations), *_where_flat(images, model))


def _spread(items: Sequence[Array]) -> list[Array]:
    """Pick as many as the estimator reads, from all over, and leave out those with no data."""
    live = [item for item in items if np.isfinite(item).mean() > 0.25] or list(items)
    picks = np.linspace(0, len(live) - 1, min(len(live), MAX_IMAGES)).round().astype(int)
    return [live[index] for index in picks]


def _smeared_axis(volumes: Sequence[Array]) -> int:
    """Give z, unless another axis has far less fine detail, as y has in an unrotated tomogram."""
    if min(volumes[0].shape) < 24:
        return int(np.argmin(volumes[0].shape))
    powers = [sum(np.nansum(finest_detail(v, [axis]) ** 2) for v in volumes) for axis in range(3)]
    return int(np.argmin(np.multiply(powers, (0.3, 1, 1))))


def _between_planes(volumes: Sequence[Array], whitest: int) -> tuple[float, ...]:
    """Correlate the planes' finest detail along one axis, in which there is little specimen."""
    sums = np.zeros(LAGS + 1)
    for volume in volumes:
        detail = np.nan_to_num(finest_detail(volume, [whitest]))
        limit = 3 * detail.std()
        detail = detail.clip(-limit, limit)
        for lag in range(min(LAGS + 1, len(detail))):
            sums[lag] += np.mean(detail[lag:] * detail[: len(detail) - lag])
    return tuple((sums[1:] / (sums[0] or 1)).tolist())


def _where_flat(images: Sequence[Array], model: NoiseModel) -> tuple[float, bool]:
    """Give the noise's share of the flattest blocks' variance, and whether it is Gaussian there."""
    smooth = [ndimage.uniform_filter(image, 3) for image in images]
    blocks, coarse = (np.concatenate([blocks_of(i, _BLOCK) for i in x]) for x in (images, smooth))
    live = (np.ptp(blocks, 1).min(1) > 0) & (np.ptp(blocks, 2).min(1) > 0)
    if not live.any():
        return 1.0, False
    blocks, coarse = blocks[live], coarse[live]
    variance = model.variance(blocks.mean((1, 2)))
    flat = np.argsort(coarse.var((1, 2)) / variance)[: max(8, len(blocks) // 4)]
    share = float(np.median(variance[flat] / blocks[flat].var((1, 2))))
    noise = ((blocks - coarse)[flat] / np.sqrt(variance[flat, None, None])).ravel()
    noise /= noise.std()
    chance = 3 / np.sqrt(noise.size)
    is_bell = abs(np.mean(noise**3)) < 0.15 + 3 * chance and np.mean(noise**4) < 3.3 + 5 * chance

    return share, bool(is_bell and all(_is_continuous(image, model.sd) for image in images))


def _is_continuous(image: Array, sd: float) -> bool:
    values, counts = np.unique(image[image != 0], return_counts=True)
    if len(values) < 2:
        return False
    clipped = (counts[0] + counts[-1] - 2) / counts.sum()
    return bool(clipped < 0.002 and np.median(np.diff(values)) < sd / 3)
