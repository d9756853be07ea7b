"""The noise of a scan: a variance that is linear in the signal, and correlation between neighbours.

Small blocks are cosine-transformed. Low frequencies tell which blocks are free of texture, and
high ones, whose noise is independent of that choice, give the estimate. The noise's spectrum is
taken to be a product of one along x and one along y. So the highest frequencies across the scan
lines, which hold no specimen, show the whole spectrum along them, and the other way round.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, special

from emrestore.contract.errors import UserError
from emrestore.contract.options.sem import LEAST_SIDE
from emrestore.sem.registration import Image, Shift, overlap, shifted

LAGS = 5
MAX_IMAGES = 16
_SIDE = LEAST_SIDE // 2
_COSINES = fft.dct(np.eye(_SIDE, dtype=np.float32), axis=0, norm="ortho")
# The first frequency taken for noise. A difference of two scans has next to no specimen in it.
_BAND, _DIFFERENCE_BAND = 9, 5
_MAX_BLOCKS, _MOST_BINS = 20_000, 16
_FLATTEST_SHARE = 0.15
_MAX_CLIPPED_SHARE = 0.3


class NoNoiseError(UserError):
    """The image is blank."""

    def __init__(self) -> None:
        super().__init__(
            "There is no noise to measure: the image is constant or clipped throughout."
        )


@dataclass(frozen=True)
class NoiseModel:
    """Equation 1 of Roels et al. (2016): the variance is `variance_at_zero + alpha * signal`."""

    #: The standard deviation at the image's median level.
    sd: float
    #: The paper's sigma squared. It is negative if zero lies below the detector's black level.
    variance_at_zero: float
    #: Negative in an image whose contrast was inverted.
    alpha: float
    #: A floor, for levels far from those that were measured.
    least_variance: float
    #: The correlation at lags of 1 to `LAGS` pixels, along the scan line (x) and across it (y).
    along: tuple[float, ...]
    across: tuple[float, ...]

    def variance(self, levels: Any) -> Any:
        """Give the noise's variance at the signal levels in an array or a tensor."""
        return (self.variance_at_zero + self.alpha * levels).clip(self.least_variance)

    def scaled(self, factor: float) -> "NoiseModel":
        """Give the same noise with `factor` times the variance."""
        return replace(
            self,
            sd=self.sd * math.sqrt(factor),
            variance_at_zero=self.variance_at_zero * factor,
            alpha=self.alpha * factor,
            least_variance=self.least_variance * factor,
        )


@dataclass(frozen=True)
class _Blocks:
    #: `(n, side, side)` squared cosine coefficients, and the levels' means and variances.
    power: Image
    level: Image
    spread: Image
    #: `(n, 2)` shares of pixels at the lowest and at the highest value.
    clipped: Image
    #: How many blocks cover a pixel.
    redundancy: float


def estimate_noise(images: Iterable[Image], blocks: int = _MAX_BLOCKS) -> NoiseModel:
    """Measure the noise that some 2D images share. Only the first `MAX_IMAGES` are read.

    Fewer `blocks` are quicker and less exact.
    """
    chosen = list(itertools.islice(images, MAX_IMAGES))
    budget = blocks // math.isqrt(len(chosen))
    return _fit([_blocks(image, image, _at_limits(image), budget) for image in chosen], _BAND)


