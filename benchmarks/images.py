"""Noise2Void and SEM-CARE, beside CAREamics, BM3D and non-local means.

Training is clocked by the process's own CPU time on one thread, ours and CAREamics' alike.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import types
from functools import partial
from pathlib import Path

import image_scenes
import measures
import numpy as np
import tifffile
import torch
from image_scenes import scores
from skimage.restoration import denoise_nl_means

import emrestore
from emrestore.learning import training
from emrestore.simulation.sem import add_noise

HERE = Path(__file__).parent
VNC_NOISE = {"sigma": 15, "alpha": 6, "correlation": 0.45}


def trained(images, seconds, **options):
    """Give a model, and the CPU time of all its training, the noise measurement included."""
    began = time.process_time()
    model = emrestore.train_images(images, train_seconds=seconds, device="cpu", **options)
    cost = {"cpu_seconds": round(time.process_time() - began), "steps": model.info.curve[-1][0]}
    return model, cost | {"training": model.info.noise["training"]}


def restored(model, images):
    return [emrestore.denoise_image(image, model=model, device="cpu").image for image in images]


def on_bsd(arguments, seconds, keep=None, **options):
    train, noisy, clean = image_scenes.bsd(arguments.data)
    model, cost = trained(train, seconds, **options)
    if keep:
        emrestore.save_model(model, arguments.work / keep, overwrite=True)
    sd = round(model.info.noise["sd"], 2)
    return scores(restored(model, noisy), clean) | cost | {"estimated_sigma": sd}


def bsd(arguments):
    return on_bsd(arguments, 1780)


def quick(arguments):
    return on_bsd(arguments, 30, keep="quick.safetensors")


def schemes(arguments):
    masking = {name: {"masking": name} for name in ("ups", "gf", "gps", "median")}
    masking |= {"g": {"masking": "g", "masking_radius": 5}, "posterior": {"blind_spot": "pixel"}}
    return {name: on_bsd(arguments, 25, **options) for name, options in masking.items()}


def careamics(arguments):
    train, noisy, clean = image_scenes.bsd(arguments.data)
    folder = arguments.work / "careamics"
    if not (folder / "restored.npz").exists():
        np.save(arguments.work / "train.npy", train)
        np.savez(arguments.work / "test.npz", *noisy)
        command = [arguments.peer_python, HERE / "careamics_driver.py", "train"]
        command += [arguments.work / "train.npy", folder, "--score", arguments.work / "test.npz"]
        subprocess.run([*command, "--seconds", "1800"], check=True)
    record = json.loads((folder / "record.json").read_text())
    return scores(np.load(folder / "restored.npz").values(), clean) | record | {"cpu_seconds": 1800}


def bm3d(arguments, kernel, image, strength):
    """Run BM3D, for white noise of unit variance that was filtered by `kernel`."""
    path = arguments.work / "bm3d.npz"
    np.savez(path, image=image, kernel=strength * np.asarray(kernel))
    subprocess.run([arguments.peer_python, HERE / "bm3d_driver.py", path], check=True)
    return np.load(path)["result"]


def nl_means(sd, image, strength):
    return denoise_nl_means(image.astype(float), 5, 10, strength * sd, sigma=sd)


def at_its_best(denoise, strengths, tuning, noisy, clean):
    """Choose a filter's strength on a crop of a training pair, and score it on the test images."""
    crop, truth = (image[256:448, 256:448] for image in tuning)
    best = max(strengths, key=lambda one: scores([denoise(crop, one)], [truth])["psnr_db"])
    return scores([denoise(image, best) for image in noisy], clean) | {"strength": best}


def vnc(arguments):
    """Train on six sections, and score the middles of two others."""
    clean, rng = np.load(arguments.data / "sem/vnc_sstem.npz")["raw"], np.random.default_rng(3)
    sigma, alpha, correlation = VNC_NOISE.values()
    fast = [add_noise(image, sigma, alpha, correlation, rng) for image in clean]
    slow = [add_noise(image, sigma / 5, alpha / 25, 0, rng) for image in clean[:6]]
    noisy, truth = ([image[192:576, 192:576] for image in images[8:]] for images in (fast, clean))
    results = {"noise": VNC_NOISE, "input": scores(noisy, truth)}

    def informed(image, strength):
        """BM3D that is told the true noise: its spectrum, and its variance at each level."""
        even = 2 / alpha * np.sqrt(np.maximum(0, sigma**2 + alpha * image))
        kernel = [np.sqrt(1 - correlation**2) * correlation ** np.arange(12)]
        return alpha * (bm3d(arguments, kernel, even, strength) ** 2 + 1) / 4 - sigma**2 / alpha

    score = partial(at_its_best, tuning=(fast[0], clean[0]), noisy=noisy, clean=truth)
    white = partial(bm3d, arguments, [[np.std(fast[0] - clean[0])]])
    results["bm3d"] = score(white, (0.9, 1.05, 1.2, 1.35))
    results["bm3d_told_the_noise"] = score(informed, (0.55, 0.7, 0.85, 1.0))
    for name, options in {
        "default": {},
        "plain": {"masking": "ups"},
        "care": {"target": slow},
    }.items():
        model, cost = trained(fast[:6], 60, **options)
        results[name] = scores(restored(model, noisy), truth) | cost
    return results


