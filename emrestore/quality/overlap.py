"""A mask against true labels: Dice, recall, and the distance between their boundaries."""

import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from emrestore.contract.volumes import Box, Shape, Volume, box_shape, grown, pieces, relative
from emrestore.quality.components import blocks

_BLOCK_SIDES = {2: (1, 1024, 1024), 3: (128, 128, 128)}


def values_in(mask: Volume) -> list[int]:
    """List the values that a volume of bytes holds."""
    counts = sum(np.bincount(mask[box].ravel(), None, 256) for box in blocks(mask.shape, 3))
    return list(np.flatnonzero(counts).tolist())


def values_at(mask: Volume, points: NDArray[Any]) -> NDArray[np.uint8]:
    """Read the voxel that is nearest to each point."""
    places = points.round().astype(int).clip(0, np.subtract(mask.shape, 1))
    values = np.zeros(len(points), np.uint8)
    for box in blocks(mask.shape, 3):
        offsets = places - [side.start for side in box]
        if (inside := ((offsets >= 0) & (offsets < box_shape(box))).all(axis=1)).any():
            values[inside] = mask[box][tuple(offsets[inside].T)]
    return values


def confusion_of(truth: Volume, found: Volume) -> NDArray[np.int64]:
    """Count the voxels of two volumes of bytes by their true value and by their found one."""
    counts = np.zeros(2**16, np.int64)
    for box in blocks(truth.shape, 3):
        counts += np.bincount((truth[box].astype(np.uint16) << 8 | found[box]).ravel(), None, 2**16)
    return counts.reshape(256, 256)


def overlap_figures(confusion: NDArray[np.int64], index: int) -> dict[str, Any]:
    """Give one class's Dice, precision and recall. What has nothing to count is None."""
    hits, true, found = (
        int(part.sum()) for part in (confusion[index, index], confusion[index], confusion[:, index])
    )
    return {
        "dice": 2 * hits / (true + found) if true + found else None,
        "precision": hits / found if found else None,
        "recall": hits / true if true else None,
    }


def hausdorff_figures(
    truth: Volume, found: Volume, label: int, axes: int, unlabelled: int | None
) -> dict[str, Any]:
    """Average the distance from each voxel of the true boundary to the nearest found one.

    That is the measure of Roels et al. (2016). With two axes it is taken in each plane, and the
    planes are averaged. A plane where the class is not found has no distance, and is counted.
    """
    cuts = [pieces(slice(0, n), side) for n, side in zip(truth.shape, _BLOCK_SIDES[axes])]
    groups = [[z] for z in cuts[0]] if axes == 2 else [cuts[0]]
    means = [
        _mean_distance(
            list(itertools.product(planes, *cuts[1:])),
            functools.partial(_boundary, truth, label, axes, unlabelled),
            functools.partial(_boundary, found, label, axes, None),
        )
        for planes in groups
    ]
    finite = [mean for mean in means if mean is not None and mean < np.inf]
    return {
        "mean_hausdorff_pixels": statistics.fmean(finite) if finite else None,
        "planes_without_boundary": means.count(np.inf) * (axes == 2),
    }


def _mean_distance(
    boxes: list[Box], true: Callable[[Box], NDArray[Any]], found: Callable[[Box], NDArray[Any]]
) -> float | None:
    """Search the boxes outwards from each, for as long as one could hold a nearer point."""
    ends = np.array([[(side.start, side.stop - 1) for side in box] for box in boxes])
    lows, highs, empty = ends[..., 0], ends[..., 1], set()

    @functools.lru_cache(maxsize=32)
    def tree(index: int) -> Any:
        points = found(boxes[index])
        if not len(points):
            empty.add(index)
        return scipy.spatial.KDTree(points, balanced_tree=False)

    total, count = 0.0, 0
    for box, low, high in zip(boxes, lows, highs):
        points = true(box)
        nearest = np.full(len(points), np.inf)
        gaps = np.linalg.norm(np.maximum(0, np.maximum(lows - high, low - highs)), axis=1)
        for index in np.argsort(gaps, kind="stable").tolist():
            if gaps[index] >= nearest.max(initial=0):
                break
            away = np.linalg.norm(points - points.clip(lows[index], highs[index]), axis=1)
            if index not in empty and (open_ := away < nearest).any():
                nearest[open_] = np.minimum(nearest[open_], tree(index).query(points[open_])[0])
        total, count = total + float(nearest.sum()), count + len(points)
    return total / count if count else None


def _boundary(
    mask: Volume, label: int, axes: int, unlabelled: int | None, box: Box
) -> NDArray[np.int64]:
    """List the voxels of a class that share a face with one that is known to be another."""
    shape: Shape = tuple(mask.shape)
    source = (*box[: 3 - axes], *grown(box, 1, shape)[3 - axes :])
    values = mask[source]
    inside = values == label
    other, touches = ~inside & (values != unlabelled), np.zeros_like(inside)
    for axis in range(3 - axes, 3):
        here, there = touches.swapaxes(0, axis), other.swapaxes(0, axis)
        here[1:] |= there[:-1]
        here[:-1] |= there[1:]
    points = np.argwhere((inside & touches)[relative(box, source)])
    return np.asarray(points + [side.start for side in box])