def noise_from_repeats(scans: Sequence[Image], shifts: Sequence[Shift]) -> NoiseModel:
    """Measure the noise from the differences of repeated scans, which `shifts` register."""
    box, parts = overlap(scans[0].shape, shifts), []
    pairs = list(itertools.pairwise(zip(scans[:MAX_IMAGES], shifts)))
    for pair in pairs:
        first, second = (shifted(scan, shift)[box] for scan, shift in pair)
        limits = sum(
            np.roll(_at_limits(scan), np.round(shift).astype(int), (1, 2))[:, box[0], box[1]] / 2
            for scan, shift in pair
        )
        noise, level = (first - second) / math.sqrt(2), (first + second) / 2
        parts.append(_blocks(noise, level, limits, _MAX_BLOCKS // math.isqrt(len(pairs))))
    return _fit(parts, _DIFFERENCE_BAND)


def find_spikes(image: Image, noise: NoiseModel) -> Image:
    """Mark lone pixels that stand out from their neighbours far more than noise or blur allow."""
    limit = 10 * math.sqrt(max(noise.sd**2, noise.least_variance))
    steep = np.abs(np.diff(image[1:-1], axis=1)) > limit
    y, x = (axis + 1 for axis in np.nonzero(steep[:, 1:] & steep[:, :-1]))
    around = np.stack(
        [image[y + v - 1, x + u - 1] for v, u in np.ndindex(3, 3) if (v, u) != (1, 1)]
    )
    low, high = around.min(0), around.max(0)
    spikes = np.zeros(image.shape, bool)
    spikes[y, x] = np.maximum(image[y, x] - high, low - image[y, x]) > limit + 8 * (high - low)
    return spikes


def _at_limits(image: Image) -> Image:
    return np.stack([image == image.min(), image == image.max()])


def _blocks(values: Image, levels: Image, limits: Any, budget: int) -> _Blocks:
    if min(values.shape) < LEAST_SIDE:
        raise UserError(f"The noise cannot be measured on fewer than {LEAST_SIDE} pixels a side.")
    step = max(_SIDE // 3, math.ceil(math.sqrt(values.size / budget)))

    def over_blocks(image: Image) -> Image:
        """Add up each block. Rows go first and whole, which is many times quicker than by block."""
        dtype = np.uint8 if image.dtype == bool else np.float64
        lines = sliding_window_view(image, _SIDE, 0)[::step].sum(-1, dtype)
        sums: Image = sliding_window_view(lines, _SIDE, 1)[:, ::step].sum(-1, dtype)
        return sums.ravel()

    level = over_blocks(levels) / _SIDE**2
    spread = over_blocks(np.square(levels, dtype=float)) / _SIDE**2 - level**2
    clipped = np.stack([over_blocks(mask) for mask in limits], 1) / _SIDE**2
    windows = sliding_window_view(values, (_SIDE, _SIDE))[::step, ::step]
    blocks = (windows - windows[..., :1, :1].astype(np.float32)).astype(np.float32, "C")
    # Padding, masks and lettering have lines of one value, which noise has not.
    pixels = np.ascontiguousarray(blocks.reshape(-1, _SIDE**2).T).reshape(_SIDE, _SIDE, -1)
    noisy = (pixels != pixels[:1]).any(0).all(0) & (pixels != pixels[:, :1]).any(1).all(0)
    power = np.square(_COSINES @ blocks.reshape(-1, _SIDE, _SIDE)[noisy] @ _COSINES.T, dtype=float)
    return _Blocks(power, level[noisy], spread[noisy], clipped[noisy], max(1, (_SIDE / step) ** 2))


def _fit(parts: Sequence[_Blocks], band: int) -> NoiseModel:
    power, level, spread, clipped = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("power", "level", "spread", "clipped")
    )
    if len(level) < 8:
        raise NoNoiseError
    redundancy = float(np.mean([part.redundancy for part in parts]))
    frequency = np.maximum(*np.indices((_SIDE, _SIDE)))
    high, low = frequency >= band, (frequency < band) & (frequency > (band > _DIFFERENCE_BAND))
    bins = _bins(level, clipped.sum(1), int(len(level) / redundancy))

    spectrum = np.ones((_SIDE, _SIDE))
    for _ in range(2):
        texture = power[:, low] @ (1 / spectrum[low]) / low.sum()
        energy = power[:, high] @ (1 / spectrum[high]) / high.sum()
        flat = [_flattest(members, texture, energy, int(low.sum())) for members in bins]
        pooled = np.sum([power[members].sum(0) / energy[members].mean() for members in flat], 0)
        across, along = _factors(pooled, band)
        spectrum = np.outer(across, along)
    if _correlations(across, 0)[0] > 0.9 or _correlations(along, 0)[0] > 0.97:
        # That is a smooth specimen with no noise on it but rounding, as simulations have.
        finest = float(np.median(power[:, band:, band:].mean((1, 2)))) + 1e-12 * float(power.mean())
        return NoiseModel(math.sqrt(finest), finest, 0.0, finest, (0.0,) * LAGS, (0.0,) * LAGS)
    energy = power[:, high] @ (1 / spectrum[high]) / high.sum()

    counts = np.array([len(members) / redundancy for members in flat])
    unclipped = [
        _unclipped(level[m], spread[m], energy[m].mean(), clipped[m].mean(0)) for m in flat
    ]
    levels, variances = np.array(unclipped).T
    # The correction is for Gaussian levels, so those that are less clipped count for more.
    shares = np.array([clipped[members].sum(1).mean() for members in flat])
    errors = np.hypot(np.sqrt(2 / (counts * high.sum())), (shares - shares.min()) / 2)
    at_zero, alpha = _line(levels, variances, errors)
    least = float(variances.min()) / 4
    # Twice what chance gives, or what the finest texture adds.
    doubt = max(0.015, 2.5 / math.sqrt(counts.sum() * _SIDE * (_SIDE - band)))
    return NoiseModel(
        math.sqrt(max(least, at_zero + alpha * float(np.median(level)))),
        at_zero,
        alpha,
        least,
        _correlations(along, doubt),
        _correlations(across, doubt),
    )


def _bins(level: Image, clipped: Image, independent: int) -> list[Image]:
    """Group blocks by level, half by rank and half by value. Heavily clipped groups are dropped."""
    order = np.argsort(level)
    count = int(np.clip(independent // 20, 1, _MOST_BINS))
    low, high = np.percentile(level, (0.5, 99.5))
    by_value = np.clip((level[order] - low) / (high - low or 1), 0, 1)
    position = (np.linspace(0, 1, len(level)) + by_value) / 2
    groups = np.split(order, np.searchsorted(position, np.arange(1, count) / count))
    groups = [members for members in groups if len(members) >= min(24, len(level) // count)]
    shares = [clipped[members].mean() for members in groups]
    most = max(_MAX_CLIPPED_SHARE, min(shares))
    return [members for members, share in zip(groups, shares) if share <= most]


def _flattest(members: Image, texture: Image, energy: Image, terms: int) -> Image:
    """Keep the blocks whose low frequencies look like noise, or else those that come nearest."""
    ranked = members[np.argsort(texture[members])]
    fewest = max(8, int(_FLATTEST_SHARE * len(ranked)))
    noise = np.median(energy[ranked[:fewest]])
    kept = ranked[: max(fewest, (texture[ranked] < noise * (1 + 2 * math.sqrt(2 / terms))).sum())]
    chosen: Image = kept[energy[kept] <= 4 * np.median(energy[kept])]
    return chosen


def _factors(power: Image, band: int) -> tuple[Image, Image]:
    """Give the spectra across and along the scan lines, each with a mean of 1."""
    across, along = np.ones(_SIDE), np.ones(_SIDE)
    for _ in range(3):
        along = (power[band:] / across[band:, None]).mean(0) + 1e-12
        across = (power[:, band:] / along[band:]).mean(1) + 1e-12
    return across / across.mean(), along / along.mean()


def _correlations(spectrum: Image, doubt: float) -> tuple[float, ...]:
    """Turn the variances of cosine coefficients into correlations, up to the last sure one."""
    lag = np.abs(np.subtract.outer(*[np.arange(_SIDE)] * 2))
    design = np.stack([((_COSINES @ (lag == k)) * _COSINES).sum(1) for k in range(1, LAGS + 3)], 1)
    found = np.linalg.lstsq(design, spectrum - 1, rcond=None)[0][:LAGS]
    sure = np.abs(found) > doubt * np.linspace(1, 2, LAGS)
    return tuple(np.where(np.logical_or.accumulate(sure[::-1])[::-1], found, 0.0).tolist())


def _unclipped(means: Image, spreads: Image, variance: float, shares: Image) -> tuple[float, float]:
    """Give the level and the noise's variance that a group of blocks had before clipping.

    Where noise is all that varies, it lost its tails. Where the signal varies far more, the
    clipped pixels lost all their noise, and the others none.
    """
    below, above = np.clip(shares.astype(float), 1e-12, 0.9)
    start, stop = special.ndtri(below), -special.ndtri(above)
    at_start, at_stop = (math.exp(-z * z / 2) / math.sqrt(2 * math.pi) for z in (start, stop))
    first = start * below + stop * above + at_start - at_stop
    inside = max(0.01, 1 - below - above)
    second = start**2 * below + stop**2 * above + inside + start * at_start - stop * at_stop
    left, spread = max(0.01, second - first**2), max(variance, spreads.mean() + means.var())
    noise_share = variance / spread
    moved = (1 - noise_share) * (at_start - at_stop) / inside - first
    kept = inside - (inside - left) * math.sqrt(noise_share)
    return means.mean() + moved * math.sqrt(spread / left), variance / kept


def _line(levels: Image, variances: Image, relative_errors: Image) -> tuple[float, float]:
    """Fit the variance at zero and its slope. A slope that could be chance is taken as none."""
    centre = levels.mean()
    spread = levels.std() or 1
    design = np.stack([np.ones(len(levels)), (levels - centre) / spread], 1)
    errors = np.hypot(relative_errors, 0.01)
    for terms in (2, 1) if len(levels) > 1 else (1,):
        fitted, trust = variances, np.ones(len(levels))
        for _ in range(10):
            weights = trust / (errors * fitted)
            weighted = design[:, :terms] * weights[:, None]
            solution = np.linalg.lstsq(weighted, variances * weights, rcond=None)[0]
            fitted = np.maximum(design[:, :terms] @ solution, variances.min() / 2)
            misfit = (variances / fitted - 1) / errors
            # Texture only ever adds, so a level far above the line is the less believable.
            trust = 1 / np.sqrt(1 + (misfit / np.where(misfit > 0, 3, 6)) ** 2)
        scatter = max(1, np.sum((misfit * trust) ** 2) / max(1, len(levels) - 2))
        error = math.sqrt(scatter * np.linalg.inv(weighted.T @ weighted)[-1, -1])
        if terms == 2 and abs(solution[1]) > 2.5 * error:
            alpha = float(solution[1] / spread)
            return float(solution[0] - alpha * centre), alpha
    return float(solution[0]), 0.0
