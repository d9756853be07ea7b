"""Finding the drift between noisy scans of one field, and undoing it without blur."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # Its parts load on first use, after the inputs are checked.
from numpy.typing import NDArray

from emrestore.contract.volumes import Box, Shape, centred

Image = NDArray[Any]
Shift = tuple[float, float]

_MAX_SIDE = 2048
# Unrelated images of a few million pixels reach 6 by chance.
_LEAST_SIGNIFICANCE = 7.5
_RINGS = 48


@dataclass(frozen=True)
class Registration:
    """How one scan lies on another."""

    #: `(y, x)` in pixels. The moving scan, `shifted` by this, lies on the fixed one.
    shift: Shift
    #: The height of the correlation peak, in standard deviations of chance.
    significance: float
    #: The correlation of the two where they overlap, smoothed over two pixels.
    correlation: float

    @property
    def registered(self) -> bool:
        """Whether the scans show the same field. If not, `shift` means nothing."""
        return self.significance >= _LEAST_SIGNIFICANCE


def register(fixed: Image, moving: Image) -> Registration:
    """Find the shift between two images of one shape. Their brightness and contrast may differ."""
    middle = centred(fixed.shape, (_MAX_SIDE,) * 2)
    fixed, moving = fixed[middle], moving[middle]
    if min(fixed.shape) < 16 or fixed.min() == fixed.max() or moving.min() == moving.max():
        return Registration((0.0, 0.0), 0.0, 0.0)
    significance, (dy, dx) = _whole_pixels(fixed, moving)
    fixed = fixed[overlap(fixed.shape, [(dy, dx)])]
    moving = moving[overlap(moving.shape, [(-dy, -dx)])]
    (fine_y, fine_x), correlation = _fraction(fixed, moving)
    return Registration((dy + fine_y, dx + fine_x), significance, correlation)


def shifted(image: Image, shift: Sequence[float]) -> NDArray[np.float32]:
    """Move an image's content by `(y, x)` pixels. What enters at a border is its mirror image.

    The shift is a phase ramp, so it neither blurs the image nor changes its noise's spectrum.
    """
    moved = image.astype(np.float32)
    for axis, distance in enumerate(shift):
        if distance:
            lines, margin = moved.swapaxes(axis, 1), math.ceil(abs(distance)) + 32
            size = lines.shape[1]
            length = scipy.fft.next_fast_len(size + 2 * margin, real=True)
            spectrum = scipy.fft.rfft(
                np.pad(lines, [(0, 0), (margin, length - size - margin)], "reflect")
            )
            spectrum *= np.exp(-2j * np.pi * distance * scipy.fft.rfftfreq(length)).astype(
                np.complex64
            )
            moved = scipy.fft.irfft(spectrum, length)[:, margin : margin + size].swapaxes(axis, 1)
    return np.ascontiguousarray(moved)


def overlap(shape: Shape, shifts: Sequence[Sequence[float]]) -> Box:
    """Give the box that a fixed image shares with images `shifted` by each of `shifts`."""
    return tuple(
        slice(round(max(0, *along)), size + round(min(0, *along)))
        for size, along in zip(shape, zip(*shifts))
    )


def average(scans: Sequence[Image], shifts: Sequence[Shift]) -> NDArray[np.float32]:
    """Shift each scan, and give their mean where all overlap."""
    box = overlap(scans[0].shape, shifts)
    total = sum(shifted(scan, shift)[box] for scan, shift in zip(scans, shifts, strict=True))
    return np.asarray(total / len(scans), np.float32)


def contrast_ratio(first: Image, second: Image) -> float:
    """Tell how many times wider one image's grey scale is than the other's. It is at least 1."""
    low, high = sorted(float(np.abs(image - image.mean()).mean()) for image in (first, second))
    return high / low if low else 1.0


def _spectrum(image: Image) -> NDArray[np.complex64]:
    """Transform an image with its borders faded, lest they pass for structure that never moves."""
    values = image.astype(np.float32)
    values -= values.mean()
    values /= np.abs(values).max() or 1
    ramps = [np.minimum(np.arange(n) + 0.5, np.arange(n)[::-1] + 0.5) / n for n in image.shape]
    rows, columns = (np.sin(np.pi / 2 * np.minimum(1, 8 * ramp)) ** 2 for ramp in ramps)
    values *= rows[:, None] * columns
    spectrum: NDArray[np.complex64] = scipy.fft.rfft2(values)
    return spectrum


def frequencies(shape: Shape) -> tuple[Image, Image]:
    """Give the radians a pixel of an rfft's rows, as a column, and of its columns."""
    return 2 * np.pi * scipy.fft.fftfreq(shape[0])[:, None], 2 * np.pi * scipy.fft.rfftfreq(
        shape[1]
    )


def _whole_pixels(fixed: Image, moving: Image) -> tuple[float, tuple[int, int]]:
    """Find the phase correlation's peak, at the smoothing under which it stands out most."""
    phases = _spectrum(fixed) * _spectrum(moving).conj()
    phases /= np.abs(phases) + 1e-20
    ky, kx = frequencies(fixed.shape)
    squared, peaks = (ky**2 + kx**2).astype(np.float32), []
    for sigma in (1, 2.5, 6):
        surface = scipy.fft.irfft2(phases * np.exp(-0.5 * sigma**2 * squared), fixed.shape)
        place = np.unravel_index(surface.argmax(), surface.shape)
        dy, dx = (int((at + n // 2) % n - n // 2) for at, n in zip(place, surface.shape))
        peaks.append((float((surface.max() - surface.mean()) / (surface.std() or 1)), (dy, dx)))
    return max(peaks)


def _fraction(fixed: Image, moving: Image) -> tuple[Shift, float]:
    """Climb the correlation peak by least squares, each frequency weighted by its coherence."""
    first, second = _spectrum(fixed), _spectrum(moving)
    cross, powers = first * second.conj(), (np.abs(first) ** 2, np.abs(second) ** 2)
    ky, kx = frequencies(fixed.shape)
    squared = ky**2 + kx**2
    ring = np.minimum(np.sqrt(squared) / np.pi * _RINGS, _RINGS).astype(np.intp)

    def ring_sums(values: Image) -> Image:
        return np.bincount(ring.ravel(), values.ravel(), _RINGS + 1)

    power = np.sqrt(ring_sums(powers[0]) * ring_sums(powers[1])) + 1e-20
    chance = 3 / np.sqrt(ring_sums(np.ones(ring.shape)) + 1)
    shift, aligned = np.zeros(2), cross
    for _ in range(8):
        coherence = np.clip(ring_sums(aligned.real) / power - chance, 0, 0.99)
        weights = coherence / (1 - coherence**2) / (power * chance**2)
        weights[-1] = 0
        weighted = aligned * weights[ring]
        slope = [(weighted.imag * k).sum() for k in (ky, kx)]
        curvature = [[(weighted.real * k * q).sum() for k in (ky, kx)] for q in (ky, kx)]
        step = np.clip(-np.linalg.lstsq(curvature, slope, rcond=1e-4)[0], -1, 1)
        shift += step
        aligned = cross * np.exp(1j * ky * shift[0]) * np.exp(1j * kx * shift[1])
        if np.abs(step).max() < 2e-3:
            break
    smooth = np.exp(-4 * squared)
    scale = math.sqrt((powers[0] * smooth).sum() * (powers[1] * smooth).sum()) or 1
    return (float(shift[0]), float(shift[1])), float((aligned.real * smooth).sum() / scale)
