"""What restoration does for segmentation and detection, and the speed of both.

    python benchmarks/segmentation.py nad ribosomes mitochondria forests training prediction memory

FOLDER of --data holds `maps/pdb_densities_5A.npz` and `sem/vnc_sstem.npz`. `nad` needs IMOD's
nad_eed_3d on the PATH, and `forests` needs scikit-learn. Settings were chosen on the tomogram of
seed 100, and on sections 0 to 4.
"""

import argparse
import itertools
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import measures
import mrcfile
import numpy as np
import ribosome_scenes as scenes
import sem
import tifffile
from scipy import ndimage

import emrestore
from emrestore.bindings.particles import read_star

SEEDS, TUNING_SEED = (1, 2, 3), 100
STEPS, DENOISING_STEPS, FILLING_STEPS = 800, 1500, 700
COLUMNS = ("raw", "nad", "denoised", "dewedged", "truth")
BLUR, NOISE, MITOCHONDRIA = 2, "high", 191
# Every eighth row of the first two sections is labelled, and the last three are scored.
SECTIONS, LABELLED, SCORED = [0, 1, 7, 8, 9], np.s_[:2, ::8], np.s_[2:]
LARGE = (200, 512, 512)
CPU = {"device": "cpu", "overwrite": True, "report": False}


def command(words, arguments):
    line = [sys.executable, "-m", "emrestore", *words.split(), "--device", "cpu", "--overwrite"]
    return measures.timed(line, arguments.cores)


def nad(arguments):
    """Each filter is tuned on a crop, to correlate with the truth, and timed on the whole."""
    stem, work = scenes.write_scene(TUNING_SEED, arguments.work, arguments.data), arguments.work
    raw, truth = (mrcfile.read(f"{stem}_{role}.mrc") for role in ("raw", "truth"))
    crop = np.s_[4:52, 100:164, 100:164]
    mrcfile.write(work / "crop.mrc", raw[crop], overwrite=True)

    def likeness(volume, box=crop):
        return np.corrcoef(volume.ravel(), truth[box].ravel())[0, 1]

    def ours(**settings):
        return likeness(emrestore.filter_image(raw[crop], volume=True, **settings)), settings

    def imods(k, sigma, counts=(3, 5, 8, 12, 18)):
        words = ["-k", k, "-s", sigma, "-t", 0.15, "-i", ",".join(map(str, counts))]
        line = ["nad_eed_3d", *map(str, words), "crop.mrc", "imod"]
        subprocess.run(line, cwd=work, check=True, capture_output=True)
        for count in counts:
            result = mrcfile.read(work / f"imod-{count:03}")
            yield likeness(result), f"-k {k} -s {sigma} -t 0.15 -n {count}"

    tuned = {
        "gaussian": [ours(method="gaussian", sigma=s) for s in (0.8, 1, 1.2, 1.4, 1.7, 2)],
        "median": [ours(method="median", size=size) for size in (3, 5, 7)],
        "nad": [
            ours(sigma=sigma, edge=edge, iterations=count)
            for sigma, edge, count in itertools.product((1, 2), (0.5, 1, 2), (3, 5, 8, 12, 18))
        ],
        "nad_eed_3d": [
            one for k, sigma in itertools.product((0.5, 1.2, 3), (0, 2)) for one in imods(k, sigma)
        ],
    }
    for name, trials in tuned.items():
        settings, result = max(trials, key=lambda trial: trial[0])[1], work / "filtered.mrc"
        if name == "nad_eed_3d":
            line = [name, *settings.split(), f"{stem}_raw.mrc", result]
            clock = measures.timed(line, arguments.cores)
        else:
            flags = " ".join(f"--{key} {value}" for key, value in settings.items())
            clock = command(f"filter --input {stem}_raw.mrc --output {result} {flags}", arguments)
        correlation = likeness(mrcfile.read(result), ...)
        yield {"filter": name, "settings": settings, "correlation": correlation, **clock}


def restored(column, stems, arguments):
    """Restore the tomograms. One model serves all three, as it would a user's data set."""
    if column in ("raw", "truth"):
        return [f"{stem}_{column}.mrc" for stem in stems]
    folder = arguments.work / column
    if column == "nad":
        settings = next(
            row for row in measures.load("segmentation")["nad"] if row["filter"] == "nad"
        )
        raws = restored("raw", stems, arguments)
        outcome = emrestore.filter(raws, folder, **settings["settings"], **CPU)
    else:
        halves = ([f"{stem}_{half}.mrc" for stem in stems] for half in ("even", "odd"))
        if column == "denoised":
            outcome = emrestore.denoise(*halves, folder, steps=DENOISING_STEPS, **CPU)
        else:
            settings = {"tilt_range": scenes.TILT_RANGE, "steps": FILLING_STEPS, "fine_tune": True}
            settings["model"] = arguments.work / "denoised/model.safetensors"
            outcome = emrestore.dewedge(*halves, folder, **settings, **CPU)
    return [item.outputs["result"] for item in outcome.items]


