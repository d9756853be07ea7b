"""Labels, as masks or as spheres around positions, and where in a volume each class is."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emrestore.contract.errors import UserError
from emrestore.contract.positions import Positions, ball_voxels
from emrestore.contract.volumes import Box, Shape, Volume, box_shape, describe
from emrestore.quality.components import blocks

MAX_CLASSES = 16
#: The radius of a particle's core, and of the background around it, as shares of its own.
CORE, _SHELL = 0.55, 1.3
_LEAST_CORE_RADIUS = 1.5
_SAMPLED_VOXELS = 2**12


@dataclass(frozen=True)
class Classes:
    """What a network tells apart. The background comes first.

    Particles that were given as positions have a second output, for their cores. Particles touch
    where their cores do not, so they are detected by those.
    """

    #: The number of each class in a mask.
    numbers: tuple[int, ...]
    #: The radius of each class but the background, if the labels were positions.
    radii: tuple[float, ...] = ()

    @property
    def outputs(self) -> int:
        """The network's number of outputs."""
        return len(self.numbers) + len(self.radii)

    @property
    def owners(self) -> list[int]:
        """The index of the class that each output belongs to."""
        return [*range(len(self.numbers)), *range(1, len(self.radii) + 1)]

    def least_voxels(self, index: int, axes: int) -> int:
        """Give the default size filter of a class: a share of its core, or only specks."""
        if not self.radii:
            return int(3**axes)
        return math.ceil(ball_voxels(core_radius(self.radii[index - 1]), axes) / 3)


def stored_classes(stored: Any) -> Classes:
    """Read the `classes` of a model's header. Only a segmentation model has them."""
    if not stored:
        raise UserError("--model restores images. Give one that emrestore segment has trained.")
    return Classes(tuple(stored["numbers"]), tuple(stored["radii"]))


def core_radius(radius: float) -> float:
    """Give the radius of a particle's core."""
    return max(CORE * radius, min(radius, _LEAST_CORE_RADIUS))


class Mask:
    """A volume of labels, whose values are checked as they are read."""

    def __init__(self, values: Volume, name: str) -> None:
        self._values, self.name, self.shape = values, name, tuple(values.shape)

    def __getitem__(self, box: Box) -> NDArray[np.uint8]:
        values = np.asarray(self._values[box])
        with np.errstate(invalid="ignore"):
            numbers = values.astype(np.uint8, copy=False)
        if values.dtype != np.uint8 and (wrong := numbers != values).any():
            raise UserError(
                f"{self.name} holds the value {values[wrong][0]:g}. Labels are whole numbers from "
                "0 to 255. If they were resampled, use nearest neighbours."
            )
        return numbers


class Spheres:
    """Positions as a volume of labels: 0 where unknown, and otherwise 1 more than the output.

    The background is a shell around each particle, and the box that holds their centres. With two
    axes each plane has its own discs and box.
    """

    def __init__(self, positions: Positions, shape: Shape, axes: int, classes: Classes) -> None:
        self.shape, self._axes, self._radii = shape, axes, positions.radii
        self._points = positions.points.copy()
        if axes == 2:
            self._points[:, 0] = self._points[:, 0].round().clip(0, shape[0] - 1)
        self._rims = np.searchsorted(classes.numbers, positions.labels) + 1
        self._to_core = len(classes.radii)
        planes = self._points[:, 0] * (axes == 2)
        groups = [self._points[planes == z].round().astype(int) for z in np.unique(planes)]
        self._boxes = [(group.min(axis=0), group.max(axis=0) + 1) for group in groups]

    def __getitem__(self, box: Box) -> NDArray[np.uint8]:
        labels = np.zeros(box_shape(box), np.uint8)
        corner = np.array([side.start for side in box])
        for ends in self._boxes:
            labels[tuple(map(slice, *np.maximum(0, np.subtract(ends, corner))))] = 1
        reach = (_SHELL * self._radii[:, None] + 1) * (self._axes == 3, 1, 1)
        centres = self._points - corner
        lows = np.ceil(centres - reach).clip(0, labels.shape).astype(int)
        highs = np.floor(centres + reach + 1).clip(0, labels.shape).astype(int)
        for index in np.flatnonzero((highs > lows).all(axis=1)):
            sides = tuple(map(slice, lows[index], highs[index]))
            squares = sum((axis - at) ** 2 for axis, at in zip(np.ogrid[sides], centres[index]))
            radius, rim, near = self._radii[index], self._rims[index], labels[sides]
            for value, within in (
                (1, reach[index, 2]),
                (rim, radius),
                (rim + self._to_core, core_radius(radius)),
            ):
                np.maximum(near, (squares <= within**2) * np.uint8(value), out=near)
        return labels


