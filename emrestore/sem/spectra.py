"""Power spectra of a scan's noise and of its specimen, from which the filters take their strength.

Frequencies are in radians a pixel. White noise of variance v has a power of v.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, linalg, optimize

from emrestore.contract.volumes import Shape
from emrestore.sem.blur import Blur
from emrestore.sem.noise import NoiseModel
from emrestore.sem.registration import Image, frequencies

_SUSPECT_SLOPE = 1.8
_MOST_GAIN, _MOST_DOUBTFUL_GAIN = 30, 2
_RINGS, _SECTORS = 48, 8


@dataclass(frozen=True)
class Spectra:
    """A specimen of power `exp(level) * (f² + knee²) ** (-slope / 2)`, blurred, under noise."""

    noise: NoiseModel
    #: The mean over the image.
    noise_variance: float
    level: float
    knee: float
    slope: float
    blur: Blur
    #: Whether the scan has more fine detail than `blur` can have let through.
    too_sharp: bool

    def specimen(self, shape: Shape) -> Image:
        """Give the power before the blur, in rfft order."""
        ky, kx = (k.astype(np.float32) for k in frequencies(shape))
        power: Image = np.exp(self.level - self.slope / 2 * np.log(ky**2 + kx**2 + self.knee**2))
        return power


def noise_colour(noise: NoiseModel, shape: Shape) -> Image:
    """Give the power of noise with these correlations and a variance of 1, in rfft order."""
    across, along = map(_autoregressive, (noise.across, noise.along), frequencies(shape))
    colour: Image = across * along
    return colour


def _autoregressive(correlations: Sequence[float], frequency: Image) -> Image:
    """Continue correlations as an autoregression, whose whitening filter is no longer than they."""
    known = np.array([1.0, *correlations])
    # Measured correlations need not be ones that a process can have.
    while linalg.eigvalsh(linalg.toeplitz(known))[0] < 0.03:
        known[1:] *= 0.98
    taps = linalg.solve_toeplitz(known, np.eye(len(known))[0])
    response = np.polynomial.polynomial.polyval(np.exp(1j * frequency), taps)
    return np.asarray(taps[0] / np.abs(response) ** 2, np.float32)


def taper(shape: Shape) -> Image:
    """Give the window under which a block's power is measured. Its mean square is 1."""
    window = np.outer(*(np.hanning(size + 2)[1:-1] for size in shape))
    return np.asarray(window / np.sqrt(np.mean(window**2)), np.float32)


def fit_spectra(blocks: Image, noise: NoiseModel, blur: Blur | None, doubt_noise: bool) -> Spectra:
    """Fit `(n, y, x)` blocks of a scan. Without a `blur`, fit that too.

    The blocks are in units of the noise under their `taper`. In one image, specimen that reaches
    the highest frequencies passes for noise. With `doubt_noise`, the fit may give some back.
    """
    power = _Periodogram(blocks, noise)
    misfit, terms = power.fit(blur, doubt_noise)
    too_sharp = False
    if blur:
        # Too wide a blur is made up for by a specimen of unlikely sharpness, or cannot be at all.
        factor, margin = (0.75, 0.003) if terms[2] < _SUSPECT_SLOPE else (0.25, 0.1)
        narrower = Blur(factor * blur.major, factor * blur.minor, blur.angle_deg)
        too_sharp = power.fit(narrower, doubt_noise)[0] < misfit - margin
    if too_sharp:
        terms = power.fit(blur, doubt_noise=False, cautious=True)[1]
    level, log_knee, slope, spread, log_share, *powers = terms
    (gain_y, across), (gain_x, along) = map(_raised, (noise.across, noise.along), powers)
    share, knee = math.exp(log_share) * gain_y * gain_x, math.exp(log_knee)
    if blur:
        # No fit may have the deconvolution amplify a frequency beyond reason.
        most, transfer = _MOST_DOUBTFUL_GAIN if too_sharp else _MOST_GAIN, power.passed(blur) ** 0.5
        ratio = math.exp(level) * (power.squares + knee**2) ** (-slope / 2) / (share * power.floor)
        level -= math.log(max(1, np.max(ratio * transfer * (1 / most - transfer))))
    noise = replace(noise.scaled(share), across=across, along=along)
    return Spectra(noise, share, level, knee, slope, blur or Blur.round(spread**0.5), too_sharp)


