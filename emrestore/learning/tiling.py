"""The one tiler: it applies a function to an image or volume in pieces, with no seams."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, Shape, box_shape, grown, relative, round_up, whole
from emrestore.learning.devices import is_out_of_memory

_Piece = TypeVar("_Piece")


@dataclass(frozen=True)
class Tile:
    """A box to read, and the part of it that is far enough from its cut faces to keep.

    `source` lies on the stride. It may overhang the far faces of the array by less than a stride,
    and whoever reads it fills that with zeros.
    """

    source: Box
    target: Box

    @property
    def keep(self) -> Box:
        """`target`, in the coordinates of `source`."""
        return relative(self.target, self.source)


@dataclass(frozen=True)
class Tiling:
    """How to cut an array for a function that repeats every `stride` and sees `reach` away."""

    shape: Shape
    stride: int
    reach: int
    max_voxels: int

    def plan(self, region: Box | None = None) -> list[Tile]:
        """Cover a region with the tiles that compute the fewest voxels, given `max_voxels`.

        If even the smallest tiles are over that limit, the plan has small ones.
        """
        region = region or whole(self.shape)
        choices = [self._cuts(side, size) for side, size in zip(region, self.shape, strict=True)]

        lengths = [[[box_shape(t.source)[0] for t in cut] for cut in axis] for axis in choices]
        # Every combination of cuts is weighed at once, as outer products over the axes.
        largest, total = (
            math.prod(np.ix_(*([float(measure(cut)) for cut in axis] for axis in lengths)))
            for measure in (max, sum)
        )
        excess = np.maximum(0, largest - self.max_voxels)
        cost = np.where(excess == excess.min(), total, np.inf)
        best = [axis[i] for axis, i in zip(choices, np.unravel_index(cost.argmin(), cost.shape))]
        return [
            Tile(tuple(t.source[0] for t in sides), tuple(t.target[0] for t in sides))
            for sides in itertools.product(*best)
        ]

    def _cuts(self, side: slice, size: int) -> list[list[Tile]]:
        """List ways to cut one axis, from not at all to pieces about as short as the reach."""
        padded, length = (round_up(size, self.stride),), side.stop - side.start
        margin = round_up(self.reach, self.stride)
        ways: list[list[Tile]] = []
        count = 1
        while count == 1 or (length - 2 * margin) / count >= max(self.stride, self.reach // 2):
            # The outer pieces have only one cut face, so they can keep a margin more.
            inner = [margin + (length - 2 * margin) * i // count for i in range(1, count)]
            edges = [(side.start + edge) // self.stride * self.stride for edge in inner]
            targets = [slice(*ends) for ends in itertools.pairwise([side.start, *edges, side.stop])]
            ways.append([Tile(grown((t,), self.reach, padded, self.stride), (t,)) for t in targets])
            count += 1 + count // 6
        return ways


def apply_tiled(
    function: Callable[[Tile], _Piece], tiling: Tiling, region: Box | None = None
) -> Iterator[tuple[Box, _Piece]]:
    """Yield each tile's target with the function's result for it.

    After an out-of-memory error the work goes on with tiles half as large.
    """
    pending = tiling.plan(region)
    while pending:
        tile = pending[0]
        try:
            piece = function(tile)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            half = math.prod(box_shape(tile.source)) // 2
            tiling = Tiling(tiling.shape, tiling.stride, tiling.reach, half)
            pending = [part for large in pending for part in tiling.plan(large.target)]
            if pending[0] == tile:
                raise UserError(
                    "There is not enough memory for the smallest tile. "
                    "Free the device of other jobs, or use another --device."
                ) from error
        else:
            pending.pop(0)
            yield tile.target, piece
