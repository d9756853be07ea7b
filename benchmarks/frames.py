"""Frame alignment at 0.3 electrons a pixel a frame, beside torch-motion-correction.

accuracy: the drift's error, with the peer's settings chosen on a movie of another seed.
independence: the correlation of the halves of pure noise, above the alignment band.
speed: both programs on frames in memory. memory: the whole command on one movie and on four.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import measures
import numpy as np
import tifffile
import torch

from emrestore.contract.options.halves import MovieOptions
from emrestore.simulation.cell import cell_density
from emrestore.simulation.movies import drift_path, record_frames
from emrestore.tomography.camera import turned
from emrestore.tomography.filters import contrast_transfer
from emrestore.tomography.frames import align
from emrestore.tomography.sums import sum_frames

ELECTRONS, FRAMES, DRIFT_PIXELS, PIXEL_ANGSTROM, TILE = 0.3, 10, 12, 5.0, 1024
BAND = MovieOptions().alignment_band
#: Side and RMS contrast. 3% is the contrast of the simulated tilt series.
CASES = ((4096, 0.03), (4096, 0.1), (1024, 0.03), (1024, 0.1))
SEEDS, TUNING_SEED = (1, 2, 3), 0
#: B factor, coarsest and finest detail in Å, and downsampling.
PEER_SETTINGS = [(b, coarsest, 10, 1) for b in (500, 5000, 20000) for coarsest in (300, 1000)]
PEER_SETTINGS += [(5000, 1000, 40, downsampling) for downsampling in (1, 2)]


@functools.cache
def specimen():
    """A projected cell of spread 1, from two scenes in eight orientations, so that none repeats."""
    frequency = torch.hypot(torch.fft.fftfreq(TILE)[:, None], torch.fft.rfftfreq(TILE))
    transfer, tiles = contrast_transfer(frequency / PIXEL_ANGSTROM, 3.0).numpy(), []
    for seed in (101, 102):
        density = cell_density((32, TILE, TILE), PIXEL_ANGSTROM, np.random.default_rng(seed))
        image = np.fft.irfft2(np.fft.rfft2(density.sum(0) - density.sum(0).mean()) * transfer)
        tiles += [turned(image / image.std(), code) for code in range(8)]
    return np.block([tiles[start : start + 4] for start in range(0, 16, 4)])


def movie(side, contrast, seed, work):
    """Give a movie's file and its true drift."""
    rng, path = np.random.default_rng(seed), work / f"movie_{side}_{contrast}_{seed}.npy"
    truth = drift_path(FRAMES, DRIFT_PIXELS, rng)
    if not path.exists():
        electrons = ELECTRONS * np.exp(-contrast * specimen()[:side, :side])
        np.save(path, np.stack(list(record_frames(electrons, truth, rng))).astype(np.uint8))
    return path, truth


def loaded(path):
    return torch.from_numpy(np.load(path).astype(np.float32))


def peer(path, settings, arguments, repeats=0):
    job = json.dumps([str(path), PIXEL_ANGSTROM, settings, repeats])
    command = [arguments.peer_python, Path(__file__).with_name("motion_driver.py"), job]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def errors(drifts, truths):
    distances = np.linalg.norm(np.subtract(drifts, truths), axis=-1)
    return {
        "rms": round(float(np.sqrt(np.mean(distances**2))), 3),
        "most": round(distances.max(), 3),
    }


def bound(side, contrast):
    """The Cramér-Rao bound on a frame's RMS error, from all frequencies and with no prior."""
    image = np.exp(-contrast * specimen()[:side, :side])
    power = np.abs(np.fft.rfft2(image - image.mean())) ** 2 / image.size * ELECTRONS / image.mean()
    radius = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    rings = (200 * radius).astype(int)
    snr = (np.bincount(rings.ravel(), power.ravel()) / np.bincount(rings.ravel()))[rings]
    information = ((FRAMES - 1) * snr**2 / (1 + FRAMES * snr) * (2 * np.pi * radius) ** 2).sum()
    return round(float(np.sqrt(2 / information) * (FRAMES - 1) / FRAMES), 3)


