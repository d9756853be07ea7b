"""Applying 3D layers to a stream of planes, for prediction.

A network that is swept through a volume holds only the planes that its layers still need, and
computes none twice. A plane is `(batch, channel, height, width)`, with channels last in memory.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, linear, max_pool2d

from emrestore.contract.volumes import Box, box_shape
from emrestore.learning.networks.base import Block, cropped

Planes = Iterator[Tensor]
#: Below so many pixels a plane, the cost of each call begins to count, and memory does not.
SMALL_PLANE = 2**15
# The kernel's side of Winograd's F(4, 3), at the points 0, 1, -1, 2, -2 and infinity.
_WINOGRAD = [[24, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]


@dataclass(frozen=True)
class Sweep:
    """Layers on the planes across one axis. Boxes and kernels are given in z-y-x."""

    axis: int

    @classmethod
    def of(cls, volumes: Tensor) -> "Sweep":
        """Choose the largest planes that count as small, or else the smallest."""
        sizes = plane_sizes(volumes)
        small = [size for size in sizes if size <= SMALL_PLANE]
        return cls(sizes.index(max(small, default=min(sizes))))

    def planes(self, volumes: Tensor) -> Planes:
        """Cut `(batch, channel, z, y, x)` volumes up."""
        return map(_channels_last, volumes.unbind(2 + self.axis))

    def joined(self, planes: Planes, box: Box) -> Tensor:
        """Put the planes of a box together again."""
        first = next(planes)
        result = first.new_empty(len(first), *box_shape(box), first.shape[1]).movedim(-1, 1)
        for index, plane in enumerate(itertools.chain([first], planes)):
            result.select(2 + self.axis, index).copy_(plane)
        return result

    def cropped(self, planes: Planes, box: Box) -> Planes:
        """Keep a box."""
        along, across = self._split(box)
        return (cropped(one, across) for one in itertools.islice(planes, along.start, along.stop))

    def forked(self, planes: Planes, box: Box) -> tuple[Planes, Planes]:
        """Give the planes twice: whole, and cropped to a box. Neither may be changed in place."""
        (along, across), numbered = self._split(box), enumerate(planes)
        # itertools.tee would hold on to 57 planes at a time.
        all_of_them, inside = deque[Tensor](), deque[Tensor]()

        def read(queue: deque[Tensor]) -> Planes:
            while True:
                while queue:
                    yield queue.popleft()
                if (one := next(numbered, None)) is None:
                    return
                all_of_them.append(one[1])
                if along.start <= one[0] < along.stop:
                    inside.append(cropped(one[1], across))

        return read(all_of_them), itertools.islice(read(inside), along.stop - along.start)

    def convolved(
        self, planes: Planes, weight: Tensor, bias: Tensor | None, lead: int = 0
    ) -> Planes:
        """Convolve with an odd kernel and zero padding.

        Planes may be made four at a time. A layer whose `lead` is one more than that of the layer
        before has all that it needs as soon as that one has made its four.
        """
        taps = weight.movedim(2 + self.axis, 0)
        if len(taps) == 1:
            matrix = weight.flatten(1)
            return (linear(one.movedim(1, -1), matrix, bias).movedim(-1, 1) for one in planes)
        # cuDNN has its own shortcuts, and half precision is too coarse for this one.
        if len(taps) == 3 and weight.shape[1] > 1 and weight.is_cpu:
            return _by_winograd(planes, taps, bias, lead % 4)
        kernel, radius = _stacked(taps.unbind()), len(taps) // 2
        windows = _windows(planes, 1, radius)
        return (conv2d(_stacked(near), kernel, bias, padding=radius) for near, _ in windows)

    def through(self, planes: Planes, layer: nn.Module, lead: int = 0) -> Planes:
        """Apply a convolution of odd size and stride 1, or one of size and stride 2."""
        assert isinstance(layer, nn.Conv3d | nn.ConvTranspose3d)
        if layer.stride[0] == 1:
            return self.convolved(planes, layer.weight, layer.bias, lead)
        taps = layer.weight.unbind(2 + self.axis)
        if layer.transposed:
            kernels = list(map(_channels_last, taps))
            return (conv_transpose2d(one, k, layer.bias, 2) for one in planes for k in kernels)
        kernel = _stacked(taps)
        return (conv2d(_stacked(both), kernel, layer.bias, 2) for both in zip(planes, planes))

    def through_block(self, planes: Planes, block: nn.Module, keep: Box) -> Planes:
        """Give a box of a residual block's result."""
        assert isinstance(block, Block)
        planes, skip = self.forked(planes, keep)
        planes = map(Tensor.relu_, self.through(planes, block.first))
        return added(self.cropped(self.through(planes, block.second, 1), keep), skip)

    def enlarged_and_convolved(self, planes: Planes, weight: Tensor) -> Planes:
        """Repeat each voxel twice along each axis, and convolve.

        Taps that meet copies of one voxel are added up first, which leaves 8 of 27.
        """
        taps, radius = weight.movedim(2 + self.axis, 0), weight.shape[-1] // 2
        for axis, sides in ((-1, (1, 1)), (-2, (0, 0, 1, 1))):
            padded = nn.functional.pad(taps, sides)
            taps = padded.unfold(axis, 2, 1).sum(-1).flip(axis)
        reach, kernels = (radius + 1) // 2, []
        for parity in (0, 1):
            sources = reach + (parity + torch.arange(len(taps), device=taps.device) - radius) // 2
            used = slice(reach + (parity - radius) // 2, reach + (parity + radius) // 2 + 1)
            sums = [taps[sources == source].sum(0) for source in range(used.start, used.stop)]
            kernels.append((used, _channels_last(torch.cat(sums, 1).transpose(0, 1))))
        for near, _ in _windows(planes, 1, reach):
            for used, kernel in kernels:
                yield conv_transpose2d(_stacked(near[used]), kernel, None, 2, radius)

    def _split(self, box: Box) -> tuple[slice, Box]:
        return box[self.axis], box[: self.axis] + box[self.axis + 1 :]


def plane_sizes(volumes: Tensor) -> list[int]:
    """Count the pixels of a plane across each axis."""
    return [math.prod(volumes.shape[2:]) // side for side in volumes.shape[2:]]


def pooled(planes: Planes) -> Planes:
    """Take the largest of each 2×2×2 block."""
    return (max_pool2d(torch.maximum(*both), 2) for both in zip(planes, planes))


def added(planes: Planes, others: Planes) -> Planes:
    """Add other planes, in place."""
    return map(Tensor.add_, planes, others)


def _channels_last(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also marks a tensor of one channel."""
    return torch.empty_like(tensor, memory_format=torch.channels_last).copy_(tensor)


def _stacked(planes: Sequence[Tensor]) -> Tensor:
    """Join planes, or their kernels, along the channels."""
    return torch.cat([one.movedim(1, -1) for one in planes], -1).movedim(-1, 1)


def _windows(
    planes: Planes, size: int, margin: int, lead: int = 0
) -> Iterator[tuple[list[Tensor], slice]]:
    """Yield `size` planes at a time between margins, and which of them are not zeros outside.

    The first window begins `lead` planes before the first plane.
    """
    near = [next(planes)]
    zeros = [torch.zeros_like(near[0])]
    near, length = zeros * (margin + lead) + near, size + 2 * margin
    while len(near := near + list(itertools.islice(planes, length - len(near)))) > margin:
        yield near + zeros * (length - len(near)), slice(lead, len(near) - margin)
        near, lead = near[size:], 0


def _by_winograd(planes: Planes, taps: Tensor, bias: Tensor | None, lead: int) -> Planes:
    """Give four planes for six 2D convolutions instead of twelve (Lavin and Gray, 2016)."""
    mixed = torch.tensordot(torch.tensor(_WINOGRAD).to(taps) / 24, taps, 1)
    k0, k1, k2, k3, k4, k5 = map(_channels_last, mixed)
    spare: list[Tensor] = []

    def four(
        d0: Tensor, d1: Tensor, d2: Tensor, d3: Tensor, d4: Tensor, d5: Tensor
    ) -> list[Tensor]:
        # The sums are bound by memory, so they work in place. A pair of products becomes its sum
        # and half its difference.
        a, b = spare[:] = spare or [_channels_last(d0), _channels_last(d0)]
        torch.sub(d4, d2, alpha=4, out=a)
        torch.sub(d3, d1, alpha=4, out=b)
        y1 = conv2d(a.add_(b), k1, bias, padding=1)
        y2 = conv2d(a.sub_(b, alpha=2), k2, padding=1)
        y1.sub_(y2.add_(y1), alpha=0.5)
        torch.sub(d4, d2, out=a)
        y0 = conv2d(torch.sub(d0, d2, out=b).add_(a, alpha=0.25), k0, padding=1).add_(y2)
        torch.sub(d3, d1, out=b)
        y3 = conv2d(a.add_(b, alpha=2), k3, padding=1)
        both = conv2d(a.sub_(b, alpha=4), k4, padding=1).add_(y3)
        y3.sub_(both, alpha=0.5)
        last = conv2d(torch.sub(d5, d3, out=a).sub_(b, alpha=4), k5, padding=1)
        y1.add_(y3, alpha=2).mul_(2)
        return [y0.add_(both), y1, y2.add_(both, alpha=4), last.add_(y1).add_(y3, alpha=12)]

    for near, real in _windows(planes, 4, 1, lead):
        yield from four(*near)[real]
