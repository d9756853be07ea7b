"""The missing wedge: where a tilt range puts it, and where a tomogram's noise shows it.

A view at the angle t measures the plane of Fourier space in which (kx, kz) ∝ (cos t, sin t).
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from emrestore.contract.imaging import TiltRange
from emrestore.contract.volumes import Shape
from emrestore.tomography.convolution import Convolution

# Half the usual step. A view stands for the angles up to halfway to its neighbours.
EDGE_DEG = 1.5
# So short a kernel blurs the edge of the wedge, which a rim keeps out of the wedge itself.
_FILTER_REACH, _RIM_DEG = 16, 15
_BAND = (0.08, 0.3)
_LEAST_SIDE = 24
# A wedge has less than this share of the noise power that measured directions have.
_EMPTY = 0.25
_LEAST_WEDGE_DEG = 8


class FoundWedge(NamedTuple):
    """A wedge seen in the noise, with the `(z, y, x)` axes along the beam and the tilt axis."""

    beam_axis: int
    tilt_axis: int
    tilt_range_deg: TiltRange


def frequencies(shape: Shape, device: torch.device | None = None) -> tuple[Tensor, ...]:
    """Give the z, y and x frequency of each coefficient of an rfft, in cycles a voxel."""
    axes = [torch.fft.fftfreq(side, device=device) for side in shape[:2]]
    return torch.meshgrid(*axes, torch.fft.rfftfreq(shape[2], device=device), indexing="ij")


def measured_share(kz: Tensor, kx: Tensor, tilt_range_deg: TiltRange, side: int) -> Tensor:
    """Give 1 for measured frequencies and 0 in the wedge, with an edge of one coefficient.

    `side` is that of the box which was transformed.
    """
    low, high = map(math.radians, tilt_range_deg)
    middle, half = (low + high) / 2, min(math.pi / 2, (high - low) / 2 + math.radians(EDGE_DEG))
    along = (kx * math.cos(middle) + kz * math.sin(middle)).abs()
    across = (kz * math.cos(middle) - kx * math.sin(middle)).abs()
    inside = along * math.sin(half) - across * math.cos(half)
    return (inside * side + 0.5).clamp(0, 1).masked_fill((kz == 0) & (kx == 0), 1)


def wedge_filter(tilt_range_deg: TiltRange) -> Convolution:
    """Give a filter that passes the wedge and its rim, and stops the directions well inside."""
    side, (low, high) = 8 * _FILTER_REACH, tilt_range_deg
    kz, _, kx = frequencies((side, 1, side))
    passed = 1 - measured_share(kz, kx, (low + _RIM_DEG, high - _RIM_DEG), side)
    near = slice(side // 2 - _FILTER_REACH, side // 2 + _FILTER_REACH + 1)
    kernel = torch.fft.fftshift(torch.fft.irfftn(passed))[near, :, near]
    steps = torch.arange(-_FILTER_REACH, _FILTER_REACH + 1.0)
    radius = torch.hypot(steps[:, None, None], steps)
    return Convolution(kernel * ((_FILTER_REACH + 1 - radius) * 2 / _FILTER_REACH).clamp(0, 1))


def can_find_wedge(shape: Shape) -> bool:
    """Tell whether a volume is large enough for its spectrum to show directions."""
    return min(shape) >= _LEAST_SIDE


def find_wedge(noise: Tensor) -> FoundWedge | None:
    """Find the widest empty wedge in the spectrum of `(block, z, y, x)` noise."""
    shape = tuple(noise.shape[1:])
    for axis, side in enumerate(shape, start=1):
        window = torch.hann_window(side + 2, periodic=False)[1:-1]
        noise = noise * window.reshape([-1 if i == axis else 1 for i in range(4)])
    power = torch.fft.fftn(noise, dim=(1, 2, 3)).abs().square().sum(0).numpy()
    found = []
    for first, second in itertools.combinations(range(3), 2):
        tilt_axis = 3 - first - second
        profile = _by_direction(power.sum(tilt_axis), (shape[first], shape[second]))
        centre, width = _longest_arc(profile < _EMPTY * np.percentile(profile, 75))
        # Directions count from the second axis. The beam lies along the one nearer the wedge.
        beam = first if 45 <= centre < 135 else second
        middle = centre - 90 if beam == first else (90 - centre) % 180 - 90
        half = 90 - width / 2 - EDGE_DEG
        found.append((width, FoundWedge(beam, tilt_axis, (middle - half, middle + half))))
    width, wedge = max(found)
    return wedge if width >= _LEAST_WEDGE_DEG else None


def _by_direction(power: np.ndarray, sides: Sequence[int]) -> np.ndarray:
    """Average a 2D spectrum along each whole degree from 0 to 179."""
    angles, radii = np.deg2rad(np.arange(180))[:, None], np.linspace(*_BAND, 24)
    places = [radii * np.sin(angles) * sides[0], radii * np.cos(angles) * sides[1]]
    samples = ndimage.map_coordinates(power, places, order=1, mode="grid-wrap")
    return np.asarray((samples / samples.mean(0).clip(min=1e-30)).mean(1))


def _longest_arc(empty: np.ndarray) -> tuple[float, int]:
    """Give the centre and length of the longest run of true values around a circle."""
    start = int(empty.argmin())
    labels, count = ndimage.label(np.roll(empty, -start))
    if not count:
        return 0.0, 0
    members = np.flatnonzero(labels == np.bincount(labels)[1:].argmax() + 1)
    return float((members.mean() + start) % len(empty)), len(members)
