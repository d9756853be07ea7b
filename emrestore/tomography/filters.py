"""Filters on tilt images: the ramp of weighted back-projection, and the microscope's CTF."""

import math

import torch
from scipy.fft import next_fast_len
from torch import Tensor


def ramp_filter(images: Tensor, cutoff: float = 0.35, falloff: float = 0.035) -> Tensor:
    """Weight the rows of `(..., x)` images by their frequency, in cycles a pixel.

    As with IMOD's `RADIAL`, the ramp stops rising at `cutoff` and then falls as a Gaussian whose
    sigma is `falloff`. Rows are padded with a slope from their end back to their start.
    """
    width = images.shape[-1]
    padded = next_fast_len(width + min(50, 2 * max(8, width // 20)), real=True)
    slope = torch.linspace(0, 1, padded - width + 2, device=images.device)[1:-1]
    rows = torch.cat([images, torch.lerp(images[..., -1:], images[..., :1], slope)], dim=-1)
    frequency = torch.fft.rfftfreq(padded, device=images.device)
    beyond = (frequency - cutoff).clamp(min=0)
    ramp = frequency.clamp(0.2 / padded, cutoff) * torch.exp(-0.5 * (beyond / falloff) ** 2)
    filtered: Tensor = torch.fft.irfft(torch.fft.rfft(rows) * ramp, n=padded)
    return filtered[..., :width]


def contrast_transfer(
    frequency_per_angstrom: Tensor,
    defocus_um: float,
    voltage_kv: float = 300,
    spherical_aberration_mm: float = 2.7,
    amplitude_contrast: float = 0.07,
) -> Tensor:
    """Evaluate the CTF, signed so that it is positive before its first zero in underfocus."""
    volts = voltage_kv * 1e3
    wavelength_angstrom = 12.2643 / math.sqrt(volts * (1 + 0.97848e-6 * volts))
    squared = frequency_per_angstrom**2
    phase = math.pi * wavelength_angstrom * squared
    phase = phase * (
        defocus_um * 1e4 - 0.5 * spherical_aberration_mm * 1e7 * wavelength_angstrom**2 * squared
    )
    return torch.sin(phase + math.asin(amplitude_contrast))
