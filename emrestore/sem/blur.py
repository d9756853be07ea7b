"""The blur of a scan: an elliptical Gaussian on the pixel grid, or an Airy disk."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Its parts load on first use, after the inputs are checked.

from emrestore.contract.volumes import Shape
from emrestore.sem.registration import Image, frequencies

#: The variance of a square pixel's aperture along any direction, in square pixels.
APERTURE_VARIANCE = 1 / 12
#: The Airy disk (2 J1(τr) / τr)² is as wide at half its height as a Gaussian of sigma this over τ.
AIRY_SIGMA = 1.6163399 / math.sqrt(2 * math.log(2))
# A Gaussian this narrow leaves the neighbouring pixels untouched.
_NO_BLUR = 0.1


@dataclass(frozen=True)
class Blur:
    """Standard deviations in pixels, the pixel's aperture included."""

    major: float = 0.0
    minor: float = 0.0
    #: The major axis, from x towards y.
    angle_deg: float = 0.0

    @classmethod
    def round(cls, sigma: float) -> "Blur":
        """Give the blur of a beam without astigmatism."""
        return cls(sigma, sigma)

    def rescaled(self, factor: float) -> "Blur":
        """Give the same beam on pixels `factor` times as small, with the aperture of those."""
        major, minor = (
            math.sqrt(max(0, sigma**2 - APERTURE_VARIANCE) * factor**2 + APERTURE_VARIANCE)
            for sigma in (self.major, self.minor)
        )
        return self if factor == 1 else Blur(major, minor, self.angle_deg)

    def transfer(self, shape: Shape) -> Image:
        """Give the transform of the Gaussian's samples, which add up to 1, in rfft order."""
        radius, angle = math.ceil(6 * self.major), math.radians(self.angle_deg)
        y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
        along = (x * math.cos(angle) + y * math.sin(angle)) / max(self.major, _NO_BLUR)
        across = (y * math.cos(angle) - x * math.sin(angle)) / max(self.minor, _NO_BLUR)
        kernel = np.exp(-(along**2 + across**2) / 2)
        wrapped = np.zeros(shape, np.float32)
        np.add.at(wrapped, (y % shape[0], x % shape[1]), kernel / kernel.sum())
        return np.ascontiguousarray(scipy.fft.rfft2(wrapped).real)


def airy_transfer(frequency: Image, stretch: float) -> Image:
    """Give the transform of the Airy disk (2 J1(τr) / τr)², at frequencies in radians a pixel."""
    share = np.minimum(1, np.abs(frequency) / (2 * stretch))
    transfer: Image = 2 / np.pi * (np.arccos(share) - share * np.sqrt(1 - share**2))
    return transfer


def blurred(
    clean: Image, blur: Blur, airy: bool = False, drifts: Sequence[Sequence[float]] = ((0, 0),)
) -> Iterator[Image]:
    """Yield a clean image under the blur, after each `(y, x)` drift. Its borders are mirrored."""
    margin = math.ceil(8 * blur.major + np.abs(drifts).max()) + 8
    shape = tuple(scipy.fft.next_fast_len(size + 2 * margin, real=True) for size in clean.shape)
    padding = [(margin, length - size - margin) for size, length in zip(clean.shape, shape)]
    spectrum = scipy.fft.rfft2(np.pad(clean.astype(np.float32), padding, "symmetric"))
    ky, kx = (k.astype(np.float32) for k in frequencies(shape))
    if airy:
        cosine, sine = (f(math.radians(blur.angle_deg)) for f in (math.cos, math.sin))
        along, across = (
            blur.major * (kx * cosine + ky * sine),
            blur.minor * (ky * cosine - kx * sine),
        )
        spectrum *= airy_transfer(np.hypot(along, across), AIRY_SIGMA)
    else:
        spectrum *= blur.transfer(shape)
    for dy, dx in drifts:
        moved = spectrum * np.exp(-1j * ky * float(dy)) * np.exp(-1j * kx * float(dx))
        yield scipy.fft.irfft2(moved, shape)[margin:, margin:][: clean.shape[0], : clean.shape[1]]
