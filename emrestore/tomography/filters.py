"""Filters on tilt images: the ramp of weighted back-projection, and the microscope's CTF."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emrestore.contract.tilt_series import RampFilter

# The step of the SIRT that IMOD's filter imitates.
_SIRT_STEP = 0.00195
_USUAL = RampFilter()


def ramp_filter(images: Tensor, ramp: RampFilter = _USUAL, per_pixel: bool = False) -> Tensor:
    """Weight the rows of `(..., x)` images by their frequency, with IMOD's padding.

    As in IMOD the frequency is in cycles a padded row, unless it is to be `per_pixel`.
    """
    width = images.shape[-1]
    weights = torch.tensor(ramp_weights(width, ramp), dtype=images.dtype, device=images.device)
    padded = 2 * (len(weights) - 1)
    weights /= padded if per_pixel else 1
    slope = torch.linspace(0, 1, padded - width + 2, device=images.device)[1:-1]
    rows = torch.cat([images, torch.lerp(images[..., -1:], images[..., :1], slope)], dim=-1)
    filtered: Tensor = torch.fft.irfft(torch.fft.rfft(rows) * weights, n=padded)
    return filtered[..., :width]


@functools.lru_cache(maxsize=8)
def ramp_weights(width: int, ramp: RampFilter) -> NDArray[np.float64]:
    """Give the weight of each Fourier coefficient of a padded row, in cycles a row."""
    padded = _padded_length(width)
    index = np.arange(padded // 2 + 1)
    weights: NDArray[np.float64] = np.maximum(index, 0.2) * _window(ramp.window, index / padded)
    if count := ramp.sirt_iterations:
        # IMOD's fit of the formula's count to that of its own SIRT.
        matched = min(count, 15 + 0.8 * (count - 15), 27 + 0.6 * (count - 30)) + 0.3
        frequency = np.maximum(index / (padded + 2), _SIRT_STEP)
        weights *= 1 - (1 - _SIRT_STEP / frequency) ** matched
    if ramp.hamming_start is not None:
        cutoff = int(_per_row(ramp.hamming_start, width))
        sigma, keeps_rising = 0.438 * (width / 2 - cutoff), True
    elif ramp.cutoff is not None:
        cutoff, sigma = int(_per_row(ramp.cutoff, width)), _per_row(ramp.falloff, width)
        sigma, keeps_rising = sigma / (1 if ramp.true_sigma else math.sqrt(2)), ramp.keeps_rising
    else:
        return weights
    last = min(max(0, int(cutoff * padded / width + 0.5) - 1), index[-1])
    fall = np.exp(-0.5 * ((index[last:] - last) / max(sigma * padded / width, 1e-3)) ** 2)
    weights[last:] = (weights[last:] if keeps_rising else weights[last]) * fall
    return weights


def view_weights(angles_deg: NDArray[np.float64]) -> NDArray[np.float64]:
    """Weight ascending views by the gaps around them, as IMOD does. Even spacing gives 1."""
    gaps, kernel = np.diff(angles_deg), (2 / 3, 2, 2, 2 / 3)
    if not gaps.any():
        return np.ones(len(angles_deg))
    local = np.convolve(gaps, kernel)[1:-1] / np.convolve(np.ones_like(gaps), kernel)[1:-1]
    return np.asarray(local / gaps.mean(), np.float64)


def _per_row(frequency: float, width: int) -> float:
    # In single precision, as in IMOD, where 0.35 of 80 is 28 and not just under it.
    return frequency if frequency >= 1 else float(np.float32(frequency) * np.float32(width))


def _padded_length(width: int) -> int:
    shortest = 2 * ((width + min(50, 2 * max(8, width // 20))) // 2)
    # A length has no prime factor above 13 if it divides a high power of their product.
    return next(n for n in itertools.count(shortest, 2) if pow(30030, n.bit_length(), n) == 0)


def _window(name: str, frequency: NDArray[Any]) -> Any:
    cosine = np.cos(2 * np.pi * frequency)
    return {
        "ramp": 1,
        "shepp-logan": np.sinc(frequency),
        "cosine": np.cos(np.pi * frequency),
        "hamming": 0.54 + 0.46 * cosine,
        "hann": 0.5 + 0.5 * cosine,
    }[name]


def contrast_transfer(
    frequency_per_angstrom: Tensor,
    defocus_um: float,
    voltage_kv: float = 300,
    spherical_aberration_mm: float = 2.7,
    amplitude_contrast: float = 0.07,
    phase_shift_deg: float = 0,
) -> Tensor:
    """Evaluate the CTF, signed so that it is positive before its first zero in underfocus."""
    volts = voltage_kv * 1e3
    wavelength_angstrom = 12.2643 / math.sqrt(volts * (1 + 0.97848e-6 * volts))
    squared = frequency_per_angstrom**2
    phase = math.pi * wavelength_angstrom * squared
    phase = phase * (
        defocus_um * 1e4 - 0.5 * spherical_aberration_mm * 1e7 * wavelength_angstrom**2 * squared
    )
    return torch.sin(phase + math.asin(amplitude_contrast) + math.radians(phase_shift_deg))
