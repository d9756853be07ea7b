"""What the numerical folders know of a volume: its shape, and how to read a box of it."""

from __future__ import annotations

from typing import Any, Iterable, Protocol, Tuple

Shape = Tuple[int, ...]
Box = Tuple[slice, ...]


class Volume(Protocol):
    """A `(z, y, x)` array, in memory or mapped from a file."""

    @property
    def shape(self) -> Shape:
        """The size along each axis."""

    def __getitem__(self, box: Box, /) -> Any: ...


def whole(shape: Shape) -> Box:
    """Give the box that covers a volume."""
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> Shape:
    """Give a box's sides."""
    return tuple(side.stop - side.start for side in box)


def relative(inner: Box, outer: Box) -> Box:
    """Express a box in the coordinates of another that holds it."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer))


def centred(shape: Shape, sides: Iterable[int]) -> Box:
    """Give the box in the middle of a volume that has these sides, or else the volume's own."""
    return tuple(slice(max(0, n - m) // 2, min(n, (n + m) // 2)) for n, m in zip(shape, sides))


def grown(box: Box, margin: int, shape: Shape, stride: int = 1) -> Box:
    """Widen a box by a margin and then out to multiples of `stride`, but not beyond `shape`."""
    return tuple(
        slice(
            max(0, (side.start - margin) // stride * stride),
            min(size, round_up(side.stop + margin, stride)),
        )
        for side, size in zip(box, shape)
    )


def pieces(side: slice, size: int) -> list[slice]:
    """Cut a range into parts of `size`, and a last one that may be shorter."""
    return [slice(at, min(at + size, side.stop)) for at in range(side.start, side.stop, size)]


def coarser(box: Box, factor: int) -> Box:
    """Give the cells that a box touches, on a grid `factor` times as coarse."""
    return tuple(slice(side.start // factor, -(-side.stop // factor)) for side in box)


def round_up(size: int, multiple: int) -> int:
    """Give the first multiple that is at least `size`."""
    return -(-size // multiple) * multiple


def describe(shape: Shape) -> str:
    """Write a shape as messages show it, such as 300×928×960."""
    return "×".join(map(str, shape))
