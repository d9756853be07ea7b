"""Fitting a blurred step to the pixels across edges.

An edge shows the line-spread function, summed. Differences of pixels would have correlated noise,
so the sum is what is fitted. Each edge has its own course and levels, and all share the width.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from emrestore.sem.blur import AIRY_SIGMA, APERTURE_VARIANCE, airy_transfer
from emrestore.sem.edges import Edges
from emrestore.sem.noise import NoiseModel
from emrestore.sem.registration import Image

#: From distances and `(edges, 1)` widths: the step, its slope, and its change with log width.
Step = Callable[[Image, Image], tuple[Image, Image, Image]]
_LEAST_SIGMA = 0.2


def gaussian_step(distance: Image, sigma: Image) -> tuple[Image, Image, Image]:
    """Give an edge under a Gaussian."""
    z = distance / sigma
    density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return special.ndtr(z), density / sigma, -z * density


def airy_step(distance: Image, sigma: Image) -> tuple[Image, Image, Image]:
    """Give an edge under an Airy disk as wide at half height as `sigma`, and a pixel's aperture."""
    places, *tables = _airy_tables(round(APERTURE_VARIANCE / float(np.mean(sigma**2)), 3))
    at = np.clip((distance / sigma - places[0]) / (places[1] - places[0]), 0, len(places) - 1.001)
    left = at.astype(int)
    step, slope, change = (t[left] + np.diff(t)[left] * (at - left) for t in tables)
    return step, slope / sigma, change


@functools.lru_cache(maxsize=16)
def _airy_tables(aperture_variance: float) -> tuple[Image, Image, Image, Image]:
    places, spacing = np.linspace(-30, 30, 1501), 2 * AIRY_SIGMA / 200
    frequency = (np.arange(200) + 0.5) * spacing
    weights = airy_transfer(frequency, AIRY_SIGMA) * spacing / np.pi
    weights *= np.exp(-aperture_variance * frequency**2 / 2)
    sines, cosines = (wave(np.outer(places, frequency)) for wave in (np.sin, np.cos))
    slope = cosines @ weights
    # The aperture does not grow with the disk.
    change = -places * slope + aperture_variance * sines @ (weights * frequency)
    return places, 0.5 + sines @ (weights / frequency), slope, change


@dataclass(frozen=True)
class Detector:
    """What lies between the blurred specimen and the averaged image."""

    noise: NoiseModel
    scans: int
    #: The levels at which the scans are clipped, where the fit is to allow for that.
    limits: tuple[float | None, float | None] = (None, None)

    def noise_density(self, level: Image) -> Image:
        """Give the mean's noise variance, times the area over which the noise is correlated."""
        lags = self.noise.along, self.noise.across
        area = math.prod(max(0.2, 1 + 2 * sum(correlations)) for correlations in lags)
        density: Image = self.noise.variance(level) * area / self.scans
        return density

    def plausible(self, level: Image) -> Image:
        """Keep levels within half the noise of the limits, since much of each was not clipped."""
        for limit, sign in zip(self.limits, (1, -1)):
            if limit is not None:
                slack = math.sqrt(self.noise.variance(np.float64(limit))) / 2
                level = sign * np.maximum(sign * level, sign * limit - slack)
        return level

    def response(self, level: Image) -> tuple[Image, Image]:
        """Give the mean of clipped noisy values about `level`, and its slope."""
        mean, slope = level, np.ones(1)
        for limit, sign in zip(self.limits, (1, -1)):
            if limit is not None:
                deviation = np.sqrt(self.noise.variance(level))
                z = sign * (limit - level) / deviation
                share, density, _ = gaussian_step(z, np.ones(1))
                mean, slope = mean + sign * deviation * (z * share + density), slope - share
        return mean, slope


