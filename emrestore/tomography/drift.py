"""Smoothing a noisy path by as much as its own evidence asks for."""

import functools

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
#: Over how much of the movie the velocity stays alike. The first is a random walk.
_MEMORIES = (1e-3, 0.15, 0.4, 1.0, 4.0)
#: How much faster the beam moves the specimen at the start.
_BURSTS = (0.0, 3.0, 15.0)
_SPREADS_PIXELS = np.geomspace(0.02, 500, 30)


def smoothed(positions: Floats, error: float) -> tuple[Floats, float]:
    """Give the expected path, of mean zero, and its standard error.

    `positions` have independent errors of standard deviation `error`. Each candidate Gaussian
    process counts by how well it explains them.
    """
    variances, modes = _processes(len(positions))
    amplitudes = np.einsum("pfm,f->pm", modes, positions - positions.mean())[:, None]
    prior = variances[:, None] * _SPREADS_PIXELS[:, None] ** 2
    total = prior + error**2
    evidence = -0.5 * (amplitudes**2 / total + np.log(total)).sum(axis=-1, keepdims=True)
    belief = np.exp(evidence - evidence.max())
    kept = prior / total * belief / belief.sum()
    path = np.einsum("pfm,pm->f", modes, (kept * amplitudes).sum(axis=1))
    return path, float(error * np.sqrt(kept.sum() / len(positions)))


@functools.lru_cache(maxsize=4)
def _processes(count: int) -> tuple[Floats, Floats]:
    """Give each candidate's variances and modes, for paths of mean zero and of spread one."""
    time = (np.arange(count - 1) + 0.5) / (count - 1)
    summing = np.tri(count, count - 1, -1)
    summing -= summing.mean(axis=0)
    covariances = []
    for memory in _MEMORIES:
        alike = np.exp(-0.5 * ((time[:, None] - time) / memory) ** 2) + 1e-3 * np.eye(count - 1)
        for burst in _BURSTS:
            speed = 1 + burst * np.exp(-time / 0.15)
            covariance = summing @ (alike * np.outer(speed, speed)) @ summing.T
            covariances.append(covariance * count / np.trace(covariance))
    variances, modes = np.linalg.eigh(np.array(covariances))
    return variances.clip(0), modes
