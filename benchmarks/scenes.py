"""The scenes of the denoising benchmarks. Each has a training pair and a separate test pair."""

from pathlib import Path

import mrcfile
import numpy as np

from emrestore.simulation.cell import cell_density
from emrestore.simulation.microscope import image_halves

# Settings, ours and the peer's, are chosen on "tuning" alone. It is thick enough for cryoCARE's
# default patch.
SIMULATED = {
    "tuning": {"seed": 100, "voxel": 10.0, "defocus": 3.0, "snr": 0.25, "content": {}},
    "vesicles": {
        "seed": 200,
        "voxel": 12.0,
        "defocus": 4.0,
        "snr": 0.2,
        "content": {"membranes": 1.5, "filaments": 0.3, "particles": 0.5},
    },
    "crowded": {
        "seed": 300,
        "voxel": 14.0,
        "defocus": 3.5,
        "snr": 0.08,
        "content": {"membranes": 0.1, "filaments": 0.3, "particles": 4},
    },
    "filaments": {
        "seed": 400,
        "voxel": 8.0,
        "defocus": 2.0,
        "snr": 0.5,
        "content": {"membranes": 0.2, "filaments": 5, "particles": 1},
    },
}
ANGLES_DEG = tuple(np.linspace(-60, 60, 41).tolist())
# The real pair is cut across its tilt axis: training gets the rows before this one.
_REAL_TEST_ROW = 235


def write_scene(name: str, folder: Path, data: Path) -> None:
    """Write `NAME_train_even.mrc`, `NAME_test_truth.mrc` and so on, unless they exist."""
    if (folder / f"{name}_test_odd.mrc").exists():
        return
    if name == "real":
        for half in ("even", "odd"):
            volume = mrcfile.read(data / f"cryoet/mycoplasma_{half}.mrc")
            for part, rows in zip(("train", "test"), np.split(volume, [_REAL_TEST_ROW], axis=1)):
                mrcfile.write(folder / f"{name}_{part}_{half}.mrc", rows, voxel_size=20)
        return
    scene = SIMULATED[name]
    shapes = {"train": (152, 256, 256) if name == "tuning" else (96, 320, 320)}
    shapes["test"] = (96, 128, 256)
    for index, (part, shape) in enumerate(shapes.items()):
        rng = np.random.default_rng(scene["seed"] + index)
        density = cell_density(shape, scene["voxel"], rng, **scene["content"])
        pair = image_halves(
            density, ANGLES_DEG, scene["voxel"], scene["defocus"], scene["snr"], rng
        )
        for role in ("truth", "even", "odd"):
            path = folder / f"{name}_{part}_{role}.mrc"
            mrcfile.write(path, getattr(pair, role), voxel_size=scene["voxel"], overwrite=True)
