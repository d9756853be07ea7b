"""SEM: the PSF and the noise against truth, and restoration against scikit-image.

    python benchmarks/sem.py psf noise deconvolution denoising speed stack memory --data FOLDER

FOLDER holds `sem/vnc_sstem.npz` and `sem/emdiffuse_pairs.npz`. The filters' constants were fitted
on the first image of each, and the last ones are scored here.
"""

import argparse
import itertools
import logging
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import measures
import numpy as np
import tifffile
from scipy import ndimage, optimize
from skimage import metrics, restoration

import emrestore
from emrestore.sem.blur import APERTURE_VARIANCE, Blur, blurred
from emrestore.sem.noise import estimate_noise
from emrestore.sem.registration import frequencies
from emrestore.sem.repeats import Repeats
from emrestore.simulation.sem import add_noise, cross_target, scan_target

# sigma, alpha and the correlation along the scan line, for levels of 0 to 255.
NOISES = {"low": (3, 0.1, 0.3), "medium": (8, 0.7, 0.45), "high": (15, 2, 0.6)}
CROP, PAD = np.s_[200:584, 200:584], 32
psnr = partial(metrics.peak_signal_noise_ratio, data_range=255)
ssim = partial(metrics.structural_similarity, data_range=255)
restore = partial(emrestore.deconvolve_image, device="cpu")


def tissues(data):
    return {
        "nerve cord": np.load(data / "sem/vnc_sstem.npz")["raw"][-1].astype(float),
        "brain": np.load(data / "sem/emdiffuse_pairs.npz")["reference"][-1].astype(float),
    }


def scanned(clean, sigma, noise, rng):
    view = next(blurred(clean, Blur.round(sigma))).astype(float)
    return view, add_noise(view, *NOISES[noise], rng).astype(float)


def psf(_data):
    rng = np.random.default_rng(1)
    for angles, texture in (((0,), 0), ((17,), 0.2), ((10, 40, 70), 0.1)):
        target = cross_target((768, 1024), angles, texture, rng)
        for sigma, airy in itertools.product((0.8, 1.5, 2.5, 4), (False, True)):
            drifts = [(0, 0), *rng.uniform(-3, 3, (3, 2))]
            views = scan_target(target, Blur.round(sigma), airy, drifts)[1]
            truth = np.sqrt(sigma**2 - airy * APERTURE_VARIANCE)
            for count in (1, 4):
                scans = [add_noise(view, *NOISES["medium"], rng) for view in views[:count]]
                found = Repeats(["scan"] * count, scans).psf()
                width = found.airy if airy else found.gaussian
                yield {
                    "angles": angles,
                    "texture": texture,
                    "sigma": sigma,
                    "model": "airy" if airy else "gaussian",
                    "scans": count,
                    "miss_percent": 100 * (width.sigma / truth - 1),
                    "uncertainty_percent": 100 * width.error / truth,
                }


def noise(data):
    rng = np.random.default_rng(2)
    for (name, clean), sigma, level in itertools.product(tissues(data).items(), (1, 2), NOISES):
        view = scanned(clean, sigma, level, rng)[0]
        (at_zero, alpha, correlation), levels = NOISES[level], np.percentile(view, (1, 50, 99))
        for count, clipped in itertools.product((1, 2), (False, True)):
            scans = [add_noise(view, *NOISES[level], rng) for _ in range(count)]
            if clipped:
                scans = [scan.clip(*np.percentile(scans[0], (5, 90))) for scan in scans]
            model = Repeats(["scan"] * 2, scans).noise if count > 1 else estimate_noise(scans)
            ratios = np.sqrt(model.variance(levels) / (at_zero**2 + alpha * levels))
            yield {
                "image": name,
                "sigma": sigma,
                "noise": level,
                "scans": count,
                "clipped": clipped,
                "sd_miss_percent": 100 * np.abs(ratios - 1).max(),
                "correlation_miss": model.along[0] - correlation,
            }


def tried(truth, results):
    """Try settings until both scores have passed their best."""
    scores = []
    for result in results:
        scores.append((psnr(truth, result), ssim(truth, result)))
        if np.argmax(scores, 0).max() < len(scores) - 3:
            break
    return scores


def best(scores):
    """Give the best PSNR, the SSIM at that setting, and the best SSIM at any."""
    return [round(float(score), 4) for score in (*max(scores), np.max(scores, 0)[1])]


def peers(truth, scan, sigma, pad):
    kernel = ndimage.gaussian_filter(np.pad([[1.0]], 4 * sigma), sigma)
    padded = np.pad(scan, pad, "symmetric")
    inner = tuple(slice(pad, pad + size) for size in scan.shape)
    # Beside its default, the Laplacian, Wiener's filter may penalise the gradient.
    ky, kx = frequencies(padded.shape)
    gradient = np.sqrt(4 - 2 * np.cos(ky) - 2 * np.cos(kx)).astype(complex)
    wieners = (
        (
            restoration.wiener(padded, kernel, balance, penalty, clip=False)[inner]
            for balance in np.logspace(2, -3.5, 34)
        )
        for penalty in (None, gradient)
    )
    lucy = (
        restoration.richardson_lucy(padded.clip(1), kernel, steps, clip=False)[inner]
        for steps in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
    )
    return best([s for one in wieners for s in tried(truth, one)]), best(tried(truth, lucy))


