"""Reading every voxel of two halves once, in little memory, into coarse bins and a sample."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, Shape, Volume, box_shape, round_up
from emrestore.learning.padding import find_padding

_SAMPLED_VOXELS = 2**20
_BAND_PIXELS = 2**21
_Volumes = tuple[Volume, Volume, Volume | None]


class Scan(NamedTuple):
    """Bins over a volume or part of one. Padding is left out of everything."""

    sums: NDArray[np.float64]  # (2, z, y, x)
    counts: NDArray[np.float64]  # (z, y, x)
    usable: NDArray[np.bool_]  # (z, y, x): holds a voxel within the mask
    sample: NDArray[np.float64]  # (2, n)


def scan(volumes: _Volumes, names: Sequence[str], bins: Shape) -> Scan:
    """Bin the even half, the odd half and the mask, and refuse values that are not finite."""
    depth, height, width = shape = tuple(volumes[0].shape)
    rows = round_up(max(64, _BAND_PIXELS // width), bins[1])
    boxes = [
        (slice(z, min(z + bins[0], depth)), slice(y, min(y + rows, height)), slice(0, width))
        for z, y in itertools.product(range(0, depth, bins[0]), range(0, height, rows))
    ]
    # The first box is read alone, since a compressed volume unpacks itself on its first read.
    parts = [_scan_box(volumes, names, bins, boxes[0])]
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        parts += pool.map(lambda box: _scan_box(volumes, names, bins, box), boxes[1:])
    grid = [-(-size // side) for size, side in zip(shape, bins, strict=True)]
    sums, counts, usable, samples = zip(*parts, strict=True)
    return Scan(
        np.concatenate(sums, axis=1).reshape(2, *grid),
        np.concatenate(counts).reshape(grid),
        np.concatenate(usable).reshape(grid),
        np.concatenate(samples, axis=1),
    )


def _scan_box(volumes: _Volumes, names: Sequence[str], bins: Shape, box: Box) -> Scan:
    """Scan a band of rows through one layer of bins. The result has no z axis."""
    size = box_shape(box)[1:]
    totals, live, wanted = np.zeros((2, *size)), np.zeros(size, np.int32), np.zeros(size, bool)
    every = max(1, math.prod(volumes[0].shape) // _SAMPLED_VOXELS) | 1
    samples = []
    for z in range(box[0].start, box[0].stop):
        planes = [v[(slice(z, z + 1), *box[1:])][0] for v in volumes if v is not None]
        for plane, name in zip(planes, names):
            check_finite(plane, (z, box[1].start, 0), name)
        even, odd, *mask = planes
        padding = find_padding(even, odd)
        keep = np.True_ if padding is None else ~padding
        for total, plane in zip(totals, planes):
            total += plane if padding is None else plane * keep
        live += keep
        if mask:
            wanted |= (mask[0] > 0) & keep
        # A prime step between planes keeps the sample off any lattice in the data.
        pick = slice(z * 7919 % every, None, every)
        sample = np.array([even.flat[pick], odd.flat[pick]], np.float64)
        samples.append(sample if padding is None else sample[:, ~padding.flat[pick]])
    counts = binned_sums(live, bins[1:])
    usable = (counts if volumes[2] is None else binned_sums(wanted, bins[1:])) > 0
    sums = np.stack([binned_sums(total, bins[1:]) for total in totals])
    return Scan(sums, counts, usable, np.concatenate(samples, axis=1))


def check_finite(plane: NDArray[Any], corner: Shape, name: str) -> None:
    """Refuse NaN and infinity in part of a plane, which begins at `(z, y, x)`."""
    if plane.dtype.kind == "f" and not np.isfinite(plane).all():
        z, y, x = np.add(corner, (0, *np.argwhere(~np.isfinite(plane))[0]))
        raise UserError(
            f"{name} holds NaN or infinite values, the first at z={z}, y={y}, x={x} (from 0). "
            "Replace them, or reconstruct it again."
        )


def block_sides(shape: Shape, most_blocks: int) -> Shape:
    """Give the smallest sides, alike where the shape allows, that cut it into so few blocks."""
    for side in itertools.count(1):
        sides = tuple(max(1, min(side, size // 8)) for size in shape)
        if math.prod(-(-size // s) for size, s in zip(shape, sides, strict=True)) <= most_blocks:
            break
    return sides


def binned_sums(array: NDArray[Any], sides: Shape) -> NDArray[np.float64]:
    """Sum blocks of an array. Those at the far faces may be smaller."""
    for axis, side in enumerate(sides):
        array = np.add.reduceat(array, range(0, array.shape[axis], side), axis, np.float64)
    return array
