"""From a density to the half tomograms that a microscope and a reconstruction would give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emrestore.contract.geometry import TiltGeometry
from emrestore.tomography.filters import contrast_transfer, ramp_filter
from emrestore.tomography.projection import Projector

# Cryo specimens are weak objects: their images vary by a few per cent.
_CONTRAST = 0.03


class SimulatedPair(NamedTuple):
    """Two half tomograms, and the same reconstruction without noise. Density is dark."""

    even: NDArray[np.float32]
    odd: NDArray[np.float32]
    truth: NDArray[np.float32]


class Exposures(NamedTuple):
    """A noise-free tilt series, and the dose that gives its tomogram the SNR that was asked for."""

    #: `(view, y, x)`, about 1.
    intensity: NDArray[np.float32]
    electrons_per_half: float
    truth: NDArray[np.float32]
    #: Turns intensities less 1 into a tomogram on the truth's scale.
    reconstruct: Callable[[Tensor], Tensor]


def image_halves(
    density: NDArray[np.float32],
    angles_deg: tuple[float, ...],
    voxel_size_angstrom: float,
    defocus_um: float,
    snr: float,
    rng: np.random.Generator,
) -> SimulatedPair:
    """Expose a `(z, y, x)` density, count the electrons twice, and back-project each count."""
    intensity, electrons, truth, reconstruct = expose(
        density, angles_deg, voxel_size_angstrom, defocus_um, snr, rng
    )

    def half() -> NDArray[np.float32]:
        counts = torch.from_numpy(rng.poisson(intensity * electrons)).float()
        return reconstruct(counts / electrons - 1).numpy()

    return SimulatedPair(half(), half(), truth)


def expose(
    density: NDArray[np.float32],
    angles_deg: tuple[float, ...],
    voxel_size_angstrom: float,
    defocus_um: float,
    snr: float,
    rng: np.random.Generator,
) -> Exposures:
    """Project a `(z, y, x)` density, and apply the CTF.

    The dose is set so that the mean of the halves has `snr` times as much signal variance as
    noise variance. The truth has a standard deviation of 1.
    """
    thickness, _, width = density.shape

    def reconstruct(images: Tensor) -> Tensor:
        geometry = TiltGeometry.single_axis(angles_deg, (thickness, *images.shape[1:]))
        return Projector(geometry).back_project(ramp_filter(images))

    # Without its mean, the slab's cut ends cast no shadow that a real specimen would lack.
    projector = Projector(TiltGeometry.single_axis(angles_deg, density.shape))
    images = projector.project(torch.from_numpy(density - density.mean()))
    images = _defocus(images, voxel_size_angstrom, defocus_um)
    intensity = torch.exp(-_CONTRAST * images / images.std())
    truth = reconstruct(intensity - 1)
    unit_noise = rng.standard_normal((len(angles_deg), 32, width), dtype=np.float32)
    electrons = float(snr * reconstruct(torch.from_numpy(unit_noise)).var() / truth.var() / 2)
    scale = truth.std()
    return Exposures(
        intensity.numpy(),
        electrons,
        truth.div_(scale).numpy(),
        lambda contrast: reconstruct(contrast).div_(scale),
    )


def _defocus(images: Tensor, pixel_size_angstrom: float, defocus_um: float) -> Tensor:
    height, width = images.shape[-2:]
    padded = (height + 32, width + 32)
    frequency = torch.hypot(torch.fft.fftfreq(padded[0])[:, None], torch.fft.rfftfreq(padded[1]))
    transfer = contrast_transfer(frequency / pixel_size_angstrom, defocus_um)
    filtered: Tensor = torch.fft.irfft2(torch.fft.rfft2(images, s=padded) * transfer, s=padded)
    return filtered[..., :height, :width]