class _Periodogram:
    """The power of some blocks, pooled in rings and sectors."""

    def __init__(self, blocks: Image, noise: NoiseModel) -> None:
        self._shape = blocks.shape[1:]
        window, (ky, kx) = taper(self._shape), frequencies(self._shape)
        centred = blocks - (blocks * window).sum((1, 2), keepdims=True) / window.sum()
        squared = ky**2 + kx**2
        ring = (_RINGS * (squared / np.pi**2) ** 0.3).astype(int)
        sector = (np.arctan2(ky, kx) / np.pi % 1 * _SECTORS).astype(int) % _SECTORS
        self._cells = np.unique((ring * _SECTORS + sector).ravel()[1:], return_inverse=True)[1]
        self._counts = np.bincount(self._cells)
        self._power = self._pooled((np.abs(fft.rfft2(centred * window)) ** 2).mean(0) / window.size)
        colours = np.broadcast_arrays(*map(_autoregressive, (noise.across, noise.along), (ky, kx)))
        #: Each cell's squared frequency, and its noise.
        self.squares, self.floor = self._pooled(squared), self._pooled(colours[0] * colours[1])
        # The noise may change by a factor, and by a power of its colour along each axis.
        self._changes = np.array([self.floor**0, *map(self._pooled, np.log(colours))])

    def passed(self, blur: Blur) -> Image:
        """Give the share of each cell's power that a blur lets through."""
        return self._pooled(blur.transfer(self._shape) ** 2)

    def fit(
        self, blur: Blur | None, doubt_noise: bool, cautious: bool = False
    ) -> tuple[float, list[float]]:
        """Maximise Whittle's likelihood. A `cautious` fit heeds only what the blur leaves intact.

        Gives the misfit, and the level, log knee, slope, a further blur's variance and `_changes`.
        """
        power, squares, passed = self._power, self.squares, self.passed(blur or Blur())
        # Where noise is all there is, small faults of its model would outvote the specimen.
        votes = np.minimum(self._counts, 12) * (passed >= min(0.5 * cautious, passed.max()))
        votes = votes / votes.sum()

        def misfit(guess: Image) -> tuple[float, Image]:
            level, log_knee, slope, spread = guess[:4]
            bent = squares + math.exp(2 * log_knee)
            signal = np.exp(level - slope / 2 * np.log(bent) - spread * squares) * passed
            background = self.floor * np.exp(guess[4:] @ self._changes)
            model = signal + background
            slopes = np.ones(len(bent)), slope * (squares / bent - 1), -np.log(bent) / 2, -squares
            pull = votes * (1 - power / model) / model
            gradient = np.concatenate([signal * slopes, background * self._changes]) @ pull
            return float(votes @ (np.log(model) + power / model)), gradient

        start = math.log(np.max(power * squares**1.5 * (squares < 0.3)) + 1e-6)
        bounds = [(start - 25, start + 25), (-5, 0.5), (3 if cautious else 1, 6)]
        bounds += [(0, 0 if blur else 1000)]
        bounds += [(-2, 0), (-1, 0), (-1, 0.5)] if doubt_noise else [(0, 0)] * 3
        guess = [start, -2.5, 3, 0, 0, 0, 0]
        found = optimize.minimize(misfit, guess, jac=True, bounds=bounds, options={"ftol": 1e-11})
        return float(found.fun), found.x.tolist()

    def _pooled(self, values: Image) -> Image:
        means: Image = np.bincount(self._cells, values.ravel()[1:]) / self._counts
        return means


def _raised(correlations: tuple[float, ...], power: float) -> tuple[float, tuple[float, ...]]:
    """Give the variance and correlations of noise whose colour is raised to `1 + power`."""
    if not (power and any(correlations)):
        return 1.0, correlations
    covariances = fft.irfft(
        _autoregressive(correlations, np.linspace(0, np.pi, 129)) ** (1 + power)
    )
    found = covariances[1 : len(correlations) + 1] / covariances[0]
    return float(covariances[0]), tuple(np.where(correlations, found, 0.0).tolist())