def accuracy(arguments, _results):
    rows = []
    for side, contrast in CASES:
        paths, truths = zip(*(movie(side, contrast, seed, arguments.work) for seed in SEEDS))
        ours = [align(loaded(path).__getitem__, FRAMES, BAND).drift for path in paths]
        row = {"side": side, "contrast": contrast, "unaligned": errors(0, truths)}
        row["bound"] = bound(side, contrast)
        row["emrestore"] = errors(ours, truths)
        if arguments.peer_python:
            path, truth = movie(side, contrast, TUNING_SEED, arguments.work)
            misses = [
                errors(run["drift"], truth)["rms"] for run in peer(path, PEER_SETTINGS, arguments)
            ]
            best = PEER_SETTINGS[np.argmin(misses)]
            theirs = [peer(path, [best], arguments)[0]["drift"] for path in paths]
            row["peer"] = errors(theirs, truths) | {"settings": best}
        rows.append(row)
    return rows


def independence(arguments, _results):
    """Pure noise, as it aligns itself and as it is moved by a specimen's drift."""
    path, truth = movie(4096, 0.0, 1, arguments.work)
    frame, figures = loaded(path).__getitem__, {}
    above = torch.hypot(torch.fft.fftfreq(4096)[:, None], torch.fft.rfftfreq(4096)) > BAND
    for name, drift in (("aligned", align(frame, FRAMES, BAND).drift), ("moved", truth)):
        sums = sum_frames(frame, drift)
        even, odd = (torch.fft.rfft2(sums[half])[above].cdouble() for half in ("even", "odd"))
        figures[name] = round(float(torch.vdot(even, odd).real / even.norm() / odd.norm()), 5)
    return figures


def speed(arguments, results):
    """On the case that both programs can align."""
    path, truth = movie(*CASES[1], SEEDS[0], arguments.work)
    frame, aligns, wholes = loaded(path).__getitem__, [], []
    for _ in range(3):
        began = time.perf_counter()
        drift = align(frame, FRAMES, BAND).drift
        aligns.append(time.perf_counter() - began)
        sum_frames(frame, drift)
        wholes.append(time.perf_counter() - began)
    runs = {
        "emrestore": {
            "drift": drift,
            "align_seconds": min(aligns),
            "with_sums_seconds": min(wholes),
        }
    }
    if arguments.peer_python:
        best = results["accuracy"][1]["peer"]["settings"]
        settings = [[*best[:3], downsampling] for downsampling in (1, 2, 4)]
        for one, run in zip(settings, peer(path, settings, arguments, repeats=3), strict=True):
            runs[f"peer, downsampled by {one[3]}"] = run
    for run in runs.values():
        run["rms"] = errors(run.pop("drift"), truth)["rms"]
    rounded = {name: {k: round(v, 3) for k, v in run.items()} for name, run in runs.items()}
    return rounded | {"threads": torch.get_num_threads()}


def memory(arguments, _results):
    folder, frames = arguments.work / "movies", np.load(movie(*CASES[0], 1, arguments.work)[0])
    folder.mkdir(exist_ok=True)
    tifffile.imwrite(folder / "0.tif", frames, compression="lzw", photometric="minisblack")
    for index in range(1, 4):
        (folder / f"{index}.tif").write_bytes((folder / "0.tif").read_bytes())
    figures = {}
    for name, given in (("one", folder / "0.tif"), ("four", folder)):
        command = [sys.executable, "-m", "emrestore", "halves", "--input", given, "--device", "cpu"]
        output = arguments.work / f"sums_{name}"
        figures[name] = measures.timed([*command, "--output", output], os.sched_getaffinity(0))
        for path in output.iterdir():
            path.unlink()
    return figures


def main():
    # The commands set this, and the peer inherits it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    stages = {stage.__name__: stage for stage in (accuracy, independence, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--peer-python", type=Path, help="has torch-motion-correction 0.6")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    arguments, results = parser.parse_args(), measures.load("frames")
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.stages:
        results[name] = stages[name](arguments, results)
        measures.store("frames", results)
        print(name, json.dumps(results[name]))


if __name__ == "__main__":
    main()
