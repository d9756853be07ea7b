"""Reading an image or a single volume as a network wants it, and measuring its grey scale."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from emrestore.contract.volumes import Box, Shape, Volume, grown, relative
from emrestore.learning.padding import RUN_VOXELS, find_padding
from emrestore.learning.scanning import check_finite

Array = NDArray[np.float32]

#: The noise of a narrower image cannot be measured.
LEAST_MEASURED_SIDE = 6
_WINDOW_SIDES = {2: (320, 320), 3: (96, 160, 160)}
_SAMPLED_IMAGES, _BLOCK = 12, 16
# Sparse counts have long runs of zeros too, but not side by side.
_PADDING_WIDTH = 4
# Chance moves the measured grain either way, and texture raises it.
_SAME_GRAIN = 0.93, 1.12


class Look(NamedTuple):
    """An image's grey scale. All but `std` are of its flatter parts, where `grain` is the noise."""

    level: float
    std: float
    grain: float
    #: The noise's power at the highest frequency along y and along x, over that along both.
    streaks: tuple[float, float]

    def unit(self, typical: Mapping[str, float]) -> float:
        """Give the divisor that leaves this image as noisy as a model's typical one."""
        ratio = self.grain / typical["grain"]
        return typical["std"] * (1 if _SAME_GRAIN[0] < ratio < _SAME_GRAIN[1] else ratio)


@dataclass(frozen=True)
class Plane:
    """What a network restores as a whole: plane `z` of a stack or, if that is None, a volume."""

    stack: Volume
    z: int | None
    #: What messages call the stack.
    name: str

    def __str__(self) -> str:
        alone = self.z is None or self.stack.shape[0] == 1
        return self.name if alone else f"{self.name} (plane {self.z}, from 0)"

    @property
    def shape(self) -> Shape:
        """The size as `(y, x)` or `(z, y, x)`."""
        return tuple(self.stack.shape[self.z is not None :])

    def in_stack(self, box: Box) -> Box:
        """Give a box its z."""
        return box if self.z is None else (slice(self.z, self.z + 1), *box)

    def read(self, box: Box) -> Array:
        """Read a box, and refuse values that are not finite."""
        place = self.in_stack(box)
        values = np.array(self.stack[place], np.float32)
        for z, plane in enumerate(values, start=place[0].start):
            check_finite(plane, (z, place[1].start, place[2].start), self.name)
        return values if self.z is None else values[0]

    def read_marked(self, box: Box) -> Array:
        """Read a box, with NaN in its padding."""
        context = (*box[:-2], *grown(box, RUN_VOXELS + _PADDING_WIDTH, self.shape)[-2:])
        values = self.read(context)
        if (runs := find_padding(values, values)) is not None:
            size = (1,) * (values.ndim - 2) + (_PADDING_WIDTH,) * 2
            values[ndimage.grey_opening(runs, size, mode="constant")] = np.nan
        return values[relative(box, context)]

    def windows(self) -> list[Box]:
        """Cut it into boxes of about one size, each of which holds many patches."""
        axes = []
        for size, side in zip(self.shape, _WINDOW_SIDES[len(self.shape)], strict=True):
            count = -(-size // side)
            axes.append([slice(size * i // count, size * (i + 1) // count) for i in range(count)])
        return list(itertools.product(*axes))

    @cached_property
    def look(self) -> Look | None:
        """Its grey scale, from a sample. None if it is constant, or too small to tell."""
        boxes = self.windows()
        if self.z is None:
            slices = [
                (slice(z, z + 1), *b[1:]) for b in boxes for z in range(b[0].start, b[0].stop)
            ]
            boxes = sorted(slices, key=lambda box: box[0].start)
        # A sample may meet only padding, so the search goes on through the rest.
        order = np.random.default_rng(0).permutation(len(boxes))
        found = (_block_figures(self.read(boxes[index]).squeeze()) for index in order)
        parts = list(itertools.islice((part for part in found if part.size), _SAMPLED_IMAGES))
        if not parts:
            return None
        means, variances, textures, *powers = np.concatenate(parts, axis=1)
        flat = textures <= np.quantile(textures, min(1, max(0.4, 48 / len(textures))))
        level, both, along_y, along_x = np.median(
            np.array([means, *powers])[:, flat], axis=1
        ).tolist()
        std = float(np.sqrt(means.var() + variances.mean()))
        return Look(level, std, both**0.5, (along_y / both, along_x / both))


def planes_of(stack: Volume, name: str, axes: int) -> list[Plane]:
    """Give a stack's planes or, with three axes, the stack itself."""
    return [Plane(stack, z, name) for z in (range(stack.shape[0]) if axes == 2 else [None])]


def typical_look(looks: Sequence[Look]) -> dict[str, float]:
    """Give the normalisation that a model stores."""
    grain = float(np.median([look.grain for look in looks]))
    return {
        "mean": float(np.median([look.level for look in looks])),
        "std": grain * float(np.median([look.std / look.grain for look in looks])),
        "grain": grain,
    }


def finest_detail(image: NDArray[Any], axes: Sequence[int] = (-2, -1)) -> NDArray[Any]:
    """Keep the highest frequencies along some axes. White noise keeps its variance."""
    for axis in axes:
        image = np.diff(image, 3, axis) / 20**0.5
    return image


def blocks_of(image: NDArray[Any], side: int) -> NDArray[Any]:
    """Cut an image into `(count, rows, columns)` blocks, and drop what is left over."""
    rows, columns = (min(side, size) for size in image.shape)
    whole = image[: len(image) // rows * rows, : image.shape[1] // columns * columns]
    return (
        whole.reshape(len(whole) // rows, rows, -1, columns)
        .swapaxes(1, 2)
        .reshape(-1, rows, columns)
    )


def _block_figures(image: Array) -> NDArray[np.float64]:
    """Give the mean, variance, texture and three powers of detail of each block that has noise."""
    if image.ndim < 2 or min(image.shape) < LEAST_MEASURED_SIDE:
        return np.empty((6, 0))
    values = image.astype(np.float64)
    details = [finest_detail(values, axes) for axes in ((0, 1), (0,), (1,))]
    rows, columns = details[0].shape
    values, *details = (blocks_of(a[:rows, :columns], _BLOCK) for a in (values, *details))
    powers = [np.square(detail).mean((1, 2)) for detail in details]
    textures = values.mean(1).var(1) + values.mean(2).var(1)
    figures = np.stack([values.mean((1, 2)), values.var((1, 2)), textures, *powers])
    return figures[:, (figures[1] > 0) & (powers[0] > 0)]
