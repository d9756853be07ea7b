"""Bringing two images of one field together: in place, in brightness and in contrast."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, Shape, Volume, box_shape, centred, relative
from emrestore.learning.planes import Array, Plane, finest_detail
from emrestore.learning.windows import LEAST_SIDE
from emrestore.sem.registration import Registration, contrast_ratio, overlap, register, shifted

_MIDDLE_SIDE, _BLOCK = 1024, 8
# A half shares 0.71 of its noise with the sum, and independent images share next to none.
_SHARED_DETAIL = 0.6
# A frame shares 0.35 with a mean of eight. A sharp specimen's own detail gives about 0.2.
_SHARED_WITH_TARGET = 0.3
# Real pairs of scans reach 0.7 pixels.
_MOST_WARP = 2.0
# Exposures may differ, but 8 and 12 bits do so 16-fold.
_MOST_CONTRAST_RATIO = 5
_CHECKED_PLANES = 15


class Match:
    """How one plane lies on another, judged by their middles."""

    def __init__(self, fixed: Plane, moving: Plane) -> None:
        self.fixed, self.moving = fixed, moving
        self._shape = tuple(map(min, fixed.shape, moving.shape))
        self._middle = centred(self._shape, (_MIDDLE_SIDE,) * 2)
        self.found: Registration = register(fixed.read(self._middle), moving.read(self._middle))
        #: The shift, to the nearest whole pixel.
        self.steps = [round(part) * self.found.registered for part in self.found.shift]

    def shared(self, box: Box) -> tuple[Box, Box]:
        """Give the part of a box that both planes hold, in the coordinates of each."""
        ends = [
            (max(side.start, limit.start), min(side.stop, limit.stop))
            for side, limit in zip(box, overlap(self._shape, [self.steps]))
        ]
        here = tuple(slice(start, max(start, stop)) for start, stop in ends)
        return here, tuple(slice(s.start - n, s.stop - n) for s, n in zip(here, self.steps))

    @property
    def shared_noise(self) -> float:
        """How strongly the two correlate in their finest detail, which is noise."""
        first, second = (finest_detail(image).ravel() for image in self._middles())
        return abs(float(first @ second)) / (math.sqrt((first @ first) * (second @ second)) or 1)

    @property
    def warp(self) -> float:
        """By how many pixels the shifts of the quadrants differ, as far as they can be found."""
        fixed, moving = self._middles()
        halves = [(slice(0, size // 2), slice(size // 2, size)) for size in fixed.shape]
        found = (register(fixed[box], moving[box]) for box in itertools.product(*halves))
        overall = np.subtract(self.found.shift, self.steps)
        shifts = np.array([overall, *(one.shift for one in found if one.registered)])
        return float(np.ptp(shifts, axis=0).max())

    @property
    def contrast_ratio(self) -> float:
        """How many times wider one's grey scale is than the other's."""
        return contrast_ratio(*self._middles())

    @property
    def is_blank(self) -> bool:
        """Whether both are constant."""
        return not any(np.ptp(image) for image in self._middles())

    @cached_property
    def gain(self) -> float:
        """The factor that gives the moving plane the fixed one's contrast."""
        fixed, moving = (_block_means(image) for image in self._middles())
        # Noise would flatten a plain regression. The next row of blocks has noise of its own.
        around = moving[2:] + moving[:-2]
        shared, own = (float(np.sum(blocks[1:-1] * around)) for blocks in (fixed, moving))
        if shared > 0 and own > 0.4 * np.sum(moving**2):
            return shared / own
        return float(fixed.std() / (moving.std() or 1))

    def _middles(self) -> list[np.ndarray]:
        here, there = self.shared(self._middle)
        return [self.fixed.read(here).astype(float), self.moving.read(there).astype(float)]

    def window(self, box: Box, finely: bool) -> Array:
        """Read the moving plane as it lies on a box of the fixed one, with NaN where it has none.

        `finely` registers this box on its own and to a fraction of a pixel, which follows drift.
        """
        (here, there), result = self.shared(box), np.full(box_shape(box), np.nan, np.float32)
        if min(box_shape(here)) < LEAST_SIDE:
            return result
        fixed, moving = self.fixed.read(here), self.moving.read(there)
        valid = ~np.isnan(self.moving.read_marked(there))
        if finely:
            local = register(fixed, moving)
            rest = local.shift if local.registered else np.subtract(self.found.shift, self.steps)
            moving, inside = shifted(moving, list(rest)), np.zeros_like(valid)
            inside[overlap(moving.shape, [list(rest)])] = True
            valid = inside & np.roll(valid, np.round(rest).astype(int), (0, 1))
        if valid.any():
            moving = self.gain * (moving - moving[valid].mean()) + fixed[valid].mean()
            result[relative(here, box)] = np.where(valid, moving, np.nan)
        return result


