"""Movies of a drifting specimen, as a counting camera records them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy  # Its parts load on first use, after the inputs are checked.
from numpy.typing import NDArray


def drift_path(frames: int, length_pixels: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """Give `(frame, 2)` positions about their mean: an early burst, stage drift, and some shake."""
    time = np.linspace(0, 1, frames)[:, None]
    burst, stage = (np.array([np.sin(a), np.cos(a)]) for a in rng.uniform(0, 2 * np.pi, 2))
    path = 0.6 * burst * (1 - np.exp(-time / rng.uniform(0.1, 0.4))) + 0.4 * stage * time
    path += rng.normal(0, 0.03 / np.sqrt(frames), (frames, 2)).cumsum(axis=0)
    return np.asarray(length_pixels * (path - path.mean(axis=0)))


def record_frames(
    electrons: NDArray[Any],
    drift: NDArray[np.float64],
    rng: np.random.Generator,
    sensitivity: NDArray[Any] | float = 1.0,
) -> Iterator[NDArray[np.uint16]]:
    """Count the `(y, x)` electrons expected in a frame, with the specimen at each position.

    The specimen goes on beyond the field, so nothing wraps around.
    """
    margin = int(np.abs(drift).max()) + 8
    padding = [
        (margin, scipy.fft.next_fast_len(n + 2 * margin) - n - margin) for n in electrons.shape
    ]
    canvas = np.pad(electrons.astype(np.float32), padding, "reflect")
    spectrum, field = (
        scipy.fft.rfft2(canvas),
        tuple(slice(margin, margin + n) for n in electrons.shape),
    )
    y, x = scipy.fft.fftfreq(canvas.shape[0])[:, None], scipy.fft.rfftfreq(canvas.shape[1])
    for shift in drift:
        along = [np.exp(-2j * np.pi * f * s).astype(np.complex64) for f, s in zip((y, x), shift)]
        moved = scipy.fft.irfft2(spectrum * along[0] * along[1], canvas.shape)[field]
        yield rng.poisson(moved.clip(0) * sensitivity).clip(0, 2**16 - 1).astype(np.uint16)
