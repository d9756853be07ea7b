"""The images that Noise2Void and CARE are given, from files or from arrays."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Volume, describe

#: What a model learns from: single images, slow scans, even and odd images, or the next tilt.
Pairing = Literal["alone", "targets", "halves", "neighbours"]


@dataclass(frozen=True)
class Named:
    """A `(z, y, x)` stack, and what messages call it."""

    stack: Volume
    name: str


@dataclass(frozen=True)
class Scene(Named):
    """An input, whose pixels have not been looked at yet, and the other images of its field."""

    is_volume: bool = False
    pixel_size_angstrom: float | None = None
    odd: Named | None = None
    targets: tuple[Named, ...] = ()
    #: The planes in the order of their tilt angles, if those are known.
    order: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        shape = self.stack.shape
        if self.odd and self.odd.stack.shape != shape:
            raise self._misfit(self.odd, "Give two halves of one size.")
        for target in self.targets:
            planes, height, width = target.stack.shape
            # Data bars may differ in height.
            if width != shape[2] or abs(height - shape[1]) > shape[1] / 4:
                raise self._misfit(target, "Scan both with the same number of pixels.")
            if shape[0] not in (1, planes):
                raise self._misfit(target, "Give a target plane for each plane of the input.")

    def _misfit(self, other: Named, way_out: str) -> UserError:
        return UserError(
            f"{self.name} is {describe(self.stack.shape)} but {other.name} is "
            f"{describe(other.stack.shape)}. {way_out}"
        )


def named_stack(values: Any, name: str) -> Named:
    """View an image or a stack as `(z, y, x)`, and refuse anything else."""
    array = np.asarray(values)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
        raise UserError(
            f"{name} must be a real (y, x) or (z, y, x) array, not {array.dtype} of shape "
            f"{array.shape}."
        )
    return Named(array.reshape(-1, *array.shape[-2:]), name)
