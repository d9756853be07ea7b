"""A crowded tomogram with ribosomes among other molecules, and their true positions."""

import numpy as np

from emrestore.contract.positions import Positions
from emrestore.simulation.cell import as_particle, draw_cell
from emrestore.simulation.microscope import image_halves

VOXEL_ANGSTROM, RADIUS = 16.0, 7.0
SHAPE = (56, 384, 320)
TILT_RANGE = (-60.0, 60.0)
# Each is drawn as often as it is named. Fatty acid synthase, 2uv8, is about as large as a ribosome.
RIBOSOME, OTHERS = "4v4r", ("2uv8", "3j9i", "4cr2", "6utj", "1bxn", "1qvr", "3cf3", "2cg9")
RIBOSOME_DRAWS = 2


def scene(seed, snr, data, shape=SHAPE):
    """Give the halves with their truth, and the ribosomes."""
    stored = np.load(data / "maps/pdb_densities_5A.npz")
    maps = {name: as_particle(stored[name], 5 / VOXEL_ANGSTROM) for name in (RIBOSOME, *OTHERS)}
    drawn = [maps[RIBOSOME]] * RIBOSOME_DRAWS + [maps[name] for name in OTHERS]
    rng = np.random.default_rng(seed)
    content = {"membranes": 0.2, "filaments": 0.3, "particles": 4}
    cell = draw_cell(shape, VOXEL_ANGSTROM, rng, maps=drawn, **content)
    kinds = np.argsort([-one.sum() for one in drawn], kind="stable")
    centres = [found for kind, found in zip(kinds, cell.centres) if kind < RIBOSOME_DRAWS]
    angles = tuple(np.linspace(*TILT_RANGE, 41).tolist())
    pair = image_halves(cell.density, angles, VOXEL_ANGSTROM, 3.5, snr, rng)
    return pair, Positions.at(np.concatenate(centres), radii=RADIUS)
