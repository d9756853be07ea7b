"""The Fourier Image Transformer's figures, through its commands.

Budgets are in steps, and times are CPU seconds of whole commands on one thread.
"""

import argparse
import os
import resource
import subprocess
import sys
from pathlib import Path

import fit_data
import mrcfile
import numpy as np
import torch
from measures import load, store, timed
from scipy import ndimage

from emrestore.bindings.imod.geometry import make_plan
from emrestore.bindings.imod.project import read_project
from emrestore.commands.views import Views
from emrestore.tomography.projection import Projector

VARIANTS = ("trec-fbp", "trec", "only-fbp", "only-conv")
# Counted from 1: every fifth view, so that the range stays whole.
WITHHELD = (3, 8, 13, 18, 24, 29, 34, 39)
LOW_PASSES = (0, 0.5, 0.75, 1, 1.5, 2, 3, 4)


def words(command, **options):
    flags = [(f"--{name.replace('_', '-')}", value) for name, value in options.items()]
    given = [
        str(word) for flag, value in flags for word in ([flag] if value is True else [flag, value])
    ]
    return [
        sys.executable,
        "-m",
        "emrestore",
        *command.split(),
        *given,
        "--overwrite",
        "--device",
        "cpu",
    ]


def cpu_seconds(command, **options):
    """Run a command afresh, and give its CPU time."""
    Path(options["output"]).unlink(missing_ok=True)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(words(command, **options), check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, 1)


def stack(path, images):
    mrcfile.write(path, np.ascontiguousarray(images, np.float32), overwrite=True)
    return path


def sparse_views(work, references, truths, level, angles, runs):
    """Train on some images and reconstruct others, which are the rows of one tilt series."""
    sinograms, side = fit_data.project(truths, angles), truths.shape[1]
    np.savetxt(work / "series.tlt", angles)
    # IMOD's centre is half a voxel off in x and z for an odd size. The shift brings it back.
    series = stack(work / "series.mrc", sinograms.transpose(1, 0, 2))
    (work / "tilt.com").write_text(
        f"$tilt -StandardInput\nInputProjections {series.name}\nOutputFile none.mrc\n"
        f"TILTFILE series.tlt\nTHICKNESS {side}\nSHIFT 0.5 0.5\nAdjustOrigin\n"
    )
    given = {"input": stack(work / "references.mrcs", references), "angles": work / "series.tlt"}
    results = {
        "fbp": {"db": fit_data.psnr(fit_data.back_project(sinograms, angles), truths, level)}
    }
    for name, options in runs.items():
        model, output = work / f"{name}.safetensors", work / f"{name}.mrc"
        seconds = cpu_seconds("fit train", **given, kind="images", output=model, **options)
        applying = cpu_seconds("fit reconstruct", input=work, model=model, output=output)
        db = fit_data.psnr(mrcfile.read(output).transpose(1, 0, 2), truths, level)
        results[name] = {"db": db, **options, "train_s": seconds, "reconstruct_s": applying}
        print(name, results[name], flush=True)
    return results


def mnist(work, data):
    (train, _, test), level = fit_data.mnist(data)
    return sparse_views(
        work, train, test, level, fit_data.MNIST_ANGLES, {"default": {"steps": 1500}}
    )


def variants(work, data):
    (train, _, test), level = fit_data.mnist(data)
    runs = {variant: {"variant": variant, "steps": 400} for variant in VARIANTS}
    return sparse_views(work, train, test, level, fit_data.MNIST_ANGLES, runs)


def chest(work, data):
    (train, test), level = fit_data.chest(data)
    runs = {"default": {"steps": 400}}
    return sparse_views(work, train, test, level, fit_data.CT_ANGLES, runs)


