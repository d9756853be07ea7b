"""SEM scenes: the cross target, and the image model of Roels et al. (2016), equation 1."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, signal

from emrestore.contract.volumes import Shape
from emrestore.sem.blur import APERTURE_VARIANCE, Blur, blurred
from emrestore.sem.registration import Image

DARK, BRIGHT = 60.0, 180.0
_FINE = 4


def cross_target(
    shape: Shape, angles_deg: Sequence[float], texture: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Mill dark crosses in a bright sample, on a grid `_FINE` times as fine as the pixels.

    The crosses take the angles in turn. Patches that cover a third of the sample are rough, with a
    standard deviation of `texture` times the contrast.
    """
    counts = [max(1, size // 240) for size in shape]
    cell = min(size / count for size, count in zip(shape, counts))
    target = np.full([size * _FINE for size in shape], BRIGHT, np.float32)
    for index, place in enumerate(np.ndindex(*counts)):
        angle = math.radians(angles_deg[index % len(angles_deg)])
        box = tuple(
            slice(at * size // count, (at + 1) * size // count)
            for at, size, count in zip(place, target.shape, counts)
        )
        y, x = (
            np.arange(size, dtype=np.float32) - size / 2 + rng.uniform(-_FINE, _FINE)
            for size in target[box].shape
        )
        u = np.abs(x * math.cos(angle) + y[:, None] * math.sin(angle))
        v = np.abs(y[:, None] * math.cos(angle) - x * math.sin(angle))
        length, width = 0.42 * cell * _FINE, 0.12 * cell * _FINE
        depth = np.minimum(length - np.maximum(u, v), width - np.minimum(u, v))
        target[box] -= (BRIGHT - DARK) * np.clip(depth + 0.5, 0, 1)
    if texture:
        grain, patches = (ndimage.gaussian_filter(rng.normal(size=shape), s) for s in (2, 16))
        rough = np.clip(4 * (patches - np.quantile(patches, 2 / 3)) / patches.std() + 0.5, 0, 1)
        grain *= rough * texture * (BRIGHT - DARK) / grain.std()
        target += grain.astype(np.float32).repeat(_FINE, 0).repeat(_FINE, 1)
    return target


def scan_target(
    target: Image, blur: Blur, airy: bool, drifts: Sequence[Sequence[float]] = ((0, 0),)
) -> tuple[NDArray[np.float32], list[NDArray[np.float32]]]:
    """Give a `cross_target` as sharp pixels, and as blurred ones after each `(y, x)` drift.

    `blur` includes the pixel's aperture. An Airy beam is as wide at half height as the Gaussian.
    """
    beam = [
        math.sqrt(max(0, sigma**2 - APERTURE_VARIANCE)) * _FINE
        for sigma in (blur.major, blur.minor)
    ]

    def pixels(fine: Image) -> NDArray[np.float32]:
        blocks = fine.reshape(fine.shape[0] // _FINE, _FINE, -1, _FINE)
        return np.asarray(blocks.mean((1, 3)), np.float32)

    fine_drifts = [[_FINE * distance for distance in drift] for drift in drifts]
    views = blurred(target, Blur(beam[0], beam[1], blur.angle_deg), airy, fine_drifts)
    return pixels(target), [pixels(view) for view in views]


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
