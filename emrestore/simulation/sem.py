"""SEM scenes: the cross target, and the image model of Roels et al. (2016), equation 1."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import signal

Image = NDArray[Any]


def add_noise(
    clean: Image, sigma: float, alpha: float, correlation: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Add noise of variance `sigma² + alpha * clean`, correlated along x.

    A detector that forgets exponentially gives a correlation of `correlation ** lag`.
    """
    white = rng.standard_normal(clean.shape)
    gain = math.sqrt(1 - correlation**2)
    white[..., 0] /= gain
    noise = signal.lfilter([gain], [1, -correlation], white)
    deviation = np.sqrt(np.maximum(0, sigma**2 + alpha * clean.astype(np.float32)))
    return np.asarray(clean + deviation * noise, np.float32)