def detections(stem, volume, outputs, folder):
    """Score the rows that lie a particle's width beyond the last pick."""
    picks = read_star(Path(f"{stem}_picks.star"))[0].on(None, None)
    rows = (round(picks.points[:, 1].max() + 2 * scenes.RADIUS), scenes.SHAPE[1])
    truth = {"labels": f"{stem}_all.star", "radius": scenes.RADIUS, "rows": rows, "image": volume}
    kept, every = (
        emrestore.score(outputs[role], folder, overwrite=True, report=False, **truth)
        .items[0]
        .figures["classes"]["2"]["objects"]
        for role in ("particles", "candidates")
    )
    return {key: kept[key] for key in ("f1", "hits", "false", "missed")} | {
        "best_f1": every["best"]["f1"],
        "best_errors": every["best"]["false"] + every["best"]["missed"],
    }


def ribosomes(arguments):
    """--columns redoes only some. `many` learns from every ribosome of a fourth raw tomogram."""
    *stems, other = (
        scenes.write_scene(seed, arguments.work, arguments.data) for seed in (*SEEDS, TUNING_SEED)
    )
    earlier = measures.load("segmentation").get("ribosomes", [])
    yield from (row for row in earlier if row["data"] not in arguments.columns)
    for column in arguments.columns:
        volumes = restored("raw" if column == "many" else column, stems, arguments)
        if column == "many":
            model = arguments.work / "many.safetensors"
            labels = {"labels": f"{other}_all.star", "radius": scenes.RADIUS, "train_only": True}
            emrestore.segment(f"{other}_raw.mrc", model, **labels, **CPU)
        for seed, stem, volume in zip(SEEDS, stems, volumes):
            folder = arguments.work / f"ribosomes_{column}_{seed}"
            how = {"labels": f"{stem}_picks.star", "radius": scenes.RADIUS, "steps": STEPS}
            how = {"model": model} if column == "many" else how
            (item,) = emrestore.segment(volume, folder, seed=seed, **how, **CPU).items
            yield {"data": column, "seed": seed, **detections(stem, volume, item.outputs, folder)}


def sections(seed, arguments):
    """Write the sections as they are, scanned and deconvolved, with the labels and the truth."""
    stored, rng = np.load(arguments.data / "sem/vnc_sstem.npz"), np.random.default_rng(seed)
    clean = stored["raw"][SECTIONS]
    truth = (1 + (stored["labels"][SECTIONS] == MITOCHONDRIA)).astype(np.uint8)
    labels = np.zeros_like(truth)
    labels[LABELLED] = truth[LABELLED]
    raw = np.stack([sem.scanned(one.astype(float), BLUR, NOISE, rng)[1] for one in clean])
    stacks = {"raw": raw.astype(np.float32), "clean": clean}
    stacks["deconvolved"] = sem.restore(stacks["raw"], sigma=BLUR)
    for name, stack in (stacks | {"labels": labels, "truth": truth[SCORED]}).items():
        tifffile.imwrite(arguments.work / f"vnc_{name}.tif", stack, photometric="minisblack")
    return stacks, labels


def mask_figures(mask, arguments):
    found, truth = (arguments.work / f"vnc_{name}.tif" for name in ("found", "truth"))
    tifffile.imwrite(found, mask, photometric="minisblack")
    figures = emrestore.score(found, labels=truth).items[0].figures["classes"]["2"]["voxels"]
    return {key: figures[key] for key in ("recall", "mean_hausdorff_pixels", "dice")}


def mitochondria(arguments):
    for seed in SEEDS:
        stacks, labels = sections(seed, arguments)
        for name, stack in stacks.items():
            began = time.process_time()
            mask = emrestore.segment_image(stack, labels, steps=STEPS, seed=seed, device="cpu").mask
            row = {"data": name, "seed": seed, "cpu_seconds": time.process_time() - began}
            yield row | mask_figures(mask[SCORED], arguments)


def forests(arguments):
    """Classify pixels as ilastik does: by the paper's two features, and by a full bank of them."""
    from skimage.feature import multiscale_basic_features
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.metrics import f1_score

    def features(plane, sigma):
        if sigma == "all":
            return multiscale_basic_features(plane, sigma_min=1, sigma_max=32, workers=1)
        smoothed = ndimage.gaussian_filter(plane, sigma)
        return np.stack([smoothed, ndimage.gaussian_laplace(plane, sigma)], -1)

    stacks, labels = sections(SEEDS[0], arguments)
    is_true = tifffile.imread(arguments.work / "vnc_truth.tif").ravel() == 2
    for sigma, name in itertools.product((0.7, 1.0, 1.6, "all"), ("raw", "deconvolved")):
        began = time.process_time()
        table = np.stack([features(plane, sigma) for plane in stacks[name]])
        forest = RandomForestClassifier(
            30 if sigma == "all" else 10,
            min_samples_leaf=20 if sigma == "all" else 200,
            max_samples=30_000,
            class_weight="balanced",
            random_state=0,
        ).fit(table[labels > 0], labels[labels > 0])
        scored = table[SCORED]
        chances = forest.predict_proba(scored.reshape(-1, scored.shape[-1]))[:, 1]
        row = {"data": name, "sigma": sigma, "cpu_seconds": time.process_time() - began}
        # The full bank is our peer, so it gets its best threshold, which only the truth can tell.
        levels = np.arange(0.3, 0.95, 0.05) if sigma == "all" else [0.5]
        level = max(levels, key=lambda at: f1_score(is_true, chances > at))
        mask = (1 + (chances > level)).astype(np.uint8).reshape(scored.shape[:-1])
        yield row | mask_figures(mask, arguments)


