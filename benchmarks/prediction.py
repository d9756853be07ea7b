"""The whole prediction command on a 200×512×512 pair, beside cryoCARE and Topaz, and its memory.

Speed does not depend on how long a model was trained, so each is trained for a few steps.
Topaz would take hours, so it is timed on one of its tiles and on none, and scaled.
"""

import argparse
import json
import math
import os
import sys
from pathlib import Path

import measures
import mrcfile
import numpy as np
from denoising import PEER_ENVIRONMENT

import emrestore

SHAPE = (200, 512, 512)
TOPAZ_TILE = 96


def ours(even, odd, model, arguments):
    output = arguments.work / "predicted.mrc"
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "emrestore", "denoise", "--even", even, "--odd", odd]
    command += ["--model", model, "--output", output, "--overwrite", "--device", "cpu"]
    return measures.timed(command, arguments.cores)


def cryocare(even, odd, archive, tiles, arguments):
    config = {"path": archive, "even": even, "odd": odd, "output": arguments.work / "cryocare"}
    config |= {"n_tiles": tiles, "overwrite": True, "gpu_id": 0}
    (arguments.work / "predict.json").write_text(json.dumps(config, default=str))
    script = arguments.cryocare_python.with_name("cryoCARE_predict.py")
    command = [script, "--conf", arguments.work / "predict.json"]
    return measures.timed(command, arguments.cores, PEER_ENVIRONMENT) | {"tiles": tiles}


def topaz(even, arguments):
    tile = arguments.work / "tile.mrc"
    mrcfile.write(tile, mrcfile.mmap(even).data[(slice(TOPAZ_TILE),) * 3], overwrite=True)
    command = [
        arguments.topaz,
        "denoise3d",
        "--device",
        "-1",
        "--num-threads",
        len(arguments.cores),
    ]
    start = measures.timed([*command, "--help"], arguments.cores)["seconds"]
    one = measures.timed([*command, "--output", arguments.work / "topaz", tile], arguments.cores)
    tiles = math.prod(-(-side // TOPAZ_TILE) for side in SHAPE)
    scaled = round(start + tiles * (one["seconds"] - start))
    return {"one_tile": one, "start_seconds": start, "tiles": tiles, "scaled_seconds": scaled}


def enlarged(half, folder):
    """Repeat a half to 400×1024×1024, on disk."""
    volume, path = mrcfile.read(half), folder / half.name.replace("large", "huge")
    with mrcfile.new_mmap(path, tuple(np.multiply(SHAPE, 2)), 2, overwrite=True) as file:
        file.voxel_size = 10
        for z, plane in enumerate(file.data):
            plane[:] = np.tile(volume[z % SHAPE[0]], (2, 2))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cryocare-python", type=Path, help="a Python that has cryoCARE 0.3")
    parser.add_argument("--topaz", type=Path, help="the topaz command")
    parser.add_argument("--huge", action="store_true", help="also measure 400×1024×1024")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    work, results = arguments.work, measures.load("prediction")
    emrestore.simulate(work, name="large", shape=SHAPE, seed=7, overwrite=True)
    even, odd, model = work / "large_even.mrc", work / "large_odd.mrc", work / "large.safetensors"
    emrestore.train(even, odd, model, steps=20, overwrite=True)

    runs = sorted((ours(even, odd, model, arguments) for _ in range(3)), key=lambda r: r["seconds"])
    results |= {"cores": len(arguments.cores), "emrestore": runs[1]}
    if arguments.cryocare_python:
        driver = [arguments.cryocare_python, Path(__file__).with_name("cryocare_driver.py")]
        flags = (
            "--depth=3 --patch=32 --batch=1 --epochs=1 --steps-per-epoch=2 --validation-batches=1"
        )
        if not (work / "large/2.tar.gz").exists():
            command = [*driver, even, odd, work / "large", *flags.split()]
            measures.timed(command, arguments.cores, PEER_ENVIRONMENT)
        # These are the fewest tiles that fit in 24 GB, and so the fastest.
        results["cryocare"] = cryocare(even, odd, work / "large/2.tar.gz", [1, 1, 2], arguments)
        # Its time depends on how fast the machine gives it 15 GB.
        best = min(results.get("cryocare_best_seconds", math.inf), results["cryocare"]["seconds"])
        results["cryocare_best_seconds"] = best
        results["ratio"] = round(results["cryocare"]["seconds"] / runs[1]["seconds"], 1)
        results["emrestore_with_its_model"] = ours(even, odd, work / "large/2.tar.gz", arguments)
    if arguments.topaz:
        results["topaz"] = topaz(even, arguments)
    if arguments.huge:
        results["huge"] = ours(enlarged(even, work), enlarged(odd, work), model, arguments)
    measures.store("prediction", results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