def deconvolution(data):
    rng = np.random.default_rng(3)
    for (name, clean), sigma, level in itertools.product(tissues(data).items(), (1, 2, 3), NOISES):
        truth, scan = clean[CROP], scanned(clean, sigma, level, rng)[1][CROP]
        ours = {
            "input": scan,
            "nlms_scd": restore(scan, sigma=sigma).astype(float),
            "nlms_sc": restore(scan, method="nlms-sc").astype(float),
        }
        scores = {key: best(tried(truth, [image]))[:2] for key, image in ours.items()}
        scores["wiener"], scores["lucy"] = peers(truth, scan, sigma, 0)
        scores["wiener_padded"], scores["lucy_padded"] = peers(truth, scan, sigma, PAD)
        yield {"image": name, "sigma": sigma, "noise": level, **scores}


def best_means(view, scan):
    def loss(point, patch, reach):
        h, sigma = np.abs(point) * (scan - view).std()
        return -psnr(view, restoration.denoise_nl_means(scan, patch, reach, h, sigma=sigma))

    options = {"maxfev": 20, "initial_simplex": [(0.8, 0.6), (1.1, 0.6), (0.8, 0.9)]}
    windows = (3, 1), (3, 2), (3, 4), (5, 1), (5, 2), (5, 3), (5, 5), (7, 3), (9, 5)
    return -min(
        optimize.minimize(loss, (0.8, 0.6), window, "Nelder-Mead", options=options).fun
        for window in windows
    )


def denoising(data):
    rng = np.random.default_rng(4)
    for (name, clean), sigma, level in itertools.product(tissues(data).items(), (0, 1, 2), NOISES):
        view, scan = (image[CROP] for image in scanned(clean, sigma, level, rng))
        yield {
            "image": name,
            "sigma": sigma,
            "noise": level,
            "input": psnr(view, scan),
            "nlms_sc": psnr(view, restore(scan, method="nlms-sc").astype(float)),
            "scikit_image": best_means(view, scan),
        }


def large_view(data, side, sigma=1.5):
    view = next(blurred(tissues(data)["nerve cord"], Blur.round(sigma)))
    return np.pad(view, (0, side), "symmetric")[:side, :side]


def as_bytes(view, rng):
    return add_noise(view, *NOISES["medium"], rng).round().clip(0, 255).astype(np.uint8)


def speed(data):
    """Ours includes measuring the noise and choosing the strength, which the peer is told."""
    import torch

    def seconds(function):
        times = []
        for _ in range(3):
            began = time.perf_counter()
            function()
            times.append(time.perf_counter() - began)
        return min(times)

    for side, patch in ((512, 5), (1188, 5), (1188, 9), (2048, 5)):
        scan = as_bytes(large_view(data, side), np.random.default_rng(5)).astype(np.float32)
        peer = seconds(partial(restoration.denoise_nl_means, scan, patch, 5, 10, sigma=13))
        for threads in (1, 2):
            torch.set_num_threads(threads)
            ours = seconds(partial(restore, scan, method="nlms-sc", patch=patch))
            times = {"seconds": ours, "scikit_image_seconds": peer, "ratio": peer / ours}
            yield {"side": side, "patch": patch, "threads": threads, **times}


def timed_command(planes, shape, sigma, cores):
    with tempfile.TemporaryDirectory() as folder:
        tifffile.imwrite(f"{folder}/scan.tif", planes, shape=shape, dtype=np.uint8)
        words = (
            f"deconvolve --input {folder}/scan.tif --output {folder} --device cpu --sigma {sigma}"
        )
        cores = sorted(os.sched_getaffinity(0))[:cores]
        found = measures.timed([sys.executable, "-m", "emrestore", *words.split()], cores)
    return {"shape": shape, "sigma": sigma, "cores": len(cores), **found}


def stack(data):
    view, rng = large_view(data, 1188), np.random.default_rng(6)
    yield timed_command((as_bytes(view, rng) for _ in range(89)), (89, 1188, 1188), 1.5, 2)


def memory(data):
    """A wide PSF needs the largest tiles. The times are not those of an idle machine."""
    for side, sigma in ((8192, 1.5), (3072, 12)):
        scan = as_bytes(large_view(data, side, sigma), np.random.default_rng(7))
        found = timed_command(scan, scan.shape, sigma, 1)
        yield {key: value for key, value in found.items() if key != "seconds"}


def main():
    stages = {f.__name__: f for f in (psf, noise, deconvolution, denoising, speed, stack, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    logging.getLogger("emrestore").addFilter(lambda record: record.levelno > logging.INFO)
    for stage in arguments.stages:
        rows = []
        for row in stages[stage](arguments.data):
            rows.append(
                {k: round(float(v), 3) if isinstance(v, float) else v for k, v in row.items()}
            )
            print(*rows[-1].values(), flush=True)
        measures.store("sem", measures.load("sem") | {stage: rows})


if __name__ == "__main__":
    main()
