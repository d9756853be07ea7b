"""The Fourier Domain Encoding: an image as a sequence of coefficients, ring after ring."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

#: In a coarse-to-fine run, the share of the rings in use until each share of the run.
_SCHEDULE = ((0.1, 1 / 4), (0.25, 1 / 2))


@dataclass(frozen=True)
class Rings:
    """The right half of the spectrum of a square image of odd side, ordered by radius.

    The image's centre is the origin, and the transform is not normalised.
    """

    side: int
    #: Each coefficient's place in the flattened `rfft2`, and its cycles an image down and across.
    order: Tensor
    down: Tensor
    across: Tensor

    @property
    def radii(self) -> Tensor:
        """Each coefficient's cycles an image."""
        return torch.hypot(self.down, self.across)

    @property
    def angles(self) -> Tensor:
        """Each coefficient's direction, in radians from the x axis."""
        return torch.atan2(self.down, self.across)

    def count(self, rings: float) -> int:
        """Give the length of the prefix that holds so many rings. The first is the mean alone."""
        return _count(self.side, rings)

    def encode(self, images: Tensor) -> Tensor:
        """Turn `(..., side, side)` images into complex `(..., coefficient)` sequences."""
        spectra: Tensor = torch.fft.rfft2(torch.fft.ifftshift(images.float(), (-2, -1)))
        return spectra.flatten(-2)[..., self.order]

    def decode(self, sequences: Tensor) -> Tensor:
        """Turn sequences back into images. A prefix gives a low-pass image."""
        spectra = sequences.new_zeros(*sequences.shape[:-1], len(self.order))
        spectra[..., self.order[: sequences.shape[-1]]] = sequences
        images = torch.fft.irfft2(spectra.unflatten(-1, (self.side, -1)), (self.side, self.side))
        shifted: Tensor = torch.fft.fftshift(images, (-2, -1))
        return shifted


@functools.lru_cache(maxsize=8)
def rings_of(side: int, device: torch.device) -> Rings:
    """Give the order of an image's coefficients."""
    down, across = (grid.ravel() for grid in _frequencies(side))
    order = np.lexsort((np.arctan2(down, across), down**2 + across**2))
    with torch.inference_mode(False):
        tables = [
            torch.tensor(table, device=device) for table in (order, down[order], across[order])
        ]
        return Rings(side, tables[0], tables[1].float(), tables[2].float())


def _frequencies(side: int) -> tuple[np.ndarray, ...]:
    return np.meshgrid(
        np.fft.fftfreq(side, 1 / side).round(), np.arange(side // 2 + 1), indexing="ij"
    )


@functools.lru_cache(maxsize=64)
def _count(side: int, rings: float) -> int:
    return int((np.hypot(*_frequencies(side)) < rings - 0.5).sum())


def all_rings(side: int) -> int:
    """Give a number of rings that takes in the spectrum's corners."""
    return math.ceil(side / math.sqrt(2)) + 1


def share_of_rings(fraction: float | None) -> float:
    """Give the coarse-to-fine schedule, `fraction` of the way through training."""
    return next(
        (share for until, share in _SCHEDULE if fraction is not None and fraction < until), 1
    )


def to_words(coefficients: Tensor, log_range: Tensor) -> Tensor:
    """Give `(..., 2)` amplitudes and phases. The logarithms in `log_range` become -1 and 1."""
    amplitudes = coefficients.abs()
    logs = torch.where(amplitudes > 0, amplitudes, 1).log()
    scaled = 2 * (logs - log_range[0]) / (log_range[1] - log_range[0]) - 1
    return torch.stack([scaled, coefficients.angle() / math.pi], -1)


def from_words(words: Tensor, log_range: Tensor) -> tuple[Tensor, Tensor]:
    """Give the linear amplitudes, and the phases in radians."""
    logs = torch.lerp(log_range[0], log_range[1], (words[..., 0].float() + 1) / 2)
    # An untrained network's amplitudes must not overflow.
    return torch.minimum(logs, log_range[1] + 2).exp(), words[..., 1].float() * math.pi


def coefficient_loss(amplitudes: Tensor, phases: Tensor, targets: Tensor) -> Tensor:
    """Give the thesis's Fourier coefficient loss, whose least value is 1."""
    return ((1 + (amplitudes - targets.abs()) ** 2) * (2 - (phases - targets.angle()).cos())).mean()


def position_code(radii: Tensor, angles: Tensor, width: int) -> Tensor:
    """Give `(coefficient, width)` sines and cosines of the polar coordinates."""
    count = width // 4
    rates = 100 ** -torch.linspace(0, 1, count, device=radii.device)
    turns = torch.cat([radii[:, None] * 2 * rates, angles[:, None] * 30 * rates], dim=1)
    return torch.cat([turns.sin(), turns.cos()], dim=1)