def super_resolution(work, data):
    with np.load(data / "benchmarks/mnist.npz") as file:
        train, truths = (file[f"{part}_images"][:, 1:, 1:] for part in ("train", "test"))
    radii = np.hypot(*np.ix_(*[np.fft.fftfreq(27, 1 / 27)] * 2))
    low = np.fft.ifft2(np.fft.fft2(truths) * (radii < 4.5)).real
    model, output = work / "sres.safetensors", work / "result.mrc"
    given = {"input": stack(work / "references.mrcs", train[:55_000]), "kind": "images"}
    seconds = cpu_seconds("fit train", **given, super_resolution=True, steps=1000, output=model)
    given = {"input": stack(work / "low.mrcs", low), "factor": 1, "rings": 5}
    applying = cpu_seconds("fit upsample", **given, model=model, output=output)
    result, true = mrcfile.read(output), np.fft.fft2(truths)
    ours, frc = np.fft.fft2(result), []
    for ring in (radii.round() == radius for radius in range(5, 14)):
        a, b = ours[:, ring], true[:, ring]
        norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        frc.append(round(float(np.mean((a * b.conj()).real.sum(1) / norms)), 3))
    psnr = [
        np.mean(10 * np.log10(255**2 / ((x - truths) ** 2).mean((1, 2)))) for x in (low, result)
    ]
    figures = {"low_pass_db": float(psnr[0]), "db": float(psnr[1]), "frc_rings_5_to_13": frc}
    return figures | {"steps": 1000, "train_s": seconds, "upsample_s": applying}


def withheld_fit(volume, geometry, measured):
    """Correlate reprojections with images where rays cross the whole slab, at each low-pass."""
    projector = Projector(geometry)
    lengths = projector.project(torch.ones(volume.shape))[:, 0].numpy()
    inside = (
        lengths
        > 0.9 * np.median(lengths[:, lengths.shape[1] // 3 : -lengths.shape[1] // 3], 1)[:, None]
    )
    rows, fits = slice(volume.shape[1] // 8, -volume.shape[1] // 8), {}
    # Without its mean, the volume's own outline casts no shadow.
    images = projector.project(torch.from_numpy(volume - volume.mean())).numpy()
    for sigma in LOW_PASSES:
        smooth = ndimage.gaussian_filter(images, (0, sigma, sigma))
        pairs = (
            (a[rows, keep].ravel(), b[rows, keep].ravel())
            for a, b, keep in zip(smooth, measured, inside)
        )
        fits[sigma] = round(float(np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs])), 4)
    return fits


def real(work, data):
    project, model = data / "cryoet/empiar10499", work / "cells.safetensors"
    series, views = read_project(project / "tilt.com"), np.array(WITHHELD) - 1
    np.savetxt(work / "kept.tlt", np.delete(series.reconstruction.angles_deg, views))
    results = {"steps": 400}
    results["train_s"] = cpu_seconds("fit train", angles=work / "kept.tlt", steps=400, output=model)
    given = {"input": project, "bin": 2, "exclude": ",".join(map(str, WITHHELD))}
    (work / "fit.mrc").unlink(missing_ok=True)
    results |= timed(
        words("fit reconstruct", **given, model=model, output=work / "fit.mrc"), [0, 1]
    )
    cpu_seconds("reconstruct", **given, filter="ramp", output=work / "wbp.mrc")
    plan = make_plan(series, 2)
    with Views(series, torch.device("cpu")).aligned(plan, "none", ["full"], work / "a") as stacks:
        measured = np.array(stacks["full"][(slice(None),)][views])
    geometry = type(plan.geometry)(
        plan.geometry.shape, plan.geometry.image_shape, plan.geometry.matrices[:, :, views]
    )
    return results | {
        n: withheld_fit(mrcfile.read(work / f"{n}.mrc"), geometry, measured) for n in ("wbp", "fit")
    }


def main():
    cases = {case.__name__: case for case in (mnist, variants, chest, super_resolution, real)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_args()
    for name in arguments.cases:
        (work := arguments.work / name).mkdir(parents=True, exist_ok=True)
        result = cases[name](work, arguments.data)
        print(name, result, flush=True)
        store("fit", load("fit") | {name: result})


if __name__ == "__main__":
    main()
