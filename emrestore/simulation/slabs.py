"""Slabs of simulated cells as a microscope sees them, for training without references."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft

from emrestore.simulation.cell import cell_density
from emrestore.tomography.filters import contrast_transfer

#: In ångströms.
VOXEL_RANGE = (10, 30)
# Wide enough for the rays of a 96-pixel window at 60 degrees.
_SHAPE = (96, 24, 384)


def cell_slab(rng: np.random.Generator) -> NDArray[np.float32]:
    """Draw a dark `(z, y, x)` slab, with a random scale, crowding, thickness and defocus."""
    size = rng.uniform(*VOXEL_RANGE)
    membranes, filaments, particles = rng.uniform(0.1, (1.5, 1.5, 4)) * (10 / size)
    density = cell_density(
        _SHAPE, size, rng, membranes=membranes, filaments=filaments, particles=particles
    )
    axes = np.ix_(fft.fftfreq(_SHAPE[0]), fft.fftfreq(_SHAPE[1]), fft.rfftfreq(_SHAPE[2]))
    frequency = np.sqrt(sum(axis**2 for axis in axes))

    def field(power: float) -> NDArray[np.float32]:
        spectrum = fft.rfftn(rng.standard_normal(_SHAPE, np.float32)) / (frequency + 0.004) ** power
        values = fft.irfftn(spectrum, _SHAPE)
        return np.asarray((values - values.mean()) / values.std(), np.float32)

    # A cell fills part of the ice. Its cytoplasm is a little denser, and grainy.
    z = np.abs(np.linspace(-1, 1, _SHAPE[0]) + rng.uniform(-0.2, 0.2))[:, None, None]
    inside = np.clip(8 * (rng.uniform(0.4, 1.1) + 0.3 * field(3.5) - z), 0, 1)
    grain = rng.uniform(0, 0.3) * field(rng.uniform(0.7, 1.4))
    density = (density + grain + rng.uniform(0, 0.3)) * inside + rng.uniform(0, 0.05) * field(1.5)
    density += rng.uniform(0.2, 0.6) * cell_density(
        _SHAPE, size, rng, membranes=0, filaments=0, particles=0, beads=int(rng.integers(0, 3))
    )
    transfer = contrast_transfer(
        torch.from_numpy(frequency / size),
        rng.uniform(1, 5),
        amplitude_contrast=rng.uniform(0.1, 0.5),
    )
    # The detector and binning take away the finest detail.
    envelope = np.exp(-((frequency / rng.uniform(0.3, 0.6)) ** 2))
    return np.asarray(
        -fft.irfftn(fft.rfftn(density) * transfer.numpy() * envelope, _SHAPE), np.float32
    )
