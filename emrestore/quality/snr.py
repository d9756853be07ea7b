"""The signal-to-noise ratio before and after denoising, with no ground truth.

Let m and d be half the sum and half the difference of the halves. The noise of m is as strong as
d, so the signal's power is |m|² - |d|². Let r be the result, and q its response to adding d to the
input. Then <q, d> measures how much of m's noise is in r, and r's squared error is
|r - m|² + 2 <q, d> - |d|². This holds in each frequency shell, on voxels that training never saw.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn

#: Shells are 0.05 cycles a voxel wide. The last holds the corners, beyond Nyquist.
SHELLS = 11
_SHELL_WIDTH = 0.05
# A thin part places a coefficient only to within half a bin, so shells are summed both ways.
_BIN_OFFSETS = (0.0, 0.5)
# Parts are the units of the jackknife. They must be wider than most things in a tomogram.
_PART_SIDE = 64


@dataclass(frozen=True)
class Decibels:
    """An estimate and its standard error, both in dB."""

    db: float
    standard_error: float


@dataclass(frozen=True)
class Shell:
    """The SNR in one shell. None where the signal or the error is too weak to measure."""

    cycles_per_voxel: float
    before: Decibels | None
    after: Decibels | None


@dataclass(frozen=True)
class Snr:
    """Signal variance over error variance, for the mean of the halves and for the result."""

    before: Decibels
    after: Decibels
    gain: Decibels
    shells: list[Shell]
    voxels: int


class PartSums(NamedTuple):
    """Sums of signal, noise and error over one part of a region."""

    totals: NDArray[np.float64]  # (3,)
    by_shell: NDArray[np.float64]  # (offset, 3, shell)
    voxels: int


def shell_sums(fields: NDArray[np.float32], parts: int) -> list[PartSums]:
    """Sum signal, noise and error over the shells of at least `parts` parts of a region.

    `fields` is `(4, z, y, x)`: m, d, r and q.
    """
    counts = [max(1, size // _PART_SIDE) for size in fields.shape[1:]]
    while math.prod(counts) < parts:
        sides = [size / count for size, count in zip(fields.shape[1:], counts, strict=True)]
        if max(sides) < 16:
            break
        counts[int(np.argmax(sides))] += 1
    cuts = [
        [slice(size * i // count, size * (i + 1) // count) for i in range(count)]
        for size, count in zip(fields.shape[1:], counts, strict=True)
    ]
    return [_part_sums(fields[:, z, y, x]) for z, y, x in itertools.product(*cuts)]


def _terms(fields: NDArray[np.float32]) -> tuple[NDArray[np.float32], ...]:
    m, d, r, q = fields.reshape(4, -1)
    return m * m - d * d, d * d, (r - m) ** 2 + 2 * q * d - d * d


def _part_sums(fields: NDArray[np.float32]) -> PartSums:
    totals = np.array([term.sum(dtype=np.float64) for term in _terms(fields)])
    # Without a taper, strong high-frequency noise leaks into the lowest shells.
    for taper in np.ix_(*map(_taper, fields.shape[1:])):
        fields = fields * taper
    terms, sums = _terms(dctn(fields, axes=(1, 2, 3), norm="ortho")), []
    for offset in _BIN_OFFSETS:
        z, y, x = np.ix_(*((np.arange(size) + offset) / (2 * size) for size in fields.shape[1:]))
        shell = np.minimum(np.sqrt(z**2 + y**2 + x**2) / _SHELL_WIDTH, SHELLS - 1).astype(int)
        sums.append([np.bincount(shell.ravel(), term, SHELLS) for term in terms])
    return PartSums(totals, np.array(sums), fields[0].size)


def _taper(size: int) -> NDArray[np.float32]:
    """Fade out the outer quarters of an axis, unless it is too short to spare them."""
    if size < 32:
        return np.ones(size, np.float32)
    from_face = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5
    return np.asarray(np.sin(np.pi / 2 * np.minimum(1, 4 * from_face / size)), np.float32)


def estimate_snr(parts: Sequence[PartSums]) -> Snr | None:
    """Turn `shell_sums` into figures. None if the region is too small or noisy to tell."""
    parts = [part for part in parts if part.totals.any()]
    if len(parts) < 4:
        return None
    signal, noise, error = np.array([part.totals for part in parts]).T
    before, after, gain = _ratio(signal, noise), _ratio(signal, error), _ratio(noise, error)
    if before is None or after is None or gain is None:
        return None
    # The error grows only about as the root of the signal. A few blocks may hide that by chance.
    after = Decibels(after.db, max(after.standard_error, round(before.standard_error / 2, 3)))
    by_shell = np.array([part.by_shell for part in parts]).T
    shells = [
        Shell(round((i + 0.5) * _SHELL_WIDTH, 3), _shell_ratio(s, n), _shell_ratio(s, e))
        for i, (s, n, e) in enumerate(by_shell[:-1])
    ]
    return Snr(before, after, gain, shells, sum(part.voxels for part in parts))


def _shell_ratio(above: NDArray[np.float64], below: NDArray[np.float64]) -> Decibels | None:
    """Give a ratio of `(offset, part)` sums. How the offsets disagree adds to its error."""
    both = _ratio(above.sum(axis=0), below.sum(axis=0))
    first, second = map(_ratio, above, below)
    if both is None or first is None or second is None:
        return None
    return Decibels(both.db, round(math.hypot(both.standard_error, (first.db - second.db) / 2), 3))


def _ratio(above: NDArray[np.float64], below: NDArray[np.float64]) -> Decibels | None:
    """Give the ratio of two sums over parts, with the jackknife's standard error."""
    count = len(above)
    if any(x.sum() <= 2 * x.std() * math.sqrt(count) for x in (above, below)):
        return None
    rest_above, rest_below = above.sum() - above, below.sum() - below
    if min(rest_above.min(), rest_below.min()) <= 0:
        return None
    leaving_one_out = 10 * np.log10(rest_above / rest_below)
    error = float(leaving_one_out.std()) * math.sqrt(count - 1)
    return Decibels(round(10 * math.log10(above.sum() / below.sum()), 3), round(error, 3))


def true_snr_db(volume: NDArray[np.float32], truth: NDArray[np.float32]) -> float:
    """Measure the same ratio against a known truth."""
    return 10 * math.log10(truth.var(dtype=np.float64) / (volume - truth).var(dtype=np.float64))