def emdiffuse(arguments):
    """Train, or tune, on one pair and score on the other."""
    pairs = np.load(arguments.data / "sem/emdiffuse_pairs.npz")
    fast, slow, results = pairs["noisy"].astype(np.float32), pairs["reference"], {}
    for train, test in ((0, 1), (1, 0)):
        noisy, truth, noise = [fast[test]], [slow[test]], fast[train] - slow[train]
        model, cost = trained(fast[train], 30, target=slow[train])
        # The filter that gives white noise the spectrum of the training pair's difference.
        blocks = (noise - noise.mean()).reshape(48, 16, 48, 16).swapaxes(1, 2)
        amplitude = np.sqrt(np.mean(np.abs(np.fft.fft2(blocks, norm="ortho")) ** 2, (0, 1)))
        kernel = np.fft.fftshift(np.fft.ifft2(amplitude).real)
        score = partial(at_its_best, tuning=(fast[train], slow[train]), noisy=noisy, clean=truth)
        results[f"scored_on_{test}"] = {
            "input": scores(noisy, truth),
            "care": scores(restored(model, noisy), truth) | cost,
            "nl_means": score(partial(nl_means, noise.std()), (0.3, 0.45, 0.6, 0.8, 1.0, 1.3)),
            "bm3d": score(partial(bm3d, arguments, kernel), (0.55, 0.7, 0.85, 1.0)),
        }
    return results


def write_noise(path, shape):
    """Write a TIFF file of 16-bit noise, without holding it in memory."""
    rng, file = np.random.default_rng(0), tifffile.memmap(path, shape=shape, dtype=np.uint16)
    for row in file.reshape(-1, shape[-1]):
        row[:] = rng.normal(1000, 25, shape[-1])
    file.flush()
    return path


def predict(arguments, path):
    output = arguments.work / "predicted.tif"
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "emrestore", "denoise", "--input", path, "--output", output]
    command += ["--model", arguments.work / "quick.safetensors", "--overwrite", "--device", "cpu"]
    return measures.timed(command, arguments.cores)


def prediction(arguments):
    """The whole command on a 4096² image, by the wall clock. It needs `quick` and `careamics`."""
    path = write_noise(arguments.work / "4096.tif", (4096, 4096))
    command = [arguments.peer_python, HERE / "careamics_driver.py", "predict", path]
    results = {"cores": len(arguments.cores), "emrestore": predict(arguments, path)}
    for tile in (512, 1024):
        theirs = [*command, arguments.work / "careamics", "--tile", tile]
        results[f"careamics_tile_{tile}"] = measures.timed(theirs, arguments.cores)
    return results


def memory(arguments):
    results = {}
    for shape in ((20_000, 20_000), (40, 192, 192), (1000, 192, 192)):
        path = write_noise(arguments.work / "large.tif", shape)
        results["x".join(map(str, shape))] = {"peak_gb": predict(arguments, path)["peak_gb"]}
        path.unlink()
    return results


def main():
    parts = (bsd, quick, careamics, schemes, vnc, emdiffuse, prediction, memory)
    parts = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=os.environ.get("EMRESTORE_TEST_DATA"))
    parser.add_argument("--peer-python", help="a Python that has careamics and bm3d")
    parser.add_argument("--cores", type=int, nargs="+", default=[0, 1], help="for prediction")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    training.time = types.SimpleNamespace(monotonic=time.process_time)
    for name in arguments.parts:
        result = parts[name](arguments)
        print(name, json.dumps(result, indent=1), flush=True)
        measures.store("images", measures.load("images") | {name: result})


if __name__ == "__main__":
    main()