class Spots(NamedTuple):
    """A sample of labelled voxels, and how many voxels each stands for."""

    points: NDArray[np.int64]
    weights: NDArray[np.float64]


def find_spots(labels: Volume, with_zero: bool) -> dict[int, Spots]:
    """Read all of some labels, and sample the voxels of each value."""
    rng, boxes = np.random.default_rng(0), blocks(labels.shape, 3)
    parts: dict[int, list[Spots]] = defaultdict(list)
    for box in boxes:
        values = labels[box]
        for value in np.flatnonzero(np.bincount(values.ravel())).tolist():
            if value or with_zero:
                found = np.flatnonzero(values == value)
                count = min(len(found), max(64, _SAMPLED_VOXELS // len(boxes)))
                chosen = np.unravel_index(rng.choice(found, count, replace=False), values.shape)
                points = np.stack(chosen, axis=1) + [side.start for side in box]
                parts[value].append(Spots(points, np.full(count, len(found) / count)))
    return {value: Spots(*map(np.concatenate, zip(*parts[value]))) for value in sorted(parts)}


@dataclass(frozen=True)
class Labelled:
    """A `(z, y, x)` stack with its labels, and what messages call the two."""

    stack: Volume
    labels: Mask | Positions
    name: str
    labels_name: str

    def __post_init__(self) -> None:
        if isinstance(self.labels, Positions):
            self.labels.check_inside(self.stack.shape, self.labels_name, self.name)
        else:
            check_same_shape(self.labels, self.stack.shape, self.name)


def check_same_shape(labels: Mask, shape: Shape, name: str) -> None:
    """Refuse labels that are on another grid."""
    if labels.shape != tuple(shape):
        raise UserError(
            f"{name} is {describe(shape)} but its labels {labels.name} are "
            f"{describe(labels.shape)}. Give labels of the same shape, with 0 where nothing is "
            "labelled."
        )


@dataclass(frozen=True)
class Example:
    """A stack whose labels have been surveyed."""

    stack: Volume
    name: str
    labels: Volume
    #: The output for each value of `labels`, or -1 where unlabelled.
    table: NDArray[np.int8]
    #: By output.
    spots: dict[int, Spots]

    def outputs(self, box: Box) -> NDArray[np.int8]:
        """Read the output that each voxel should have."""
        return np.asarray(self.table[self.labels[box]])


def survey_labels(
    inputs: Sequence[Labelled], axes: int, zero_background: bool, known: Classes | None
) -> tuple[Classes, list[Example]]:
    """Find the classes, which must be among those that are `known`, and where they are."""
    names = inputs[0].labels_name + f" and {len(inputs) - 1} more" * (len(inputs) > 1)
    picks = [one.labels for one in inputs if isinstance(one.labels, Positions)]
    if 0 < len(picks) < len(inputs):
        raise UserError("Give --labels as masks or as positions, and not some of each.")
    table = np.full(256, -1, np.int8)
    volumes: list[Any] = [one.labels for one in inputs]
    if picks:
        classes = _among(_picked_classes(Positions.joined(picks), names), known, names)
        volumes = [Spheres(p, one.stack.shape, axes, classes) for p, one in zip(picks, inputs)]
        table[1 : classes.outputs + 1] = range(classes.outputs)
    spots = [find_spots(volume, zero_background and not picks) for volume in volumes]
    if not picks:
        numbers = sorted({number for found in spots for number in found})
        check_numbers(numbers, zero_background, names)
        classes = _among(Classes(tuple(numbers)), known, names)
        table[list(classes.numbers)] = range(len(classes.numbers))
    return classes, [
        Example(one.stack, one.name, volume, table, {int(table[v]): s for v, s in found.items()})
        for one, volume, found in zip(inputs, volumes, spots, strict=True)
        if found
    ]


def check_numbers(numbers: Sequence[int], zero_background: bool, name: str) -> None:
    """Refuse masks whose labelled values are not a background and a few classes."""
    meaning = "0 is unlabelled, 1 is the background, and 2 and up are classes."
    way_out = f"{meaning} If 0 is your background, add --zero-background."
    if zero_background:
        way_out = "With --zero-background, 0 is the background and all else are classes."
    if len(numbers) < 2:
        found = f"only one class, {numbers[0]}" if numbers else "nothing but 0"
        raise UserError(f"The labels in {name} hold {found}. {way_out}")
    if len(numbers) > MAX_CLASSES + 1:
        raise UserError(
            f"The labels in {name} hold {len(numbers)} values, and the limit is {MAX_CLASSES} "
            "classes. Give all objects of one kind the same number."
        )
    if numbers[0] != (not zero_background):
        raise UserError(f"The labels in {name} mark no background. {way_out}")


def _picked_classes(picks: Positions, name: str) -> Classes:
    numbers = np.unique(picks.labels).tolist()
    if not 0 < len(numbers) <= MAX_CLASSES:
        found = f"over {MAX_CLASSES} classes" if numbers else "no positions"
        raise UserError(f"There are {found} in {name}.")
    if not (picks.radii > 0).all():
        raise UserError(f"The positions in {name} need the particles' --radius, in voxels.")
    radii = [float(np.median(picks.radii[picks.labels == number])) for number in numbers]
    return Classes((int(numbers[0] > 1), *numbers), tuple(radii))


def _among(found: Classes, known: Classes | None, name: str) -> Classes:
    if known is None:
        return found
    if bool(found.radii) != bool(known.radii):
        kind = "positions" if known.radii else "masks"
        raise UserError(f"--model learnt from {kind}, so it can be fine-tuned only on {kind}.")
    if found.numbers[0] != known.numbers[0] or set(found.numbers) - set(known.numbers):
        raise UserError(
            f"The labels in {name} are {found.numbers}, but --model knows {known.numbers}."
        )
    radii = dict(zip(known.numbers[1:], known.radii)) | dict(zip(found.numbers[1:], found.radii))
    return replace(known, radii=tuple(radii.values()))


class Cut(NamedTuple):
    """The labels that are held out: those from `at` on along an axis, or those before it."""

    axis: int
    at: int
    is_after: bool

    def holds(self, indices: Any) -> Any:
        """Tell which indices along the axis are held out."""
        return (indices >= self.at) == self.is_after


def choose_cut(examples: Sequence[Example], share: float) -> Cut | None:
    """Cut across y or x, so that about `share` of every class is held out. None if none does."""
    outputs = sorted({output for example in examples for output in example.spots})
    pooled = [
        Spots(*map(np.concatenate, zip(*(e.spots[output] for e in examples if output in e.spots))))
        for output in outputs
    ]
    best, least_miss = None, math.log(2.5)
    for axis in (1, 2) if share else ():
        size = max(example.stack.shape[axis] for example in examples)
        counts = np.array([np.bincount(p[:, axis], weights, size) for p, weights in pooled])
        before = counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True)
        for is_after, held in ((True, 1 - before), (False, before)):
            misses = np.abs(np.log(np.maximum(held, 1e-9) / share)).max(axis=0)
            misses[held.max(axis=0) > 0.7] = np.inf
            if misses.min() < least_miss:
                best, least_miss = Cut(axis, int(misses.argmin()) + 1, is_after), misses.min()
    return best
