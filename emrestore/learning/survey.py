"""One pass over two halves: it refuses bad ones, and finds what training and prediction need."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, Shape, Volume
from emrestore.learning.pairs import Cells, HalfPair, Level, tilt_axis
from emrestore.learning.scanning import binned_sums, block_sides, scan
from emrestore.quality import halves

_BINNED_VOXELS = 2**20
_MAX_CELLS = 2**15
_BLOCK_SIDE, _BLOCKS = 64, 6
# In fewer voxels, the agreement of true halves is not reliably above chance.
_FEWEST_VOXELS_TO_JUDGE = 2**14


class Names(NamedTuple):
    """What messages call the inputs."""

    even: str = "even"
    odd: str = "odd"
    mask: str = "mask"


def survey(even: Volume, odd: Volume, mask: Volume | None, names: Names, trust: bool) -> HalfPair:
    """Check and measure two halves. `trust` skips the checks that could misjudge true halves."""
    shape = tuple(even.shape)
    bins = block_sides(shape, _BINNED_VOXELS)
    sums, counts, usable, sample = scan((even, odd, mask), names, bins)
    levels = _level(sample[0], names.even), _level(sample[1], names.odd)
    if not usable.any():
        raise UserError(f"{names.mask} selects nothing to train on. It must be above 0 somewhere.")
    pair = HalfPair(even, odd, mask, levels, _cells(usable, bins), counts.sum() < math.prod(shape))

    binned = np.stack([(s - counts * v.mean) / v.std for s, v in zip(sums, levels, strict=True)])
    blocks = torch.stack([pair.read(box)[0] for box in _sample_blocks(shape, counts, bins)])
    # Gold would outweigh everything else.
    blocks = blocks.clamp(-5, 5)
    _check_independent(blocks, names, trust)
    if not trust and counts.sum() >= _FEWEST_VOXELS_TO_JUDGE:
        _check_same_specimen(torch.from_numpy(binned).float(), blocks, counts.sum(), names)
    return replace(
        pair,
        mirror_axes=halves.mirror_axes(blocks),
        same_views=not halves.views_differ(blocks, tilt_axis(shape)),
    )


def _level(sample: NDArray[np.float64], name: str) -> Level:
    """Measure mean and spread, leaving out gold and hot voxels."""
    if sample.size == 0 or np.ptp(sample) == 0:
        raise UserError(f"{name} is constant, or has no noise. Give a half tomogram.")
    for _ in range(4):
        near = sample[np.abs(sample - sample.mean()) < 4.5 * sample.std()]
        if near.size == sample.size or np.ptp(near) == 0:
            break
        sample = near
    return Level(float(sample.mean()), float(sample.std()))


def _cells(usable: NDArray[np.bool_], bins: Shape) -> Cells:
    """Coarsen the grid, so that thousands of tomograms' grids fit in memory."""
    sides = block_sides(usable.shape, _MAX_CELLS)
    return Cells(
        binned_sums(usable, sides) > 0, tuple(a * b for a, b in zip(bins, sides, strict=True))
    )


def _sample_blocks(shape: Shape, counts: NDArray[np.float64], bins: Shape) -> list[Box]:
    """Pick a few separate blocks from all over the volume, avoiding padding."""
    axes = []
    for size in shape:
        side, count = min(size, _BLOCK_SIDE), min(12, max(1, size // _BLOCK_SIDE))
        starts = [(2 * i + 1) * size // (2 * count) - side // 2 for i in range(count)]
        axes.append([slice(start, start + side) for start in starts])
    boxes = list(itertools.product(*axes))

    def content(box: Box) -> float:
        grid = (slice(s.start // b, -(-s.stop // b)) for s, b in zip(box, bins, strict=True))
        return float(counts[tuple(grid)].mean())

    contents = np.array([content(box) for box in boxes])
    full = np.flatnonzero(contents >= 0.8 * contents.max())
    spread = np.linspace(0, len(full) - 1, min(_BLOCKS, len(full))).round().astype(int)
    return [boxes[index] for index in full[spread]]


def _check_independent(blocks: Tensor, names: Names, trust: bool) -> None:
    correlation = halves.detail_correlation(blocks)
    if torch.equal(blocks[:, 0], blocks[:, 1]) or (abs(correlation) > 0.95 and not trust):
        raise UserError(
            f"{names.even} and {names.odd} hold the same data. The halves must come from "
            "different frames or tilts, so that their noise is independent."
        )
    # A half shares exactly half of its noise with the full tomogram.
    if not trust and abs(correlation**2 - 0.5) < 0.07:
        raise UserError(
            f"{names.even} and {names.odd} share half of their noise, as a half and its full "
            "tomogram do. Give the two halves or, if these are, go on with --trust-halves."
        )


def _check_same_specimen(binned: Tensor, blocks: Tensor, voxels: float, names: Names) -> None:
    if any(shift := halves.best_shift(blocks)):
        raise UserError(
            f"{names.even} and {names.odd} are shifted against each other, by {shift} voxels in "
            "(z, y, x). Reconstruct both with one alignment, or go on with --trust-halves."
        )
    # True halves agree ever more clearly in a larger volume, and chance does not.
    needed = math.log10(voxels) - 0.5
    evidence = max(halves.shared_structure(binned[None]), halves.shared_structure(blocks))
    if evidence < needed and not halves.plain_correlation(binned) > 0.7:
        raise UserError(
            f"{names.even} and {names.odd} do not show the same specimen: their structure agrees "
            "no better than chance, even at low frequency. Give two halves of one tomogram, "
            "reconstructed alike, or go on with --trust-halves."
        )