def _block_means(image: np.ndarray) -> np.ndarray:
    rows, columns = (size // _BLOCK for size in image.shape)
    blocks = image[: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, columns, _BLOCK)
    means = blocks.mean((1, 3))
    return np.asarray(means - means.sum() / max(1, means.size))


def cut_with_targets(
    plane: Plane, targets: Sequence[Plane], boxes: Sequence[Box], trust: bool = False
) -> Iterator[Array]:
    """Read windows of a fast scan, each with the mean of its registered slow scans."""
    matches = [Match(plane, target) for target in targets]
    for match in matches:
        if not match.found.registered:
            raise UserError(
                f"{match.moving} does not register on {plane}: no shift makes them agree better "
                "than chance. Give scans of one field, at one magnification and rotation."
            )
        if match.shared_noise > (_SHARED_DETAIL if trust else _SHARED_WITH_TARGET):
            raise UserError(
                f"{plane} and {match.moving} share their noise, so CARE would learn to keep it. "
                "Give a target that does not include the input's frame or, if this one does not, "
                "--trust-halves."
            )
        if not trust and (warp := match.warp) > _MOST_WARP:
            raise UserError(
                f"{match.moving} is rotated, magnified or distorted against {plane}, or shows "
                f"another section: the shifts of its quarters differ by {warp:.1f} pixels, so CARE "
                "would learn to blur. Align the two first, or go on with --trust-halves."
            )
    for box in boxes:
        mean = np.mean([match.window(box, finely=True) for match in matches], axis=0)
        yield np.stack([plane.read_marked(box), mean])


def cut_with_neighbour(plane: Plane, neighbour: Plane, boxes: Sequence[Box]) -> Iterator[Array]:
    """Read windows of a tilt, each with the next tilt. Tilts that do not register give none."""
    match = Match(plane, neighbour)
    if match.found.registered and match.shared_noise <= _SHARED_DETAIL:
        for box in boxes:
            yield np.stack([plane.read_marked(box), match.window(box, finely=True)])


class _Computed:
    """A `Volume` whose planes are computed as they are read."""

    def __init__(self, shape: Shape, read: Callable[[int, Box], Array]) -> None:
        self.shape, self._read = shape, read

    def __getitem__(self, box: Box) -> Array:
        return np.stack([self._read(z, box[1:]) for z in range(box[0].start, box[0].stop)])


class ImagePair:
    """Two stacks of images with independent noise. Drift between them is undone in whole pixels.

    An odd plane that does not register on its even one is not used, unless there is `trust`.
    """

    def __init__(self, even: Volume, odd: Volume, names: tuple[str, str], trust: bool) -> None:
        self._stacks, self._names, self._trust = (even, odd), names, trust
        self._matches: dict[int, Match] = {}
        #: The odd stack as it lies on the even one, which stands in where it has no data.
        self.odd: Volume = _Computed(even.shape, self._read_odd)
        self.mean: Volume = _Computed(even.shape, self._read_mean)

    def check(self) -> None:
        """Refuse two stacks that share their noise, or that do not show one specimen."""
        count, (even, odd) = self._stacks[0].shape[0], self._names
        sample = np.linspace(0, count - 1, min(count, _CHECKED_PLANES)).round().astype(int).tolist()
        matches = [match for match in map(self._match, sample) if not match.is_blank]
        if any(match.shared_noise > (0.99 if self._trust else _SHARED_DETAIL) for match in matches):
            raise UserError(
                f"{even} and {odd} share their noise, as copies do, or a half and the full sum. "
                "Give images from different frames or exposures or, if these are, --trust-halves."
            )
        failed = sum(not match.found.registered for match in matches)
        if not self._trust and 2 * failed > len(matches):
            where = f" in {failed} of the {len(matches)} planes tried" * (count > 1)
            raise UserError(
                f"{even} and {odd} do not show the same specimen{where}: no shift makes them agree "
                "better than chance. Give images of the same fields in the same order, or go on "
                "with --trust-halves."
            )
        ratio = float(np.median([match.contrast_ratio for match in matches] or [1]))
        if ratio > _MOST_CONTRAST_RATIO:
            raise UserError(
                f"The grey scales of {even} and {odd} differ {ratio:.3g}-fold. Save both with the "
                "same bit depth and scaling."
            )

    def notes(self) -> list[str]:
        """Tell which of the planes that have been read did not register."""
        failed = [
            z for z, m in sorted(self._matches.items()) if not (m.found.registered or m.is_blank)
        ]
        if not failed:
            return []
        done = (
            "They were averaged all the same."
            if self._trust
            else "Only the even half was used there. If they are just faint, give --trust-halves."
        )
        return [
            f"The halves do not register in plane(s) {', '.join(map(str, failed))}, from 0. {done}"
        ]

    def cut(self, z: int, boxes: Sequence[Box]) -> Iterator[Array]:
        """Read windows of both, with one brightness and contrast and the mean that they had."""
        match = self._match(z)
        for box in boxes if self._trust or match.found.registered else ():
            both = np.stack([match.fixed.read_marked(box), match.window(box, finely=False)])
            yield self._read_mean(z, box) + (both - both[::-1]) * np.float32(
                (1 + 1 / match.gain) / 4
            )

    def _match(self, z: int) -> Match:
        if z not in self._matches:
            self._matches[z] = Match(*map(Plane, self._stacks, (z, z), self._names))
        return self._matches[z]

    def _read_odd(self, z: int, box: Box) -> Array:
        match = self._match(z)
        (here, there), values = match.shared(box), match.fixed.read(box)
        if (self._trust or match.found.registered) and all(box_shape(here)):
            values[relative(here, box)] = match.moving.read(there)
        return values

    def _read_mean(self, z: int, box: Box) -> Array:
        return (self._match(z).fixed.read(box) + self._read_odd(z, box)) / 2
