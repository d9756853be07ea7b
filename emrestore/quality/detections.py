"""Detections against true positions: precision and recall over the size threshold."""

from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from emrestore.contract.positions import Positions

_MOST_THRESHOLDS = 200


def match(found: Positions, truth: Positions, axes: int) -> NDArray[np.int64]:
    """Give the index of each detection's true particle, or -1.

    From the largest down, each takes the nearest free particle of its class within whose radius
    it lies. So a size filter never changes the partners of the detections that it keeps.
    """
    partners, taken = np.full(len(found), -1), np.zeros(len(truth), bool)
    if not (len(found) and len(truth)):
        return partners
    reach = truth.radii.max()
    # Planes that are separate images lie far apart.
    here, there = found.points.copy(), truth.points.copy()
    if axes == 2:
        here[:, 0], there[:, 0] = (2 * reach * z.round() for z in (here[:, 0], there[:, 0]))
    near = scipy.spatial.KDTree(there).query_ball_point(here, reach)
    for index in np.argsort(-found.sizes, kind="stable"):
        if near[index]:
            others = np.array(near[index])
            distances = np.linalg.norm(there[others] - here[index], axis=1)
            free = ~taken[others] & (truth.labels[others] == found.labels[index])
            free &= distances <= truth.radii[others]
            if free.any():
                partners[index] = others[free][distances[free].argmin()]
                taken[partners[index]] = True
    return partners


def rates(hits: int, found: int, true: int) -> dict[str, Any]:
    """Give the counts with precision, recall and F1. What has nothing to count is None."""
    return {
        "hits": hits,
        "false": found - hits,
        "missed": true - hits,
        "precision": hits / found if found else None,
        "recall": hits / true if true else None,
        "f1": 2 * hits / (found + true) if found + true else None,
    }


def detection_figures(
    sizes: NDArray[Any], is_hit: NDArray[np.bool_], true_count: int
) -> dict[str, Any]:
    """Score all the detections and, if their sizes are known, those from each size up."""
    figures = rates(int(is_hit.sum()), len(is_hit), true_count)
    figures["curve"], figures["best"] = [], None
    if len(sizes) and true_count and np.isfinite(sizes).all():
        thresholds, groups = np.unique(sizes, return_inverse=True)
        hits, found = (np.bincount(groups, w)[::-1].cumsum()[::-1] for w in (is_hit, None))
        best = int(np.argmax(hits / (found + true_count)))
        figures["best"] = rates(int(hits[best]), int(found[best]), true_count)
        figures["best"]["min_size"] = int(thresholds[best])
        shown = np.union1d(np.linspace(0, len(found) - 1, _MOST_THRESHOLDS).astype(int), best)
        columns = thresholds, hits / found, hits / true_count
        figures["curve"] = np.stack(columns, axis=1)[shown].round(5).tolist()
    return figures
