"""Checks that the engine makes before it works, and Scipion's forms before they launch."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from emrestore.contract.errors import Problems, UserError
from emrestore.contract.options.training import CheckOptions
from emrestore.contract.volumes import Shape, describe

METHODS_FOR_HALVES = ("cryocare", "dewedge")
_VOXEL_SIZE_TOLERANCE = 1.15
_ANGLE_TOLERANCE_DEG = 12.0


def check_shapes(shapes: Sequence[Shape], names: Sequence[str]) -> None:
    """Refuse an even half, an odd half and perhaps a mask, in that order, that differ in shape."""
    ways_out = "Reconstruct both halves with the same settings.", "Give a mask of the same shape."
    problems = Problems()
    for shape, name, way_out in zip(shapes[1:], names[1:], ways_out):
        if shape != shapes[0]:
            problems.add(
                f"{names[0]} is {describe(shapes[0])} but {name} is {describe(shape)}. {way_out}"
            )
    problems.raise_any()


def sizes_agree(sizes: Sequence[float], tolerance: float = _VOXEL_SIZE_TOLERANCE) -> bool:
    """Tell whether there are pixel sizes, and all are about the same."""
    return bool(sizes) and max(sizes) <= tolerance * min(sizes)


def check_angles(angles_deg: NDArray[Any], trained_deg: NDArray[Any], name: str) -> None:
    """Refuse tilt angles that are far from those that a model was trained for."""
    apart = np.abs((angles_deg[:, None] - trained_deg + 90) % 180 - 90)
    farthest = max(apart.min(axis=0).max(), apart.min(axis=1).max())
    allowed = max(_ANGLE_TOLERANCE_DEG, np.ptp(trained_deg) / (len(trained_deg) - 1) / 2)
    if farthest > allowed + 1e-6 or not 0.5 <= len(angles_deg) / len(trained_deg) <= 2:
        theirs, ours = (
            f"{len(one)} views from {one.min():g}° to {one.max():g}°"
            for one in (angles_deg, trained_deg)
        )
        raise UserError(
            f"{name} has {theirs}, but the model is for {ours}. Train one for its angles."
        )


def check_voxel_sizes(sizes: Mapping[str, float | None], options: CheckOptions) -> None:
    """Refuse tomograms and models, by name, whose known voxel sizes clearly differ."""
    known = sorted((size, name) for name, size in sizes.items() if size)
    if not known or options.allow_other_voxel_size:
        return
    (least, finest), (greatest, coarsest) = known[0], known[-1]
    if not sizes_agree([least, greatest]):
        raise UserError(
            f"{finest} has a voxel size of {least:g} Å but {coarsest} has {greatest:g} Å. "
            "Train a model for each voxel size, or insist with --allow-other-voxel-size."
        )


def check_model_suits(
    method: str, wedge: Mapping[str, Any] | None, fills: bool, has_ctf: bool, is_start: bool
) -> None:
    """Refuse a model that cannot denoise halves or, with `fills`, fill their wedge.

    `wedge` is that of its header. `is_start` says that it is to be fine-tuned.
    """
    if method not in METHODS_FOR_HALVES:
        raise UserError(f"The model is a {method} one, and not for half tomograms.")
    if wedge and not fills:
        raise UserError("The model fills the missing wedge. Use it with dewedge.")
    if fills and not (wedge or is_start):
        raise UserError("The model only denoises. Add --fine-tune to teach it to fill the wedge.")
    if wedge and wedge["corrects_ctf"] and not (has_ctf or is_start):
        raise UserError(
            "The model was trained to correct the CTF. Give --defocus-um or --defocus-file."
        )
