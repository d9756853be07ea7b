"""The files of a release that later ones must open, and the commands that use them.

`python tests/engine/frozen_files.py` adds those that are missing. It replaces none.
"""

import dataclasses
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch
from helpers import CRYOCARE, FIXTURES, write
from image_helpers import noisy, tissue

import emrestore
from emrestore.cli import main
from emrestore.contract.volumes import whole
from emrestore.io.images import open_image
from emrestore.learning.model import Model, new_network

FROZEN = FIXTURES / "frozen"
_PAIR = "--even {cryocare}/even.mrc --odd {cryocare}/odd.mrc --trust-halves"
_WEDGE = f"{_PAIR} --tilt-range -60 60 --trust-tilt-range"
_IMAGE, _SERIES = "--input {frozen}/image.tif", "--input {frozen}/TS.mrc --thickness 12"
#: By model: the command that trains it, and the one that applies it.
MODELS = {
    "halves": (f"train {_PAIR}", f"denoise {_PAIR}"),
    "halves_published": (f"train {_PAIR} --preset cryocare", f"denoise {_PAIR}"),
    "wedge": (f"dewedge {_WEDGE} --stage model", f"dewedge {_WEDGE}"),
    "images": (f"train {_IMAGE}", f"denoise {_IMAGE}"),
    "images_published": (f"train {_IMAGE} --preset paper", f"denoise {_IMAGE}"),
    "segment": (
        f"segment {_IMAGE} --labels {{frozen}}/labels.tif --train-only",
        f"segment {_IMAGE}",
    ),
    "trec": (
        f"fit train {_IMAGE} --angles {{frozen}}/TS.tlt --specimen slab",
        f"fit reconstruct {_SERIES}",
    ),
    "sres": (f"fit train {_IMAGE} --super-resolution", f"fit upsample {_IMAGE} --factor 2"),
}


def _run(line, *more):
    words = [word.format(frozen=FROZEN, cryocare=CRYOCARE) for word in line.split()]
    assert main([*words, "--device", "cpu", *map(str, more)]) == 0


def applied(name, folder):
    """Apply a frozen model, and give a sample of the result's values."""
    path = folder / (f"{name}.tif" if "image.tif" in MODELS[name][1] else f"{name}.mrc")
    _run(MODELS[name][1], "--model", FROZEN / f"{name}.safetensors", "--output", path)
    image = open_image(path)
    values = image[whole(image.shape)].ravel().astype(np.float32)
    return values[np.linspace(0, values.size - 1, 500).astype(int)]


def _write_inputs():
    clean = tissue((48, 48))
    tifffile.imwrite(FROZEN / "image.tif", noisy(clean), compression="zlib")
    tifffile.imwrite(FROZEN / "labels.tif", (clean > np.median(clean)) + np.uint8(1))
    write(FROZEN / "TS.mrc", noisy(clean)[:42, :24].reshape(7, 6, 24) - clean.mean(), 0)
    np.savetxt(FROZEN / "TS.tlt", np.linspace(-60, 60, 7), "%.1f")


def _write_model(name, folder):
    """Give a real header a network that is narrow, and whose every weight counts."""
    _run(MODELS[name][0], "--steps", 1, "--batch", 2, "--patch", 16, "--output", folder)
    info = emrestore.load_model(folder / "model.safetensors").info
    narrow = {"channels": 4, "coarse_channels": 4, "width": 8}
    sizes = {key: narrow.get(key, size) for key, size in info.architecture.items()}
    # Most random classifiers give one class everywhere.
    for seed in range(100):
        network, generator = new_network(sizes, None, seed), torch.Generator().manual_seed(1)
        for weights in network.parameters():
            spread = weights[0].numel() ** -0.5 if weights.ndim > 1 else 0.02
            weights.data += 0.5 * spread * torch.randn(weights.shape, generator=generator)
        model = Model(network, dataclasses.replace(info, architecture=sizes))
        emrestore.save_model(model, FROZEN / f"{name}.safetensors", overwrite=True)
        values = applied(name, folder / str(seed))
        if np.mean(values == np.median(values)) < 0.7:
            break
    np.savetxt(FROZEN / f"{name}.txt", values[None], "%.7g")


def _add_missing(folder):
    FROZEN.mkdir(exist_ok=True)
    if not (FROZEN / "image.tif").exists():
        _write_inputs()
    for name in MODELS:
        if not (FROZEN / f"{name}.safetensors").exists():
            _write_model(name, folder / name)
    if not (FROZEN / "psf.json").exists():
        scene = {"sigma": 2, "astigmatism": 1.5, "astigmatism_deg": 10, "pixel_size_nm": 4}
        emrestore.simulate(folder, cross=True, size=(384, 384), **scene)
        emrestore.psf(folder / "scene_scan.tif", folder / "psf.json")
        shutil.copy(folder / "psf.json", FROZEN)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _add_missing(Path(temporary))
