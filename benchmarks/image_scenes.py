"""The images of the Noise2Void and CARE benchmarks, and their scores."""

import numpy as np
from skimage.metrics import structural_similarity

BSD_SIGMA = 25
# Settings, ours and the peer's, are chosen on the last of the training images, never on BSD68.
TUNING_IMAGES = 20


def _with_noise(images, seed):
    """Add noise that is neither rounded nor clipped, as in the published benchmark."""
    rng = np.random.default_rng(seed)
    return [(image + rng.normal(0, BSD_SIGMA, image.shape)).astype(np.float32) for image in images]


def bsd(data, tuning=False):
    """Give the noisy training images, and the noisy and clean test images."""
    clean = np.load(data / "benchmarks/bsd_train400.npz")["images"]
    noisy = _with_noise(clean, 1)
    if tuning:
        return noisy[:-TUNING_IMAGES], noisy[-TUNING_IMAGES:], list(clean[-TUNING_IMAGES:])
    test = list(np.load(data / "benchmarks/bsd68.npz").values())
    return noisy, _with_noise(test, 2), test


def scores(results, truths):
    """Give the mean PSNR, with a peak of 255, and the mean SSIM. Results are not clipped."""
    pairs = [(np.float64(result), np.float64(truth)) for result, truth in zip(results, truths)]
    psnr = [10 * np.log10(255**2 / np.mean((result - truth) ** 2)) for result, truth in pairs]
    ssim = [structural_similarity(result, truth, data_range=255) for result, truth in pairs]
    return {"psnr_db": round(np.mean(psnr), 3), "ssim": round(np.mean(ssim), 4)}