class EdgeFit:
    """Gauss-Newton steps on every edge at once. The caller pools the widths between steps."""

    def __init__(self, image: Image, edges: Edges, step: Step, detector: Detector) -> None:
        self.edges, self._step, self.detector = edges, step, detector
        self.values = image.ravel()[edges.pixels].astype(float)
        self.courses = edges.courses.copy()
        self._powers = np.stack([np.ones_like(edges.u), edges.u, edges.u**2], 1)
        distance = self.distances()
        sides = (sign * distance * edges.used for sign in (-1, 1))
        self.dark, bright = (self.mean(self.values, d > d.max(1, keepdims=True) / 2) for d in sides)
        self.rise = np.maximum(bright - self.dark, 1e-6 * np.ptp(self.values))

    def mean(self, values: Image, where: Image | bool = True) -> Image:
        """Average over each edge's pixels, into `(edges, 1)`."""
        counted = self.edges.used & where
        means: Image = (values * counted).sum(1) / np.maximum(1, counted.sum(1))
        return means[:, None]

    def distances(self) -> Image:
        """Give each pixel's distance from its edge."""
        offsets = self.edges.v - (self.courses[:, None] @ self._powers)[:, 0]
        lean = self.courses[:, 1:2] + 2 * self.courses[:, 2:] * self.edges.u
        distances: Image = offsets / np.sqrt(1 + (lean / self.edges.half_lengths[:, None]) ** 2)
        return distances

    def improve(self, sigmas: Image) -> tuple[Image, Image]:
        """Move courses and levels to suit the widths.

        Gives the width that each edge would choose, to first order, and its weight in a mean.
        """
        sigma = np.maximum(sigmas, _LEAST_SIGMA)[:, None]
        step, slope, change = self._step(self.distances(), sigma)
        expected, gain = self.detector.response(self.dark + self.rise * step)
        self.residuals = (self.values - expected) * self.edges.used
        shape = np.stack([np.ones_like(step), step, change], 1)
        jacobian = np.concatenate([-slope[:, None] * self._powers, shape], 1)
        jacobian *= (gain * self.edges.used)[:, None]
        normal = jacobian @ jacobian.swapaxes(1, 2) + 1e-6 * np.eye(6)
        pull = jacobian @ (self.residuals / self.rise)[..., None]
        own, coupling = np.moveaxis(
            np.linalg.solve(normal[:, :5, :5], np.concatenate([pull[:, :5], normal[:, :5, 5:]], 2)),
            2,
            0,
        )
        information = np.maximum(normal[:, 5, 5] - (normal[:, 5, :5] * coupling).sum(1), 1e-9)
        stretch = (pull[:, 5, 0] - (normal[:, 5, :5] * own).sum(1)) / information
        self.courses += np.clip(own[:, :3], -sigma, sigma)
        self.dark += self.rise * np.clip(own[:, 3:4], -0.5, 0.5)
        self.rise *= 1 + np.clip(own[:, 4:], -0.5, 0.5)
        bright = self.detector.plausible(self.dark + self.rise)
        self.dark = self.detector.plausible(self.dark)
        self.rise = np.maximum(bright - self.dark, self.rise / 4)
        narrowing = self._wobble(sigma[:, 0]) / (2 * sigma[:, 0] ** 2)
        variances = self.mean(self.residuals**2)[:, 0] / self.rise[:, 0] ** 2 + 1e-8
        return sigma[:, 0] * (1 + stretch + narrowing), information / variances

    def _wobble(self, sigma: Image) -> Image:
        """Give the variance of a fitted course. As it follows the noise, the edge looks sharper."""
        noise, lags = self.detector.noise, np.arange(1, len(self.detector.noise.along) + 1)
        variance = noise.variance(self.dark + self.rise / 2)[:, 0] / self.detector.scans
        for correlations, component in zip((noise.across, noise.along), self.edges.normals.T):
            likeness = np.exp(-(np.outer(component / sigma, lags) ** 2) / 4)
            variance *= np.maximum(0.1, 1 + 2 * likeness @ correlations)
        sharpness = self.rise[:, 0] ** 2 * self.edges.half_lengths / (math.sqrt(math.pi) * sigma)
        wobble: Image = np.minimum(3 * variance / sharpness, sigma**2 / 4)
        return wobble

    def profile(self, spacing: float) -> tuple[Image, Image, Image]:
        """Pool the edges in bins: mean distances, levels from 0 to 1, and the fit's misses."""
        used = self.edges.used
        distance, weights = self.distances()[used], np.broadcast_to(self.rise**2, used.shape)[used]
        bins = np.unique(np.round(distance / spacing), return_inverse=True)[1]
        totals = np.bincount(bins, weights)
        full = totals > 0.3 * np.median(totals)
        levels, misses = (
            (part / self.rise)[used] for part in (self.values - self.dark, self.residuals)
        )
        places, levels, misses = (
            (np.bincount(bins, weights * part) / totals)[full]
            for part in (distance, levels, misses)
        )
        return places, levels, misses
