"""Drawing training and validation patches from any number of tomograms."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from emrestore.contract.volumes import Box, Shape, box_shape, round_up, whole
from emrestore.learning.pairs import HalfPair, held_out_rows, slab, tilt_axis, training_rows


class Patches:
    """Random patches from the training rows of some tomograms, or from their held-out rows.

    A patch is `(3, z, y, x)`: the standardised even half, the odd half, and each voxel's weight in
    the loss. The weight is 0 in padding, outside the mask, and where the rows are too few to fill
    the patch.
    """

    channels = 3

    def __init__(
        self, pairs: Sequence[HalfPair], sides: Shape, stride: int, held_out: bool
    ) -> None:
        self._rows_of = rows_of = held_out_rows if held_out else training_rows
        regions = [(pair, slab(pair.shape, rows)) for pair in pairs for rows in rows_of(pair.shape)]
        voxels = np.array([_usable_voxels(*region) for region in regions])
        self._regions = [region for region, count in zip(regions, voxels, strict=True) if count]
        self._shares = voxels[voxels > 0] / voxels.sum()
        self.voxels = int(voxels.sum())
        room = np.max([(1, 1, 1), *(box_shape(self._room(*one)) for one in self._regions)], axis=0)
        self.shape: Shape = tuple(round_up(int(size), stride) for size in np.minimum(sides, room))

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """Read `count` patches. Tomograms are drawn in proportion to their usable voxels."""
        patches = torch.zeros(count, self.channels, *self.shape)
        for patch in patches:
            pair, region = self._regions[rng.choice(len(self._regions), p=self._shares)]
            self._fill(patch, pair, self._place(pair, region, rng))
        return patches

    def _room(self, pair: HalfPair, region: Box) -> Box:
        """Give the box that holds the patches of a region."""
        return region

    def _fill(self, patch: Tensor, pair: HalfPair, box: Box) -> None:
        filled = whole(box_shape(box))
        halves, padding = pair.read(box)
        patch[0][filled], patch[1][filled] = halves
        weight = patch[2][filled]
        weight[:] = 1 if pair.mask is None else torch.from_numpy(pair.mask[box] > 0)
        if padding is not None:
            weight[padding] = 0

    def _place(self, pair: HalfPair, region: Box, rng: np.random.Generator) -> Box:
        cells, first = _cells_in(pair, region)
        cell = np.unravel_index(rng.choice(np.flatnonzero(cells)), cells.shape)
        centre = (np.add(cell, first) + rng.uniform(size=3)) * pair.cells.size
        box = []
        for middle, side, limits in zip(centre, self.shape, self._room(pair, region), strict=True):
            start = max(limits.start, min(int(middle) - side // 2, limits.stop - side))
            box.append(slice(start, min(start + side, limits.stop)))
        return tuple(box)


class WholePatches(Patches):
    """Patches that run on into the other rows, with a weight of 0, so as to have no false edge.

    A fourth channel holds the tomogram's number.
    """

    channels = 4

    def __init__(
        self, pairs: Sequence[HalfPair], sides: Shape, stride: int, held_out: bool
    ) -> None:
        super().__init__(pairs, sides, stride, held_out)
        self._numbers = {id(pair): number for number, pair in enumerate(pairs)}

    def _room(self, pair: HalfPair, region: Box) -> Box:
        return whole(pair.shape)

    def _fill(self, patch: Tensor, pair: HalfPair, box: Box) -> None:
        super()._fill(patch, pair, box)
        axis = tilt_axis(pair.shape)
        is_own = torch.zeros(pair.shape[axis] + self.shape[axis])
        for rows in self._rows_of(pair.shape):
            is_own[rows] = 1
        patch[2].movedim(axis, -1).mul_(is_own[box[axis].start :][: self.shape[axis]])
        patch[3] = self._numbers[id(pair)]


def _cells_in(pair: HalfPair, region: Box) -> tuple[np.ndarray, list[int]]:
    sides = zip(region, pair.cells.size, strict=True)
    grid = tuple(slice(side.start // size, -(-side.stop // size)) for side, size in sides)
    return pair.cells.usable[grid], [side.start for side in grid]


def _usable_voxels(pair: HalfPair, region: Box) -> int:
    return math.ceil(float(_cells_in(pair, region)[0].mean()) * math.prod(box_shape(region)))


class PatchPool:
    """Serves batches from a pool of patches on the device. For a GPU, a thread reads ahead.

    Step n's batch depends only on the seed and n, so a resumed run sees what an unbroken one does.
    """

    def __init__(self, load: Callable[[int], Tensor], steps_per_pool: int, device: torch.device):
        self._load, self._steps_per_pool, self._device = load, steps_per_pool, device
        self._reader = ThreadPoolExecutor(1)
        self._next: tuple[int, Future[Tensor]] | None = None
        self._current: tuple[int, Tensor] | None = None

    def at(self, step: int) -> Tensor:
        """Give the pool that serves a step."""
        index = step // self._steps_per_pool
        if self._current is None or self._current[0] != index:
            ready = self._next is not None and self._next[0] == index
            pool = self._next[1].result() if self._next and ready else self._load(index)
            self._current = index, pool.to(self._device)
            # On the CPU a reader would only take cores from the step, and stall its threads.
            if self._device.type != "cpu":
                self._next = index + 1, self._reader.submit(self._load, index + 1)
        return self._current[1]


def wedge_keeping_flip(mirror_axes: frozenset[int], rng: np.random.Generator) -> list[int]:
    """Draw `(z, y, x)` axes to flip. Flipping all three keeps any spectrum, and so any wedge."""
    mirrored = {axis for axis in sorted(mirror_axes) if rng.integers(2)}
    return sorted({0, 1, 2} - mirrored if rng.integers(2) else mirrored)