def training(arguments):
    """The whole command with its defaults, and what they find."""
    stem, work = scenes.write_scene(SEEDS[0], arguments.work, arguments.data), arguments.work
    given = f"--input {stem}_raw.mrc --labels {stem}_picks.star --radius {scenes.RADIUS}"
    clock = command(f"segment {given} --output {work}/default_3d/found.mrc", arguments)
    found = {role: work / f"default_3d/found_{role}.star" for role in ("particles", "candidates")}
    yield {"axes": 3, **clock, **detections(stem, f"{stem}_raw.mrc", found, work / "default_3d")}
    sections(SEEDS[0], arguments)
    given = f"--input {work}/vnc_raw.tif --labels {work}/vnc_labels.tif"
    clock = command(f"segment {given} --output {work}/default_2d/found.tif", arguments)
    mask = tifffile.imread(work / "default_2d/found.tif")
    yield {"axes": 2, **clock, **mask_figures(mask[SCORED], arguments)}


def enlarged(source, path, shape):
    """Mirror a volume out to a shape, on disk."""
    volume = mrcfile.read(source)
    pads = [(0, max(0, new - old)) for new, old in zip(shape, volume.shape)]
    with mrcfile.new_mmap(path, shape, 2, overwrite=True) as file:
        file.voxel_size = scenes.VOXEL_ANGSTROM
        for plane, z in zip(file.data, np.pad(range(len(volume)), pads[0], "reflect")):
            plane[:] = np.pad(volume[z], pads[1:], "reflect")
    return path


def prediction(arguments):
    """Both commands in turn, as the better of two runs. `training` has made the segmenter."""
    stem, work = scenes.write_scene(SEEDS[0], arguments.work, arguments.data), arguments.work
    even, odd, raw = (
        enlarged(f"{stem}_{role}.mrc", work / f"large_{role}.mrc", LARGE)
        for role in ("even", "odd", "raw")
    )
    denoiser = work / "brief.safetensors"
    emrestore.train(f"{stem}_even.mrc", f"{stem}_odd.mrc", denoiser, steps=20, overwrite=True)
    lines = {
        "denoise": f"--even {even} --odd {odd} --model {denoiser}",
        "segment": f"--input {raw} --model {work}/default_3d/found_model.safetensors",
    }
    for name, line in lines.items():
        runs = [command(f"{name} {line} --output {work}/{name}_{n}.mrc", arguments) for n in "ab"]
        yield {"command": name, **min(runs, key=lambda run: run["seconds"])}
    for path in (even, odd, raw, *work.glob("denoise_?*.*"), *work.glob("segment_?*.*")):
        path.unlink()


def memory(arguments):
    """The darker half of a tomogram is one component, which runs through every tile."""
    stem, work = scenes.write_scene(SEEDS[0], arguments.work, arguments.data), arguments.work
    volume = ndimage.gaussian_filter(mrcfile.read(f"{stem}_truth.mrc"), 2)
    labels = 1 + (volume < np.median(volume))
    model = emrestore.segment_image(volume, labels, volume=True, steps=100, device="cpu").model
    emrestore.save_model(model, work / "dark.safetensors", overwrite=True)
    mrcfile.write(work / "smooth.mrc", volume, overwrite=True)
    shape = tuple(2 * side for side in LARGE)
    huge = enlarged(work / "smooth.mrc", work / "huge.mrc", shape)
    given = f"--input {huge} --model {work}/dark.safetensors --output {work}/huge"
    peak = command(f"segment {given}", arguments)["peak_gb"]
    sizes = read_star(work / "huge/huge_candidates.star")[0].on(None, None).sizes
    yield {"shape": shape, "peak_gb": peak, "largest_component_voxels": int(sizes.max())}
    for path in (huge, *(work / "huge").iterdir()):
        path.unlink()


def main():
    every = (nad, ribosomes, mitochondria, forests, training, prediction, memory)
    stages = {stage.__name__: stage for stage in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--columns", nargs="+", default=[*COLUMNS, "many"])
    parser.add_argument("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    logging.getLogger("emrestore").addFilter(lambda record: record.levelno > logging.INFO)
    for stage in arguments.stages:
        rows = []
        for row in stages[stage](arguments):
            rows.append(
                {k: round(float(v), 3) if isinstance(v, float) else v for k, v in row.items()}
            )
            print(rows[-1], flush=True)
        measures.store("segmentation", measures.load("segmentation") | {stage: rows})


if __name__ == "__main__":
    main()
