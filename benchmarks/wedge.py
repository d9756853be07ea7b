"""Filling the missing wedge, beside the results of other programs.

One model learns from the three training pairs, and is scored on the three test pairs. Budgets are
in steps, and times are CPU seconds of whole commands on one thread. A peer's results are scored
from files named PEER_MINUTES_SCENE.mrc in --peer-results.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import mrcfile
import numpy as np
import scenes
import wedge_scores
from fit import cpu_seconds, words
from measures import load, store, timed

import emrestore
from emrestore.commands.series import find_series
from emrestore.commands.withheld import Withheld
from emrestore.contract.jobs import read_record
from emrestore.contract.options.denoising import DewedgeOptions
from emrestore.contract.pairing import PairPaths

SCENES = ("vesicles", "crowded", "filaments")
SHORT_STEPS, REAL_STEPS, SCRATCH = 850, 1200, {"from_scratch": True}
RUNS = {
    "short": ("dewedge", SHORT_STEPS, {}),
    "long": ("dewedge", 7000, {}),
    "denoise_short": ("denoise", 2800, {}),
    "scratch_long": ("dewedge", 5800, SCRATCH),
    "scratch_denoise_long": ("denoise", 14000, SCRATCH),
}


def train(command, name, steps, work, **options):
    shutil.rmtree(work / name, ignore_errors=True)
    halves = dict.fromkeys(("even", "odd"), work / "train")
    given = {"steps": steps, "stage": "model", "allow_other_voxel_size": True, **options}
    return {"steps": steps, "train_s": cpu_seconds(command, **halves, **given, output=work / name)}


def scores(command, name, work, truth="object_ctf", **options):
    figures = {}
    for scene in SCENES:
        given = {half: work / f"{scene}_test_{half}.mrc" for half in ("even", "odd")} | options
        if truth == "object":
            given["defocus_um"] = scenes.SIMULATED[scene]["defocus"]
        output, model = work / name / f"{scene}_{truth}.mrc", work / name / "model.safetensors"
        seconds = cpu_seconds(
            command, **given, model=model, allow_other_voxel_size=True, output=output
        )
        figures[scene] = score(mrcfile.read(output), scene, work, truth) | {"predict_s": seconds}
    return figures


def score(volume, scene, work, truth="object_ctf"):
    return wedge_scores.correlations(volume, mrcfile.read(work / f"{scene}_test_{truth}.mrc"))


def restored(name, command, steps, start, arguments):
    work = arguments.work
    angles = {"angles": work / "angles.tlt"} if command == "dewedge" else {}
    training = train(command, name, steps, work, **angles, **start)
    return training | scores(command, name, work, **angles)


def ctf(arguments):
    """Score against the object itself. It needs the model of `short`."""
    work, angles = arguments.work, {"angles": arguments.work / "angles.tlt"}
    training = train("dewedge", "ctf", SHORT_STEPS, work, defocus_file=work / "train", **angles)
    plain = {s: mrcfile.read(work / f"short/{s}_object_ctf.mrc") for s in SCENES}
    return training | {
        "none": {s: score(volume, s, work, "object") for s, volume in plain.items()},
        "filter": scores("dewedge", "short", work, "object", **angles),
        "loss": scores("dewedge", "ctf", work, "object", **angles),
    }


def peers(arguments):
    work, figures = arguments.work, {"input": {}}
    for scene in SCENES:
        mean = sum(mrcfile.read(work / f"{scene}_test_{half}.mrc") for half in ("even", "odd"))
        figures["input"][scene] = score(mean, scene, work)
        for path in sorted(arguments.peer_results.glob(f"*_{scene}.mrc")):
            run = path.stem.removesuffix(f"_{scene}")
            figures.setdefault(run, {})[scene] = score(mrcfile.read(path), scene, work)
    return figures


def artefacts(arguments):
    """Look for what filling must not do, with the models of `long` and `denoise_short`."""
    work, given = arguments.work, {"voxel_size_angstrom": 12.0, "trust_halves": True}

    def results(even, odd):
        models = {name: work / name / "model.safetensors" for name in ("denoise_short", "long")}
        return {
            "input": (even + odd) / 2,
            "denoise": emrestore.denoise_arrays(
                even, odd, model=models["denoise_short"], **given
            ).volume,
            "dewedge": emrestore.dewedge_arrays(
                even, odd, (-60, 60), model=models["long"], **given
            ).volume,
        }

    even, odd = (mrcfile.read(work / f"vesicles_train_{h}.mrc") for h in ("even", "odd"))
    spheres, noise = results(*wedge_scores.hollow_spheres()), np.split(even - odd, 2, axis=1)
    empty, truth = results(*noise), mrcfile.read(work / "vesicles_test_object_ctf.mrc")
    cell = mrcfile.read(work / "long/vesicles_object_ctf.mrc")
    np.savez(work / "artefacts.npz", **spheres, noise=empty["dewedge"])
    return {
        "pole_over_equator": {name: wedge_scores.poles(v) for name, v in spheres.items()},
        "noise_left": {name: float(v.std() / empty["input"].std()) for name, v in empty.items()},
        "yz_amplitude_by_direction": wedge_scores.yz_amplitudes(cell, truth),
        "stripes_over_sd": wedge_scores.stripes(cell),
    }


def real(arguments):
    """Cut the series to ±45°, and predict the views from 48° to 60°."""
    project, output = arguments.data / "cryoet/empiar10499", arguments.work / "real"
    given = {"input": project, "bin": 2, "withhold_beyond": 45, "steps": REAL_STEPS}
    shutil.rmtree(output, ignore_errors=True)
    seconds = cpu_seconds("dewedge", **given, output=output)
    withheld = read_record(output / "00254_check.result.json").figures["withheld"]
    pair = PairPaths("", *(output / f"halves/00254_{h}_rec.mrc" for h in ("even", "odd")))
    halves, denoised = {"even": pair.even, "odd": pair.odd}, output / "denoised.mrc"
    denoising = cpu_seconds("denoise", **halves, steps=3 * REAL_STEPS, output=denoised)
    options = DewedgeOptions(**given, output=output, device="cpu")
    views = Withheld(find_series([project], (), (), options)[0], pair, options)
    withheld["denoise"] = views.fits(denoised)
    withheld["denoise_best_low_pass"] = views.fits(denoised, blurred=True)
    withheld["filled_best_low_pass"] = views.fits(output / "00254_check.mrc", blurred=True)
    means = {
        name: {kind: round(float(np.mean(values)), 4) for kind, values in fits.items()}
        for name, fits in withheld.items()
        if name != "angles_deg"
    }
    return {"dewedge_s": seconds, "denoise_s": denoising, "means": means, "by_view": withheld}


def prediction(arguments):
    """Time the whole command on 192×512×512, on two cores by the wall clock."""
    work = arguments.work
    for half in ("even", "odd"):
        volume = np.tile(mrcfile.read(work / f"vesicles_test_{half}.mrc"), (2, 4, 2))
        mrcfile.write(work / f"large_{half}.mrc", volume, voxel_size=12, overwrite=True)
    given = {half: work / f"large_{half}.mrc" for half in ("even", "odd")}
    given |= {"angles": work / "angles.tlt", "model": work / "short/model.safetensors"}
    return {
        name: timed(words("dewedge", **given, **more, output=work / f"large_{name}.mrc"), [0, 1])
        for name, more in (("plain", {}), ("deconvolved", {"defocus_um": 4}))
    }


def write_scenes(work):
    (work / "train").mkdir(parents=True, exist_ok=True)
    np.savetxt(work / "angles.tlt", scenes.ANGLES_DEG)
    for scene in SCENES:
        scenes.write_scene(scene, work, Path())
        wedge_scores.write_objects(scene, work)
        nanometres = 1000 * scenes.SIMULATED[scene]["defocus"]
        (work / f"train/{scene}.defocus").write_text(f"1 41 -60 60 {nanometres}\n")
        for half in ("even", "odd"):
            if not (link := work / f"train/{scene}_{half}.mrc").exists():
                link.symlink_to(f"../{scene}_train_{half}.mrc")


def main():
    cases = {name: partial(restored, name, *run) for name, run in RUNS.items()}
    cases |= {case.__name__: case for case in (ctf, peers, artefacts, real, prediction)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--peer-results", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    write_scenes(arguments.work)
    for name in arguments.cases:
        result = cases[name](arguments)
        print(name, result, flush=True)
        store("wedge", load("wedge") | {name: result})


if __name__ == "__main__":
    main()
