"""Checking that a tomogram's missing wedge lies where its tilt range puts it."""

import numpy as np
import torch

from emrestore.contract.errors import UserError
from emrestore.contract.imaging import TiltRange, range_text
from emrestore.learning.pairs import HalfPair, tilt_axis
from emrestore.tomography.wedge import can_find_wedge, find_wedge

_SIDE, _BLOCKS = 64, 4
_TOLERANCE_DEG = 8
# A narrower wedge does not show in a block's spectrum.
_LEAST_WEDGE_DEG = 20
_OR_TRUST = "or go on with --trust-tilt-range"


def confirmed_range(pair: HalfPair, given: TiltRange, name: str) -> TiltRange:
    """Give the range, or its mirror image if the noise shows that. Refuse any other wedge."""
    low, high = given
    if not can_find_wedge(pair.shape) or 180 - (high - low) < _LEAST_WEDGE_DEG:
        return given
    found = find_wedge(_central_noise(pair))
    if found is None:
        raise UserError(
            f"The noise of {name} shows no missing wedge. Give the halves of a single-axis "
            f"tomogram as they were reconstructed, {_OR_TRUST}."
        )
    if (found.beam_axis, found.tilt_axis) == (1, 0):
        raise UserError(
            f"{name} has the beam along y, as IMOD's unrotated _full_rec files do. Rotate both "
            "halves with trimvol -rx, or give the project as --input."
        )
    if (found.beam_axis, found.tilt_axis) != (0, 1):
        raise UserError(
            f"{name} has the beam along {'zyx'[found.beam_axis]} and the tilt axis along "
            f"{'zyx'[found.tilt_axis]}. They must be along z and y. Rotate both halves."
        )
    own, mirrored = (
        float(np.abs(np.subtract(found.tilt_range_deg, one)).max())
        for one in (given, (-high, -low))
    )
    if min(own, mirrored) > _TOLERANCE_DEG:
        raise UserError(
            f"The noise of {name} shows tilts from about {range_text(found.tilt_range_deg)}, not "
            f"{range_text(given)}. Give the range of the views that were used, {_OR_TRUST}."
        )
    # Programs differ in the sense of a tilt, and a flip in z reverses it.
    return (-high, -low) if mirrored + 2 < own else given


def _central_noise(pair: HalfPair) -> torch.Tensor:
    """Read blocks along the tilt axis, since that is where every view contributes."""
    sides, axis = np.minimum(pair.shape, _SIDE), tilt_axis(pair.shape)
    starts = np.tile((np.array(pair.shape) - sides) // 2, (_BLOCKS, 1))
    starts[:, axis] = np.linspace(0, pair.shape[axis] - sides[axis], _BLOCKS + 2)[1:-1]
    boxes = [tuple(map(slice, one.tolist(), (one + sides).tolist())) for one in starts]
    halves = torch.stack([pair.read(box)[0] for box in boxes])
    return halves[:, 0] - halves[:, 1]
