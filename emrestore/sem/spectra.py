"""Power spectra of a scan's noise and of its specimen, from which the filters take their strength.

Frequencies are in radians a pixel. White noise of variance v has a power of v.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import fft, linalg, optimize

from emrestore.contract.volumes import Shape
from emrestore.sem.blur import Blur
from emrestore.sem.noise import NoiseModel
from emrestore.sem.registration import Image, frequencies

_SLOPES, _SUSPECT_SLOPE = (1.0, 6.0), 1.8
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
    """Fit `(n, y, x)` blocks of a scan by Whittle's likelihood. Without a `blur`, fit that too.

    The blocks are in units of the noise under their `taper`. In one image, specimen that reaches
    the highest frequencies passes for noise. With `doubt_noise`, the fit may give some back.
    """
    shape = blocks.shape[1:]
    window = taper(shape)
    centred = blocks - (blocks * window).sum((1, 2), keepdims=True) / window.sum()
    periodogram = (np.abs(fft.rfft2(centred * window)) ** 2).mean(0) / window.size
    ky, kx = frequencies(shape)
    squared = ky**2 + kx**2
    ring = (_RINGS * (squared / np.pi**2) ** 0.3).astype(int)
    cell = ring * _SECTORS + (np.arctan2(ky, kx) / np.pi % 1 * _SECTORS).astype(int) % _SECTORS
    cells = np.unique(cell[squared > 0], return_inverse=True)[1]
    counts = np.bincount(cells)

    def pooled(values: Image) -> Image:
        return np.bincount(cells, np.broadcast_to(values, squared.shape)[squared > 0]) / counts

    power, squares = pooled(periodogram), pooled(squared)
    passed = pooled((blur or Blur()).transfer(shape) ** 2)
    colours = _autoregressive(noise.across, ky), _autoregressive(noise.along, kx)
    floor = pooled(colours[0] * colours[1])
    # The noise may change by a factor, and by a power of its colour along each axis.
    changes = np.array([np.ones(len(floor)), *(pooled(np.log(colour)) for colour in colours)])

    def misfit(guess: Image, votes: Image) -> tuple[float, Image]:
        level, log_knee, slope, spread = guess[:4]
        bent = squares + math.exp(2 * log_knee)
        signal = (
            np.exp(level - slope / 2 * np.log(bent) - spread * squares * (passed > 1e-12)) * passed
        )
        background = floor * np.exp(guess[4:] @ changes)
        model = signal + background
        slopes = np.ones(len(bent)), slope * (squares / bent - 1), -np.log(bent) / 2, -squares
        pull = votes * (1 - power / model) / model
        gradient = np.concatenate([signal * slopes, background * changes]) @ pull
        return float(votes @ (np.log(model) + power / model)), gradient

    start = math.log(np.max(power * squares**1.5 * (squares < 0.3)) + 1e-6)
    noise_bounds = [(-2, 0), (-1, 0), (-1, 0.5)] if doubt_noise else [(0, 0)] * 3

    def best(votes: Image, slopes: tuple[float, float], spreads: tuple[float, float]) -> Any:
        bounds = [(start - 25, start + 25), (-5, 0.5), slopes, spreads, *noise_bounds]
        guess = [start, -2.5, 3, spreads[0], 0, 0, 0]
        return optimize.minimize(
            misfit, guess, (votes,), jac=True, bounds=bounds, options={"ftol": 1e-11}
        )

    # Where noise is all there is, small faults of its model would outvote the specimen.
    votes = np.minimum(counts, 12) / np.minimum(counts, 12).sum()
    found, too_sharp = best(votes, _SLOPES, (0, 0 if blur else 1000)), False
    if blur and found.x[2] < _SUSPECT_SLOPE:
        too_sharp = best(votes, _SLOPES, (-0.4 * blur.minor**2,) * 2).fun < found.fun - 0.003
    if too_sharp:
        # Detail that this blur cannot have passed must not be taken for a very strong specimen.
        noise_bounds = [(0, 0)] * 3
        found = best(votes * (passed >= min(0.5, passed.max())), (3, _SLOPES[1]), (0, 0))
    level, log_knee, slope, spread, log_share, *powers = found.x.tolist()
    (gain_y, across), (gain_x, along) = map(_raised, (noise.across, noise.along), powers)
    share = math.exp(log_share) * gain_y * gain_x
    noise = replace(noise.scaled(share), across=across, along=along)
    blur = blur or Blur.round(math.sqrt(spread))
    return Spectra(noise, share, level, math.exp(log_knee), slope, blur, bool(too_sharp))


def _raised(correlations: tuple[float, ...], power: float) -> tuple[float, tuple[float, ...]]:
    """Give the variance and correlations of noise whose colour is raised to `1 + power`."""
    if not (power and any(correlations)):
        return 1.0, correlations
    covariances = fft.irfft(
        _autoregressive(correlations, np.linspace(0, np.pi, 129)) ** (1 + power)
    )
    found = covariances[1 : len(correlations) + 1] / covariances[0]
    return float(covariances[0]), tuple(np.where(correlations, found, 0.0).tolist())
