"""Finding the edges of a two-level target, and the pixels across them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage
from skimage import filters, measure

from emrestore.sem.registration import Image

_MAX_TURN = math.radians(30)
_MAX_EDGES, _MAX_PIXELS = 800, 1_200_000


@dataclass(frozen=True)
class Outline:
    """Where a smoothed image crosses Otsu's threshold."""

    smooth: Image
    smoothing: float
    #: The mean levels below and above the threshold.
    dark: float
    bright: float
    #: The noise's density over the square of their difference.
    noisiness: float
    #: `(n, 2)` points as `(y, x)`, a pixel apart.
    curves: list[Image]

    @cached_property
    def slopes(self) -> Image:
        """The smoothed image's steepness."""
        slopes: Image = np.hypot(*np.gradient(self.smooth))
        return slopes

    @cached_property
    def room(self) -> Image:
        """Each pixel's distance from the outline."""
        away = np.ones(self.smooth.shape, bool)
        away[self._pixels] = False
        return np.asarray(ndimage.distance_transform_edt(away), np.float32)

    @property
    def _pixels(self) -> tuple[Image, ...]:
        return tuple(np.concatenate(self.curves).round().astype(int).T)

    def latent(self) -> Image:
        """Give the binary image, with each pixel on the outline shared between 0 and 1."""
        distance = (self.smooth - (self.dark + self.bright) / 2) / (self.slopes + 1e-20)
        shares: Image = np.clip(distance + 0.5, 0, 1)
        return shares

    def rough_sigma(self) -> float:
        """Guess the blur from the slope of the steeper crossings."""
        slopes = self.slopes[self._pixels]
        width = (self.bright - self.dark) / math.sqrt(2 * math.pi) / np.percentile(slopes, 75)
        return math.sqrt(max(0.5, width**2 - self.smoothing**2))


def outline(image: Image, noise_density: float) -> Outline | None:
    """Smooth an image just enough to tell its two levels apart, and trace their border.

    `noise_density` is the noise's variance times the area over which it is correlated.
    """
    for smoothing in (1, 1.5, 2.2, 3.3, 5, 7.5):
        smooth = ndimage.gaussian_filter(image, smoothing)
        # A few very bright pixels would take one of the two levels for themselves.
        sample = smooth[::2, ::2].astype(float)
        sample = sample.clip(*np.percentile(sample, (0.5, 99.5)))
        if sample.min() == sample.max():
            return None
        threshold = filters.threshold_otsu(sample)
        dark, bright = (
            float(sample[side].mean()) for side in (sample <= threshold, sample > threshold)
        )
        noisiness = noise_density / (bright - dark) ** 2
        if 12 * math.sqrt(noisiness / (4 * math.pi)) < smoothing:
            curves = measure.find_contours(smooth, (dark + bright) / 2, positive_orientation="high")
            even = [_evenly_spaced(curve) for curve in curves if len(curve) > 20]
            return Outline(smooth, smoothing, dark, bright, noisiness, even) if even else None
    return None


def _evenly_spaced(curve: Image) -> Image:
    arc = np.r_[0, np.linalg.norm(np.diff(curve, axis=0), axis=1).cumsum()]
    return np.stack([np.interp(np.arange(0, arc[-1]), arc, axis) for axis in curve.T], 1)


@dataclass(frozen=True)
class Edges:
    """Short stretches of edge, each with the pixels about it. No value is interpolated.

    A stretch has coordinates of its own: u along it, from -1 to 1, and v in pixels towards the
    bright side. The `(edges, pixels)` arrays are padded, and `used` marks what is not padding.
    """

    centres: Image
    #: Unit `(y, x)` vectors along v.
    normals: Image
    half_lengths: Image
    #: `(edges, 3)`: the edge lies near v = a + b u + c u².
    courses: Image
    #: Indices into the flattened image.
    pixels: Image
    u: Image
    v: Image
    used: Image

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, chosen: Image) -> "Edges":
        return Edges(*(array[chosen] for array in vars(self).values()))

    @property
    def directions(self) -> Image:
        """The angle of each normal in radians, from x towards y."""
        angles: Image = np.arctan2(*self.normals.T)
        return angles


def cut_edges(found: Outline, sigma: float, short: bool) -> Edges | None:
    """Cut an outline into stretches clear of corners, each with the pixels that are nearest to it.

    `short` stretches, with shallow surroundings, follow the winding outlines of a specimen.
    """
    span = math.ceil((1 if short else 2) * math.hypot(sigma, found.smoothing) + 1)
    depth = 3 * sigma + 2 if short else 5 * sigma + 3
    # The noisier an edge, the more of it is needed to place it to a tenth of its width.
    needed = min(96, 1000 * found.noisiness / sigma)
    longest = max(needed, max(20, 4 * sigma) if short else max(32, 8 * sigma))
    shortest = max(8, 2 * sigma)
    stretches = [
        part
        for curve in found.curves
        for run in _runs_without_corners(curve, span)
        if len(run) >= shortest
        for part in np.array_split(run, math.ceil(len(run) / longest))
    ]
    most = max(8, min(_MAX_EDGES, int(_MAX_PIXELS / (2 * depth * longest))))
    stretches = sorted(stretches, key=len, reverse=True)[:most]
    rows = [row for part in stretches if (row := _edge(part, depth, found.room)) is not None]
    if not rows:
        return None
    columns, size = list(zip(*rows)), max(len(row[-1]) for row in rows)
    padded = ([np.pad(each, (0, size - len(each))) for each in column] for column in columns[4:])
    return Edges(*map(np.array, columns[:4]), *map(np.array, padded))


def _runs_without_corners(curve: Image, span: int) -> list[Image]:
    if len(curve) <= 2 * span:
        return []
    chords = (curve[span:] - curve[:-span]) @ np.array([1j, 1])
    turns = np.abs(np.angle(chords[span:] * chords[:-span].conj()))
    gentle = ~ndimage.maximum_filter1d(turns > _MAX_TURN, span | 1)
    return [curve[span:-span][run] for run in ndimage.find_objects(ndimage.label(gentle)[0])]


def _edge(points: Image, depth: float, room: Image) -> tuple[Any, ...] | None:
    chord = points[-1] - points[0]
    half_length, centre = np.linalg.norm(chord) / 2, points.mean(0)
    if half_length < 0.4 * len(points):
        return None
    tangent = chord / (2 * half_length)
    normal = np.array([-tangent[1], tangent[0]])
    course = np.polynomial.polynomial.polyfit(
        (points - centre) @ tangent / half_length, (points - centre) @ normal, 2
    )
    ends = np.concatenate([points + depth * normal, points - depth * normal])
    low, high = np.floor(ends.min(0)).astype(int), np.ceil(ends.max(0)).astype(int) + 1
    low, high = np.maximum(low, 0), np.minimum(high, room.shape)
    grid = np.mgrid[low[0] : high[0], low[1] : high[1]].reshape(2, -1)
    u, v = (grid.T - centre) @ tangent / half_length, (grid.T - centre) @ normal
    distance = np.abs(v - np.polynomial.polynomial.polyval(u, course))
    near = (np.abs(u) <= 1) & (distance <= np.minimum(depth, 1.05 * room[tuple(grid)] + 1.5))
    pixels = np.ravel_multi_index(grid[:, near], room.shape)
    return centre, normal, half_length, course, pixels, u[near], v[near], near[near]
