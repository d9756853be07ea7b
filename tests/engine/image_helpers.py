"""Images with a known truth, for the tests of Noise2Void and CARE."""

import functools

import numpy as np
from scipy import ndimage

from emrestore.simulation.sem import add_noise

SIGMA = 20.0
#: Enough training to run, for tests that do not look at its quality.
BRIEFLY = {"steps": 3, "patch": 32, "batch": 2, "device": "cpu"}


@functools.cache
def tissue(shape=(192, 192), seed=0):
    """Bright and dark cells with membranes between them. It is shared, so it is read-only."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 5)
    field /= field.std()
    image = (120 + 30 * np.tanh(4 * field) - 60 * np.exp(-((4 * field) ** 2))).astype(np.float32)
    image.flags.writeable = False
    return image


def noisy(clean, seed=0, correlation=0.0, sigma=SIGMA, alpha=0.0):
    return add_noise(clean, sigma, alpha, correlation, np.random.default_rng([7, seed]))


def gain_db(result, before, truth):
    return 10 * np.log10(np.mean((before - truth) ** 2) / np.mean((result - truth) ** 2))
