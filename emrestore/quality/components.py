"""Connected components of a volume that need not fit in memory."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from emrestore.contract.errors import UserError
from emrestore.contract.positions import Positions, ball_radii
from emrestore.contract.volumes import Box, Shape, pieces

_BLOCK_VOXELS = 2**22
MAX_COMPONENTS = 2_000_000


def blocks(shape: Shape, axes: int, voxels: int = _BLOCK_VOXELS) -> list[Box]:
    """Cut a `(z, y, x)` shape into boxes of whole rows, in order. With two axes, into planes."""
    rows = max(1, voxels // shape[2])
    planes = min(shape[0], max(math.isqrt(rows) // 2, rows // shape[1], 1)) if axes == 3 else 1
    sides = zip(shape, (planes, rows // planes, shape[2]))
    return list(itertools.product(*(pieces(slice(0, size), side) for size, side in sides)))


def sample_boxes(shape: Shape, depth: int = 1) -> list[Box]:
    """Choose boxes of about a million voxels in all, from everywhere in a `(z, y, x)` shape."""
    sides = (depth, 64, 256)
    axes = [pieces(slice(0, size), side) for size, side in zip(shape, sides)]
    grid = [len(axis) for axis in axes]
    count = min(math.prod(grid), max(8, 2**20 // math.prod(np.minimum(sides, shape).tolist())))
    chosen = np.sort(np.random.default_rng(0).choice(math.prod(grid), count, replace=False))
    return [tuple(map(list.__getitem__, axes, at)) for at in zip(*np.unravel_index(chosen, grid))]


def find_components(
    read: Callable[[Box], NDArray[Any]],
    shape: Shape,
    axes: int,
    label: int,
    voxels: int = _BLOCK_VOXELS,
) -> Positions:
    """Give the centre, size and mean value of each run of voxels that `read` gives as not zero.

    Voxels are connected by their faces. Parts that meet across blocks are joined, so only one
    plane and one block are in memory.
    """
    sums, links, count = [], [np.empty((2, 0), int)], 0
    # The numbers of the parts on the far faces of earlier blocks. 0 is none.
    below: dict[int, NDArray[Any]] = {}
    beside = np.empty(0)
    for box in blocks(shape, axes, voxels):
        values = read(box)
        parts, found = scipy.ndimage.label(values)
        inside = np.flatnonzero(values)
        owners = parts.ravel()[inside] - 1
        places = [at + side.start for at, side in zip(np.unravel_index(inside, parts.shape), box)]
        terms = [None, *places, values.ravel()[inside]]
        sums.append(np.array([np.bincount(owners, term, found) for term in terms], float))
        first_plane, first_row, last_plane, last_row = (
            np.where(face, face + count, 0)
            for face in (parts[0], parts[:, 0], parts[-1], parts[:, -1])
        )
        if box[0].start and axes == 3:
            links.append(_touching(below[box[1].start], first_plane))
        if box[1].start:
            links.append(_touching(beside, first_row))
        beside, count = last_row, count + found
        if axes == 3:
            below[box[1].start] = last_plane
        if count > MAX_COMPONENTS:
            raise UserError(
                f"Class {label} falls into over {MAX_COMPONENTS:,} pieces, which is the limit. "
                "That is noise, and not objects."
            )
    if not count:
        return Positions.at([])
    pairs = np.concatenate(links, axis=1) - 1
    graph = scipy.sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (count, count))
    wholes = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    sizes, *moments, total = (np.bincount(wholes, row) for row in np.concatenate(sums, axis=1))
    return Positions.at((moments / sizes).T, label, ball_radii(sizes, axes), sizes, total / sizes)


def _touching(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.int64]:
    both = (first > 0) & (second > 0)
    codes = np.unique(first[both].astype(np.int64) << 32 | second[both])
    return np.stack([codes >> 32, codes & 0xFFFFFFFF])
