"""Two halves of a tomogram, read as a network wants them, and the rows that training never sees."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emrestore.contract.imaging import Imaging
from emrestore.contract.volumes import Box, Shape, Volume, box_shape, grown, relative, whole
from emrestore.learning.padding import RUN_VOXELS, find_padding

# These three fix which voxels a stored model has not seen. Changing them needs a new model format.
_HELD_OUT_ROWS = 16
_ROWS_PER_HELD_OUT_SLAB = 100
_MAX_HELD_OUT_SLABS = 8


class Level(NamedTuple):
    """The offset and scale that standardise a half."""

    mean: float
    std: float


class Cells(NamedTuple):
    """A coarse grid over a volume, true where it is worth training. `size` is in voxels."""

    usable: NDArray[np.bool_]
    size: Shape


@dataclass(frozen=True)
class HalfPair:
    """Even and odd halves, with what a survey of them found."""

    even: Volume
    odd: Volume
    mask: Volume | None
    levels: tuple[Level, Level]
    cells: Cells
    has_padding: bool
    #: The axes whose mirror image has the same missing wedge.
    mirror_axes: frozenset[int] = frozenset()
    #: False for halves from alternate tilts, whose signal differs.
    same_views: bool = True
    imaging: Imaging = field(default_factory=Imaging)

    @property
    def shape(self) -> Shape:
        """The size as `(z, y, x)`."""
        return tuple(self.even.shape)

    @property
    def level(self) -> Level:
        """The level of the halves' mean, which a result is returned to."""
        return Level(*np.mean(self.levels, axis=0).tolist())

    def read(self, box: Box, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor | None]:
        """Read a box as `(2, z, y, x)` standardised halves, and mark its padding if it has any.

        Padding is 0, and so is any part of the box beyond the volume's far faces.
        """
        inside = grown(box, 0, self.shape)
        filled = whole(box_shape(inside))
        raw = np.zeros((2, *box_shape(box)), np.float32)
        raw[0][filled], raw[1][filled] = self.even[inside], self.odd[inside]
        halves = torch.from_numpy(raw).to(device)
        for half, level in zip(halves, self.levels, strict=True):
            half[filled].sub_(level.mean).div_(level.std)
        context = (inside[0], *grown(inside, RUN_VOXELS, self.shape)[1:])
        found = find_padding(self.even[context], self.odd[context]) if self.has_padding else None
        if found is None:
            return halves, None
        padding = torch.zeros(box_shape(box), dtype=torch.bool)
        padding[filled] = torch.from_numpy(found[relative(inside, context)])
        return halves.masked_fill_(padding.to(device), 0), padding


def tilt_axis(shape: Shape) -> int:
    """Give the tilt axis: y, or z if y is the thin axis, as in IMOD's unrotated tomograms."""
    return 0 if 1.5 * shape[1] < min(shape[0], shape[2]) else 1


def held_out_rows(shape: Shape) -> list[slice]:
    """Give the slabs across the tilt axis that are kept from training.

    Noise spreads along rays, which all lie across the tilt axis, so these slabs' noise is their
    own. They follow from the shape alone: a later run knows them too.
    """
    length = shape[tilt_axis(shape)]
    rows = min(_HELD_OUT_ROWS, length // 6)
    count = min(_MAX_HELD_OUT_SLABS, max(1, round(length / _ROWS_PER_HELD_OUT_SLAB)))
    if length < _ROWS_PER_HELD_OUT_SLAB:
        # A slab in the middle would leave no room for a patch on either side.
        return [slice(length - rows, length)] if rows else []
    starts = [(2 * index + 1) * length // (2 * count) - rows // 2 for index in range(count)]
    return [slice(start, start + rows) for start in starts]


def training_rows(shape: Shape) -> list[slice]:
    """Give the slabs between the held-out ones."""
    held_out = held_out_rows(shape)
    starts = [0, *(rows.stop for rows in held_out)]
    stops = [*(rows.start for rows in held_out), shape[tilt_axis(shape)]]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def slab(shape: Shape, rows: slice) -> Box:
    """Give the box of some rows across the tilt axis."""
    return tuple(rows if i == tilt_axis(shape) else side for i, side in enumerate(whole(shape)))
