"""Filters that undo a tomogram's CTF."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from emrestore.contract.imaging import Ctf
from emrestore.tomography.convolution import Convolution
from emrestore.tomography.filters import contrast_transfer
from emrestore.tomography.wedge import frequencies

_REACHES = (8, 12, 16, 24, 32)
# A kernel is long enough if its response is this close to the wanted one, by RMS over frequency.
_TOLERANCE = 0.03
# Where the CTF is smaller than this, its sign is turned gradually, which keeps the kernel short.
_SOFTNESS = 0.3
_LEAST_CONTRAST = 0.05
_STEPS = 2**15


def transfer(ctf: Ctf, per_angstrom: Tensor) -> Tensor:
    """Give the factor by which a tomogram holds each frequency of its object."""
    values = contrast_transfer(
        per_angstrom,
        ctf.defocus_um,
        ctf.voltage_kv,
        ctf.spherical_aberration_mm,
        ctf.amplitude_contrast,
        ctf.phase_shift_deg,
    )
    return values.abs() if ctf.phase_flipped else values


def wiener_response(ctf: Ctf, per_angstrom: Tensor) -> Tensor:
    """Give Tegunov's Wiener-like filter, as in Warp and IsoNet, without its high-pass."""
    fall = ctf.snr_falloff * 200 * per_angstrom
    snr = 2 * 10 ** (3 * ctf.deconvolution_strength) * torch.exp(-fall)
    values = transfer(ctf, per_angstrom)
    return values * snr / (values.square() * snr + 1)


def flip_response(ctf: Ctf, per_angstrom: Tensor) -> Tensor:
    """Give the factor that sets the phases right: 1, -1, and a soft step at each zero."""
    if ctf.phase_flipped:
        return torch.ones_like(per_angstrom)
    relative = transfer(ctf, per_angstrom) * boost_response(ctf, per_angstrom)
    return torch.tanh(relative / _SOFTNESS)


def boost_response(ctf: Ctf, per_angstrom: Tensor) -> Tensor:
    """Give the inverse of the CTF up to its first peak, and 1 beyond. It takes halos away."""
    steps = torch.arange(_STEPS + 1, device=per_angstrom.device) / _STEPS
    highest = transfer(ctf, steps).abs().cummax(0).values.clamp(min=_LEAST_CONTRAST)
    return 1 / highest[(per_angstrom.clamp(max=1) * _STEPS).round().long()]


@lru_cache(maxsize=8)
def radial_filter(response: Callable[[Ctf, Tensor], Tensor], ctf: Ctf) -> Convolution:
    """Give the shortest kernel that has a response, or else the longest that is allowed."""
    side = 4 * _REACHES[-1]
    per_voxel = torch.stack(frequencies((side,) * 3)).norm(dim=0)
    wanted = response(ctf, per_voxel / ctf.voxel_size_angstrom)
    whole = torch.fft.fftshift(torch.fft.irfftn(wanted))
    radius = torch.stack(torch.meshgrid([torch.arange(side) - side / 2] * 3, indexing="ij"))
    radius = radius.norm(dim=0)
    for reach in _REACHES:
        kernel = whole * ((reach + 1 - radius) * 4 / reach).clamp(0, 1)
        # Along one diagonal every frequency counts alike, though the lowest are few.
        error = (torch.fft.rfftn(torch.fft.ifftshift(kernel)).real - wanted)[0].diagonal()
        if error[: side // 3].norm() < _TOLERANCE * wanted[0].diagonal()[: side // 3].norm():
            break
    middle = slice(side // 2 - reach, side // 2 + reach + 1)
    return Convolution(kernel[middle, middle, middle].clone())
