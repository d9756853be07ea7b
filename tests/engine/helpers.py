"""Scenes and files for the tests."""

import functools
import json
from pathlib import Path

import mrcfile
import numpy as np
import torch

from emrestore.learning.model import empty_network
from emrestore.learning.survey import Names, survey
from emrestore.simulation.cell import cell_density
from emrestore.simulation.microscope import image_halves

FIXTURES = Path(__file__).parent.parent / "data"
CRYOCARE = FIXTURES / "cryocare"


@functools.cache
def scene(shape=(32, 64, 64), seed=0, snr=0.5, tilts=(-60, 60, 41), beads=0):
    """A simulated pair with its truth. It is shared between tests, so it is read-only."""
    rng = np.random.default_rng(seed)
    density = cell_density(shape, 14.0, rng, membranes=0.5, particles=4, beads=beads)
    pair = image_halves(density, tuple(np.linspace(*tilts).tolist()), 14.0, 3.0, snr, rng)
    for volume in pair:
        volume.flags.writeable = False
    return pair


def surveyed(even, odd, mask=None, trust=False):
    return survey(even, odd, mask, Names(), trust)


def write(path, array, voxel_size=14.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    mrcfile.write(path, np.asarray(array), voxel_size=voxel_size, overwrite=True)
    return path


def write_pair(folder, name="TS", pair=None, voxel_size=14.0):
    even, odd = (pair or scene())[:2]
    return (
        write(folder / f"{name}_even.mrc", even, voxel_size),
        write(folder / f"{name}_odd.mrc", odd, voxel_size),
    )


def patch_bytes(path, offset, values, dtype="<i4"):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(np.asarray(values, dtype).tobytes())


def record(path):
    kind = "training" if path.suffix == ".safetensors" else "result"
    return json.loads(path.with_suffix(f".{kind}.json").read_text())


def random_network(**architecture):
    """A network whose far taps are strong enough for a short margin to show."""
    network = empty_network(architecture).to_empty(device="cpu")
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        spread = (2 / parameter[0].numel()) ** 0.5 if parameter.ndim > 1 else 0.1
        torch.nn.init.normal_(parameter, 0, spread, generator)
    for name, buffer in network.named_buffers():
        buffer.fill_("var" in name)
    return network.eval()
