"""How close a volume is to the true object, inside and outside the missing wedge."""

import mrcfile
import numpy as np
import scenes
import torch
from scipy import fft

from emrestore.simulation.cell import cell_density
from emrestore.tomography.filters import contrast_transfer

BAND = (0.03, 0.2)
# Half a step beyond the last tilt.
WEDGE_DEG = 61.5


def write_objects(name, folder):
    """Write the test scene's density, dark as in a tomogram, with and without the CTF."""
    if (folder / f"{name}_test_object_ctf.mrc").exists():
        return
    scene, shape = scenes.SIMULATED[name], mrcfile.read(folder / f"{name}_test_truth.mrc").shape
    rng = np.random.default_rng(scene["seed"] + 1)
    density = cell_density(shape, scene["voxel"], rng, **scene["content"])
    dark = density.mean() - density
    padded = tuple(side + 32 for side in shape)
    radius = torch.from_numpy(_frequencies(padded)[0] / scene["voxel"])
    transfer = contrast_transfer(radius, scene["defocus"]).numpy()
    blurred = fft.irfftn(fft.rfftn(dark, padded) * transfer, padded)[tuple(map(slice, shape))]
    for role, volume in (("object", dark), ("object_ctf", blurred)):
        mrcfile.write(folder / f"{name}_test_{role}.mrc", volume.astype("f4"), overwrite=True)


def correlations(volume, truth):
    """Correlate two volumes' Fourier coefficients in the band."""
    radius, angle_deg = _frequencies(truth.shape)
    band = (BAND[0] <= radius) & (radius <= BAND[1])
    # The other half of the spectrum holds a second copy of all but the plane kx = 0.
    copies = np.sqrt(np.minimum(np.arange(radius.shape[2]), 1) + 1)
    ours, theirs = (fft.rfftn(np.asarray(v, "f8")) * copies for v in (volume, truth))
    figures = {}
    for region, chosen in (("wedge", angle_deg > WEDGE_DEG), ("measured", angle_deg <= WEDGE_DEG)):
        a, b = ours[band & chosen], theirs[band & chosen]
        figures[region] = round(np.vdot(a, b).real / np.linalg.norm(a) / np.linalg.norm(b), 4)
    return figures


def _frequencies(shape):
    z, y, x = np.meshgrid(*map(fft.fftfreq, shape[:2]), fft.rfftfreq(shape[2]), indexing="ij")
    return np.sqrt(z**2 + y**2 + x**2), np.degrees(np.arctan2(np.abs(z), x))
