"""PSNR, SSIM and Fourier ring or shell correlation, a block at a time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # Its parts load on first use, after the inputs are checked.
from numpy.typing import NDArray

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, Shape, Volume, box_shape, grown, relative

SSIM_WINDOW = 7
THRESHOLDS = (0.5, 0.143)
_SSIM_BLOCKS = {2: (1, 1024, 1024), 3: (96, 96, 96)}
_SPECTRUM_BLOCKS = {2: (1, 4096, 4096), 3: (256, 256, 256)}
_MOST_SHELLS = 100
_TAPER = 0.1


@dataclass(frozen=True)
class Comparison:
    """An input and its reference over one `(z, y, x)` shape, with what messages call them."""

    values: Volume
    reference: Volume
    shape: Shape
    names: tuple[str, str] = ("The input", "The reference")

    def read(self, box: Box) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Read one box of both."""
        return np.asarray(self.values[box], np.float64), np.asarray(self.reference[box], np.float64)


def score(
    pair: Comparison, is_volume: bool, data_range: float | None, match_intensity: bool
) -> dict[str, Any]:
    """Give the figures of a volume, or of all planes together. The PSNR of equal data is None."""
    means, covariance, (least, greatest) = _moments(pair)
    if not (data_range := data_range or greatest - least):
        raise UserError(f"{pair.names[1]} is constant, so it has no range. Give --data-range.")
    scale, offset = 1.0, 0.0
    if match_intensity:
        scale = float(covariance[0, 1] / covariance[0, 0]) if covariance[0, 0] else 0.0
        offset = float(means[1] - scale * means[0])
    from skimage.metrics import structural_similarity

    # SSIM's window must fit along every axis that it spans.
    dimensions = 3 if is_volume and pair.shape[0] >= SSIM_WINDOW else 2
    squares = similarity = windows = 0.0
    for box in _blocks(pair.shape, _SSIM_BLOCKS[dimensions]):
        wide = grown(box, SSIM_WINDOW // 2, pair.shape)
        wide = wide if dimensions == 3 else (box[0], *wide[1:])
        values, reference = pair.read(wide)
        values = values * scale + offset
        inner = relative(box, wide)
        squares += float(np.square(values[inner] - reference[inner]).sum())
        if dimensions == 2:
            values, reference = values[0], reference[0]
        count = math.prod(side - SSIM_WINDOW + 1 for side in values.shape)
        similarity += count * structural_similarity(values, reference, data_range=data_range)
        windows += count
    error = math.sqrt(squares / math.prod(pair.shape))
    spreads = math.sqrt(covariance[0, 0] * covariance[1, 1])
    frequencies, curve = _fourier_correlation(pair, dimensions)
    return {
        "psnr_db": 20 * math.log10(data_range / error) if error else None,
        "ssim": float(similarity / windows),
        "rmse": error,
        "correlation": float(covariance[0, 1] / spreads) if spreads else None,
        "data_range": data_range,
        "scale": scale,
        "offset": offset,
        "curve": "FSC" if dimensions == 3 else "FRC",
        "cycles_per_pixel": frequencies.tolist(),
        "fourier_correlation": curve.tolist(),
        "resolution_pixels": {str(t): _crossing(frequencies, curve, t) for t in THRESHOLDS},
    }


def _blocks(shape: Shape, most: Shape) -> Iterator[Box]:
    """Cut a shape into blocks whose sides differ by at most one."""
    edges = [
        np.linspace(0, size, -(-size // side) + 1).astype(int) for size, side in zip(shape, most)
    ]
    sides = [[slice(int(a), int(b)) for a, b in itertools.pairwise(axis)] for axis in edges]
    return itertools.product(*sides)


def _moments(pair: Comparison) -> tuple[NDArray[Any], NDArray[Any], tuple[float, float]]:
    """Give the two means, their covariance matrix, and the reference's extremes."""
    sums, products, extremes = np.zeros(2), np.zeros((2, 2)), []
    # About one of the values, the sums do not cancel.
    pivot = np.stack(pair.read((slice(0, 1),) * 3)).reshape(2, 1)
    for box in _blocks(pair.shape, _SSIM_BLOCKS[2]):
        both = np.stack(pair.read(box)).reshape(2, -1)
        for name, values in zip(pair.names, both):
            if not np.isfinite(values).all():
                raise UserError(f"{name} holds values that are not finite, so it has no score.")
        extremes += [float(both[1].min()), float(both[1].max())]
        both -= pivot
        sums += both.sum(axis=1)
        products += both @ both.T
    means = sums / math.prod(pair.shape)
    covariance = products / math.prod(pair.shape) - np.outer(means, means)
    return means + np.ravel(pivot), covariance, (min(extremes), max(extremes))


def _fourier_correlation(pair: Comparison, dimensions: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Correlate rings or shells, with the spectra of all blocks summed."""
    boxes = list(_blocks(pair.shape, _SPECTRUM_BLOCKS[dimensions]))
    shape = box_shape(boxes[0])
    count = min(_MOST_SHELLS, sorted(shape)[-2] // 2)
    axes = [*map(scipy.fft.fftfreq, shape[:-1]), scipy.fft.rfftfreq(shape[-1])]
    radius = np.sqrt(sum(np.square(axis, dtype=np.float32) for axis in np.ix_(*axes)))
    shells = np.rint(radius * (2 * count)).astype(np.intp).ravel()
    # Without a taper, the jump at the border would correlate at every frequency.
    tapers = np.ix_(*map(_taper, shape))
    sums = np.zeros((3, count))
    for box in boxes:
        box = tuple(slice(side.start, side.start + size) for side, size in zip(box, shape))
        spectra = []
        for volume in (pair.values, pair.reference):
            values = np.asarray(volume[box], np.float64)
            values = values - values.mean()
            for taper in tapers:
                values *= taper
            spectra.append(scipy.fft.rfftn(values).ravel())
        first, second = spectra
        for row, (a, b) in zip(sums, ((first, second), (first, first), (second, second))):
            row += np.bincount(shells, a.real * b.real + a.imag * b.imag, count + 1)[1 : count + 1]
    norm = np.sqrt(sums[1] * sums[2])
    curve = np.divide(sums[0], norm, out=np.zeros(count), where=norm > 0)
    return np.arange(1, count + 1) / (2 * count), curve


def _taper(size: int) -> NDArray[Any]:
    position = (np.arange(size) + 0.5) / size
    ramp = np.minimum(1, np.minimum(position, 1 - position) / _TAPER)
    return np.asarray(np.sin(ramp * np.pi / 2) ** 2)


def _crossing(frequencies: NDArray[Any], curve: NDArray[Any], threshold: float) -> float | None:
    """Give the period at which a curve first falls through a threshold, from above it.

    That is 2 pixels if it stays above, and None if it is not above in the first shells.
    """
    above = curve >= threshold
    # The first shells have few coefficients, and little contrast in a defocused image.
    starts = np.flatnonzero(above[: max(1, len(curve) // 10)])
    if not len(starts):
        return None
    falls = starts[-1] + np.flatnonzero(~above[starts[-1] :])
    if not len(falls):
        return 2.0
    around = [falls[0], falls[0] - 1]
    return float(1 / np.interp(threshold, curve[around], frequencies[around]))
