"""How close a volume is to the true object, inside and outside the missing wedge."""

import mrcfile
import numpy as np
import scenes
import torch
from scipy import fft, ndimage

from emrestore.simulation.cell import cell_density
from emrestore.simulation.microscope import image_halves
from emrestore.tomography.filters import contrast_transfer

BAND = (0.03, 0.2)
# Half a step beyond the last tilt.
WEDGE_DEG = 61.5
# The x and the radius of hollow spheres in the middle of a 96×96×256 volume.
SPHERES = ((45, 12), (105, 20), (185, 30))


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
        figures[region] = round(
            float(np.vdot(a, b).real / np.linalg.norm(a) / np.linalg.norm(b)), 4
        )
    return figures


def hollow_spheres():
    """Give the halves of some empty vesicles, with as much noise as the scene of vesicles has."""
    z, y, x = np.ogrid[-48:48, -48:48, :256]
    distances = (np.sqrt(z**2 + y**2 + (x - centre) ** 2) - radius for centre, radius in SPHERES)
    density = sum(np.exp(-((d / 1.8) ** 4)) for d in distances).astype("f4")
    return image_halves(density, scenes.ANGLES_DEG, 12.0, 4.0, 0.1, np.random.default_rng(0))[:2]


def poles(volume):
    """Give each sphere's membrane contrast within 20° of the z axis, over that around x and y."""
    rays = np.random.default_rng(0).normal(size=(3, 20_000))
    rays /= np.linalg.norm(rays, axis=0)
    ratios = []
    for centre, radius in SPHERES:
        places = np.array([48, 48, centre])[:, None] + radius * rays
        dark = np.median(volume) - ndimage.map_coordinates(volume, places, order=1)
        pole, equator = dark[abs(rays[0]) > 0.94].mean(), dark[abs(rays[0]) < 0.34].mean()
        ratios.append(round(float(pole / equator), 2))
    return ratios


def yz_amplitudes(volume, truth):
    """Give the amplitude over the object's near the plane kx = 0, in steps of 15° from y to z."""
    z, y, x = np.meshgrid(*map(fft.fftfreq, truth.shape), indexing="ij")
    radius, step = np.hypot(z, y), np.degrees(np.arctan2(abs(z), abs(y))).clip(max=89) // 15
    near = (abs(x) < 0.02) & (BAND[0] <= radius) & (radius <= BAND[1])
    ours, theirs = (
        np.bincount(step[near].astype(int), abs(fft.fftn(v)[near]) ** 2) for v in (volume, truth)
    )
    ratios = np.sqrt(ours / theirs)
    return (ratios / ratios[0]).round(2).tolist()


def stripes(volume):
    """Give the largest offset of any place in the network's 4×4×4 cell, over the volume's SD."""
    cells = volume.reshape([size for side in volume.shape for size in (side // 4, 4)])
    return round(float(abs(cells.mean((0, 2, 4)) - volume.mean()).max() / volume.std()), 4)


def _frequencies(shape):
    z, y, x = np.meshgrid(*map(fft.fftfreq, shape[:2]), fft.rfftfreq(shape[2]), indexing="ij")
    return np.sqrt(z**2 + y**2 + x**2), np.degrees(np.arctan2(np.abs(z), x))
