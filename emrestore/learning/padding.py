"""Finding the constant regions that padding, erasing and masking leave in a tomogram."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Noise does not repeat a value this often, even in bytes, and a saturated gold bead is narrower.
RUN_VOXELS = 32
_SHORTEST_AXIS = 8


def find_padding(even: NDArray[Any], odd: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Mark the voxels in a long constant run along x or y in both halves. None if there is none.

    A box gives the same answer as its volume when it has `RUN_VOXELS` more on each side.
    """
    found = None
    for axis in (-1, -2):
        runs = _constant_runs(even.swapaxes(axis, -1), odd.swapaxes(axis, -1))
        if runs is not None:
            found = runs.swapaxes(axis, -1) if found is None else found | runs.swapaxes(axis, -1)
    return found


def _constant_runs(even: NDArray[Any], odd: NDArray[Any]) -> NDArray[np.bool_] | None:
    if even.shape[-1] < _SHORTEST_AXIS:
        return None
    run = min(RUN_VOXELS, even.shape[-1])
    # Most volumes have no run, and a run would show in one of these few pairs of voxels.
    sparse = even[..., :: run // 2]
    if not np.any(sparse[..., 1:] == sparse[..., :-1]):
        return None
    starts = (even[..., 1:] == even[..., :-1]) & (odd[..., 1:] == odd[..., :-1])
    for shift in _doublings(run - 1):
        starts = starts[..., shift:] & starts[..., :-shift]
    if not starts.any():
        return None
    runs = np.zeros_like(even, bool)
    runs[..., : starts.shape[-1]] = starts
    for shift in _doublings(run):
        runs[..., shift:] |= runs[..., :-shift].copy(order="K")
    return runs


def _doublings(length: int) -> list[int]:
    """Give the shifts that, applied in turn, widen a window from 1 to `length`."""
    return [min(2**i, length - 2**i) for i in range((length - 1).bit_length())]
