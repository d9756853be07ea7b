"""Both presets on a GPU, and prediction of a 300×1024×1024 pair. It needs only this repository.

The training times are fixed, at 264 s in all, to end within 8 minutes. `--device cpu --scale 0.02`
is a quick check of the script itself.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import measures
import mrcfile
import numpy as np
import scenes

import emrestore
from emrestore.quality.snr import true_snr_db

PRESET_SECONDS = 240


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the times and the volume")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = measure(Path(folder), arguments.device, arguments.scale)
    print(json.dumps(results, indent=1))
    if arguments.scale == 1:
        measures.store("gpu", results)


def measure(work, device, scale):
    scenes.write_scene("vesicles", work, None)
    halves = [work / f"vesicles_train_{half}.mrc" for half in ("even", "odd")]
    *test, truth = (mrcfile.read(work / f"vesicles_test_{r}.mrc") for r in ("even", "odd", "truth"))
    results = {}
    for preset, seconds in (("cryocare", PRESET_SECONDS), ("default", PRESET_SECONDS / 10)):
        model = work / f"{preset}.safetensors"
        options = {"preset": preset, "train_seconds": seconds * scale, "device": device}
        figures = emrestore.train(*halves, model, **options).model.figures
        volume = emrestore.denoise_arrays(*test, model=model, device=device).volume
        results[preset] = {key: figures[key] for key in ("device", "steps", "train_seconds")}
        results[preset]["db"] = round(true_snr_db(volume, truth), 2)

    shape = (round(300 * scale), 1024, 1024)
    large = [work / f"large_{half}.mrc" for half in ("even", "odd")]
    for half, path in zip(halves, large):
        volume = np.tile(mrcfile.read(half), (-(-shape[0] // 96), 4, 4))[tuple(map(slice, shape))]
        mrcfile.write(path, volume, voxel_size=scenes.SIMULATED["vesicles"]["voxel"])
    began = time.perf_counter()
    emrestore.denoise(*large, work / "warm.mrc", model=model, device=device)
    results["prediction"] = {
        "shape": shape,
        "python_seconds": round(time.perf_counter() - began, 2),
    }
    command = [sys.executable, "-m", "emrestore", "denoise", "--even", large[0], "--odd", large[1]]
    command += ["--model", model, "--output", work / "cold.mrc", "--device", device]
    results["prediction"]["command"] = measures.timed(command, sorted(os.sched_getaffinity(0)))
    return results


if __name__ == "__main__":
    main()
