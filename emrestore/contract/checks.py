"""Checks that the engine makes before it works, and Scipion's forms before they launch."""

from __future__ import annotations

from typing import Mapping, Sequence

from emrestore.contract.errors import Problems, UserError
from emrestore.contract.options.training import CheckOptions
from emrestore.contract.volumes import Shape, describe

_VOXEL_SIZE_TOLERANCE = 1.15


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
