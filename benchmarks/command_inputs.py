"""Inputs for commands.py, of sizes and a seed that no default was tuned to. Runs in the engine.

A simulated cell is mirrored until it fills each size, and gets fresh white noise everywhere.
"""

import functools
import json
import os
import sys
from pathlib import Path

import mrcfile
import numpy as np
import tifffile
from scipy import ndimage

import emrestore

RNG = np.random.default_rng(2718)


@functools.cache
def cell(work):
    emrestore.simulate(work / "cell", shape=(47, 149, 151), seed=2718, particles=2)
    return mrcfile.read(work / "cell/scene_truth.mrc")


def mirrored(values, shape):
    padding = [(0, max(0, want - have)) for want, have in zip(shape, values.shape)]
    return np.pad(values, padding, "symmetric")[tuple(map(slice, shape))]


def noise(shape):
    return RNG.standard_normal(shape, np.float32)


def write(path, shape, plane, mode=2):
    with mrcfile.new_mmap(path, shape, mode) as file:
        file.voxel_size = 10
        for z in range(shape[0]):
            file.data[z] = plane(z)


def section(work, z, sides):
    return mirrored(cell(work)[abs(z % 92 - 46)], sides)


def pair(work, folder, shape):
    for half in ("even", "odd"):
        path = folder / f"TS_{half}.mrc"
        write(path, shape, lambda z: section(work, z, shape[1:]) + 2.5 * noise(shape[1:]))


def image(work, folder, shape):
    clean = 128 + 25 * ndimage.gaussian_filter(section(work, 23, shape), 1.2)
    for name, sd in (("fast", 15), ("slow", 3)):
        values = (clean + sd * noise(shape)).clip(0, 255).astype(np.uint8)
        tags = {"resolution": (1, 1), "metadata": {"unit": "nm"}}
        tifffile.imwrite(folder / f"{name}.tif", values, imagej=True, **tags)
    labels = np.zeros(shape, np.uint8)
    labels[:150, :150] = 1 + (clean[:150, :150] < 115)
    tifffile.imwrite(folder / "labels.tif", labels)


def movies(work, folder, shape):
    count, frames, *sides = shape
    rate = (2 + 0.3 * section(work, 23, sides)).clip(0)
    path = folder / "movie_0.mrcs"
    write(path, (frames, *sides), lambda z: RNG.poisson(np.roll(rate, z // 2, 0)), mode=0)
    for index in range(1, count):
        os.link(path, folder / f"movie_{index}.mrcs")


def project(work, folder, shape):
    """The shape is the tomogram's."""
    sides, angles = shape[1:], np.linspace(-60, 60, 41)
    stacks = [[section(work, z, sides) + noise(sides) for z in range(41)] for _ in range(2)]
    for mark, stack in zip(("_even", "_odd", ""), (*stacks, np.add(*stacks))):
        write(folder / f"TS{mark}.mrc", (41, *sides), stack.__getitem__)
    np.savetxt(folder / "TS.tlt", angles, "%.2f")
    np.savetxt(folder / "TS.xf", [[1, 0, 0, 1, *RNG.normal(0, 2, 2)] for _ in angles], "%.4f")
    (folder / "newst.com").write_text(
        "$newstack -StandardInput\nInputFile TS.mrc\nOutputFile TS_ali.mrc\nTransformFile TS.xf\n"
        "AdjustOrigin\n"
    )
    (folder / "tilt.com").write_text(
        "$tilt -StandardInput\nInputProjections TS_ali.mrc\nOutputFile TS_full_rec.mrc\n"
        f"TILTFILE TS.tlt\nTHICKNESS {shape[0]}\nRADIAL 0.35 0.035\nAdjustOrigin\n"
    )


def target(work, folder, shape):
    emrestore.simulate(folder, cross=True, scans=shape[0], size=shape[1:], seed=27, pixel_size_nm=1)


def configurations(work, folder, shape):
    pair(work, folder, shape)
    halves = {half: [str(folder / f"TS_{half}.mrc")] for half in ("even", "odd")}
    training = {"train_data": str(folder), "epochs": 1, "steps_per_epoch": 20, "model_name": "m"}
    for name, content in {
        "train_data": halves,
        "extract": halves | {"path": "out"},
        "train": training | {"path": "out"},
        "predict": halves | {"path": str(work / "train/model.safetensors"), "output": "out"},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def nothing(work, folder, shape):
    pass


if __name__ == "__main__":
    work, folder, kind, *shape = sys.argv[1:]
    globals()[kind](Path(work), Path(folder), tuple(map(int, shape)))
