"""The images that FIT learns from: drawing pieces of them, and keeping some out of training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Shape, Volume
from emrestore.tomography.slices import circle

# One image in so many is held out, in one run at the end of each file, since neighbours are alike.
_HELD_OUT_ONE_IN = 12
# With fewer images than this, mirroring them gains more than it loses of their orientation.
_PLENTY = 2000
_DRAWS = 20


class Reference(NamedTuple):
    """A stack of images, or with `axis` 1 a volume's slices across the tilt axis."""

    name: str
    stack: Volume
    axis: int

    @property
    def shape(self) -> Shape:
        """The size of one image."""
        return self.stack.shape[1 - self.axis], self.stack.shape[2]


class References:
    """All the images, read as they are needed."""

    def __init__(self, sources: Sequence[Reference], either_sign: bool = False) -> None:
        self._sources, self._either_sign = sources, either_sign
        counts = [source.stack.shape[source.axis] for source in sources]
        every = np.array([(index, n) for index, count in enumerate(counts) for n in range(count)])
        if max(counts) >= _HELD_OUT_ONE_IN:
            held_out = every[:, 1] >= [
                counts[i] - counts[i] // _HELD_OUT_ONE_IN for i in every[:, 0]
            ]
        else:
            held_out = np.arange(len(every)) >= len(every) - len(every) // _HELD_OUT_ONE_IN
        self._images = {False: every[~held_out], True: every[held_out]}
        self.count, self.has_held_out = len(every), bool(held_out.any())
        #: The size that every image has, at least.
        self.shape: Shape = tuple(np.min([source.shape for source in sources], axis=0).tolist())

    def draw(
        self, rng: np.random.Generator, count: int, shape: Shape, held_out: bool = False
    ) -> Tensor:
        """Give `(count, *shape)` pieces that are not flat. An image too narrow is mirrored on."""
        pieces: list[NDArray[Any]] = []
        for _ in range(_DRAWS * count):
            index, number = self._images[held_out][rng.integers(len(self._images[held_out]))]
            piece = self._piece(self._sources[index], number, shape, rng)
            if not np.isfinite(piece).all():
                raise UserError(f"{self._sources[index].name} has values that are not finite.")
            pieces += [piece] * bool(np.ptp(piece))
            if len(pieces) == count:
                return torch.from_numpy(np.stack(pieces))
        raise UserError(f"Nearly all of {self._sources[0].name} and the other references is flat.")

    def are_round(self) -> bool:
        """Tell whether the images are zero outside their inscribed circle, as in CT."""
        if any(source.shape != self.shape for source in self._sources) or max(self.shape) > 1024:
            return False
        images = self.draw(np.random.default_rng(0), 32, self.shape)
        return bool(images[:, circle(self.shape) == 0].abs().max() <= 1e-6 * images.abs().max())

    def _piece(self, source: Reference, number: int, shape: Shape, rng: np.random.Generator) -> Any:
        starts = [
            int(rng.integers(max(0, size - side) + 1)) for size, side in zip(source.shape, shape)
        ]
        box = [
            slice(start, min(start + side, size))
            for start, side, size in zip(starts, shape, source.shape)
        ]
        box.insert(source.axis, slice(number, number + 1))
        piece = np.asarray(source.stack[tuple(box)], np.float32).squeeze(source.axis)
        if piece.shape != shape:
            lacking = np.subtract(shape, piece.shape)
            piece = np.pad(piece, [(n // 2, n - n // 2) for n in lacking], "reflect")
        if self.count < _PLENTY or source.axis:
            piece = piece[:: rng.choice([1, -1]), :: rng.choice([1, -1])]
            piece = (
                piece.T if shape[0] == shape[1] and not source.axis and rng.integers(2) else piece
            )
        return piece * np.float32(rng.choice([1, -1])) if self._either_sign else piece
