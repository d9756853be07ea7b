"""A tiny run of every command. Each reads the folder `in`, and writes the folder `out`."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from helpers import CRYOCARE, scene, write, write_pair
from image_helpers import noisy, tissue
from tilt_scenes import write_project

import emrestore
from emrestore.cli import main

_PAIRS = "--even in/pairs --odd in/pairs"
_BRIEFLY = "--steps 3 --patch 16 --batch 2 --seed 1"
WORKLOADS = {
    "denoise": f"denoise {_PAIRS} {_BRIEFLY} --output out",
    "denoise a project": f"denoise --input in/project --bin 2 {_BRIEFLY} --output out",
    "denoise images": f"denoise --input in/fast {_BRIEFLY} --output out",
    "dewedge": f"dewedge {_PAIRS} --tilt-range -60 60 --defocus-um 3 {_BRIEFLY} --output out",
    "dewedge a check": f"dewedge --input in/project --bin 2 --withhold-beyond 45 {_BRIEFLY} "
    "--output out",
    "train": f"train {_PAIRS} {_BRIEFLY} --output out",
    "train CARE": f"train --input in/fast/a.tif --target in/slow {_BRIEFLY} --output out",
    "halves": "halves --input in/movies/TS.mdoc --output out",
    "halves by a split": "halves --input in/project --split tilts --output out",
    "reconstruct": "reconstruct --input in/project --output out",
    "export": "export --input in/project --output out",
    "psf": "psf --input in/target/scene_scan.tif --output out",
    "deconvolve": "deconvolve --input in/fast --psf in/psf.json --output out",
    "deconvolve slices": "deconvolve --input in/slices --kind volume --sigma 1 --output out",
    "score": "score --input in/fast --reference in/slow/a.tif --output out",
    "segment": f"segment --input in/fast --labels in/a_labels.tif {_BRIEFLY} --output out",
    "filter": "filter --input in/fast --output out",
    "score masks": "score --input in/a_labels.tif --labels in/a_labels.tif --output out",
    "fit train": f"fit train --input in/blobs.mrcs --angles in/project/TS.tlt {_BRIEFLY} "
    "--output out",
    "fit reconstruct": "fit reconstruct --input in/project --bin 4 --model in/trec.safetensors "
    "--allow-other-voxel-size --output out",
    "fit upsample": "fit upsample --input in/small.mrc --factor 2 --model in/sres.safetensors "
    "--output out",
    "cryocare extract": "cryocare extract --conf in/extract.json",
    "cryocare train": "cryocare train --conf in/train.json",
    "cryocare predict": "cryocare predict --conf in/predict.json",
    "cryocare scripts": "cryocare scripts --output out",
    "simulate": "simulate --shape 16 32 32 --particles 9 --output out",
    "simulate movies": "simulate --shape 16 32 32 --particles 9 --movies 2 --tilts 3 --output out",
    "simulate scans": "simulate --input in/slow --output out",
    "demo": "demo --output out",
    "doctor": "doctor --model in/cryocare.tar.gz",
    "run": "run out/convert.json",
}
TRAINING = [name for name, line in WORKLOADS.items() if "--steps" in line]
TRAINING += ["cryocare train", "demo"]


def write_inputs(root):
    folder = root / "in"
    for seed, name in enumerate("AB"):
        even, odd = write_pair(folder / "pairs", name, scene((16, 32, 32), seed, snr=2))
    for path in (even, odd):
        path.with_suffix(".mrc.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    write_project(folder / "project", noise=1, halves=True)
    clean = tissue((64, 64))
    fast = [noisy(clean, seed).clip(0, 255).astype(np.uint8) for seed in range(2)]
    for name, image in (("fast/a", fast[0]), ("slow/a", clean), *enumerate(fast)):
        path = folder / (f"{name}.tif" if isinstance(name, str) else f"slices/{name}.tif")
        path.parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, image, compression="lzw")
    PIL.Image.fromarray(fast[1]).save(folder / "fast/b.png")
    tifffile.imwrite(folder / "a_labels.tif", (clean > np.median(clean)) + np.uint8(1))
    (folder / "psf.json").write_text('{"gaussian_sigma_px": 1}')
    write(folder / "blobs.mrcs", np.stack([tissue((16, 16), seed) for seed in range(24)]), 0)
    write(folder / "small.mrc", tissue((8, 8)), 0)
    shutil.copy(CRYOCARE / "tiny_depth2.tar.gz", folder / "cryocare.tar.gz")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        _simulate_and_train()


def _simulate_and_train():
    emrestore.simulate("in/movies", name="TS", shape=(16, 32, 32), particles=9, movies=2, tilts=3)
    emrestore.simulate("in/target", cross=True, size=(128, 128))
    given = {"input": "in/blobs.mrcs", "steps": 1, "batch": 2, "patch": 9, "device": "cpu"}
    emrestore.fit_train(output="in/sres.safetensors", super_resolution=True, **given)
    given |= {"angles": "in/project/TS.tlt", "specimen": "slab"}
    emrestore.fit_train(output="in/trec.safetensors", **given)
    halves = {half: [f"in/pairs/A_{half}.mrc"] for half in ("even", "odd")}
    training = {"train_data": "in/listed", "epochs": 1, "steps_per_epoch": 3, "model_name": "m"}
    for name, content in {
        "listed": halves | {"path": "in/listed"},
        "extract": halves | {"path": "out"},
        "train": training | {"path": "out"},
        "predict": halves | {"path": "in/cryocare.tar.gz", "output": "out"},
    }.items():
        Path(f"in/{name}.json").write_text(json.dumps(content))
    assert main(["cryocare", "extract", "--conf", "in/listed.json"]) == 0


def clear_output(root, name):
    shutil.rmtree(root / "out", ignore_errors=True)
    (root / "out").mkdir()
    if name == "run":
        options = {"input": "in/fast", "pixel_size_nm": 2, "output": "out"}
        (root / "out/convert.json").write_text(
            json.dumps({"command": "convert", "options": options})
        )
