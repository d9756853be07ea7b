"""Crowded tomograms with ribosomes among other molecules, and their true positions."""

import mrcfile
import numpy as np

from emrestore.contract.positions import Grid, Positions, star_text
from emrestore.simulation.cell import as_particle, draw_cell
from emrestore.simulation.microscope import image_halves

VOXEL_ANGSTROM, RADIUS, SNR = 16.0, 7.0, 0.1
SHAPE = (56, 384, 320)
TILT_RANGE = (-60.0, 60.0)
# Each is drawn as often as it is named. Fatty acid synthase, 2uv8, is about as large as a ribosome.
RIBOSOME, OTHERS = "4v4r", ("2uv8", "3j9i", "4cr2", "6utj", "1bxn", "1qvr", "3cf3", "2cg9")
RIBOSOME_DRAWS = 2
PICKS = 30


def scene(seed, data):
    """Give the halves with their truth, and the ribosomes in order of y."""
    stored = np.load(data / "maps/pdb_densities_5A.npz")
    maps = {name: as_particle(stored[name], 5 / VOXEL_ANGSTROM) for name in (RIBOSOME, *OTHERS)}
    drawn = [maps[RIBOSOME]] * RIBOSOME_DRAWS + [maps[name] for name in OTHERS]
    rng = np.random.default_rng(seed)
    content = {"membranes": 0.2, "filaments": 0.3, "particles": 4}
    cell = draw_cell(SHAPE, VOXEL_ANGSTROM, rng, maps=drawn, **content)
    kinds = np.argsort([-one.sum() for one in drawn], kind="stable")
    centres = np.concatenate([c for kind, c in zip(kinds, cell.centres) if kind < RIBOSOME_DRAWS])
    angles = tuple(np.linspace(*TILT_RANGE, 41).tolist())
    pair = image_halves(cell.density, angles, VOXEL_ANGSTROM, 3.5, SNR, rng)
    return pair, Positions.at(centres[centres[:, 1].argsort()], radii=RADIUS)


def write_scene(seed, folder, data):
    """Write `cell_SEED_raw.mrc` and so on, unless they exist. Gives the start of their paths."""
    stem = folder / f"cell_{seed}"
    if not stem.with_name(f"{stem.name}_all.star").exists():
        pair, ribosomes = scene(seed, data)
        for role, volume in (pair._asdict() | {"raw": (pair.even + pair.odd) / 2}).items():
            mrcfile.write(f"{stem}_{role}.mrc", volume, voxel_size=VOXEL_ANGSTROM, overwrite=True)
        for role, positions in (("picks", ribosomes[:PICKS]), ("all", ribosomes)):
            text = star_text(positions, stem.name, Grid(SHAPE, VOXEL_ANGSTROM))
            stem.with_name(f"{stem.name}_{role}.star").write_text(text)
    return stem
