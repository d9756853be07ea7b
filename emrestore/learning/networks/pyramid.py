"""Our small network for images and for single volumes."""

import itertools

import torch
from torch import Tensor, nn

from emrestore.contract.volumes import Box
from emrestore.learning.networks.base import (
    CONVOLUTIONS,
    Block,
    Network,
    cropped,
    draw_small_weights,
    to_channels,
    to_voxels,
)

_MEAN_RADIUS = 2


class PyramidNet(Network):
    """Residual blocks on `depth` levels, of which the finest has half the input's size.

    The layers see a local mean and the detail around it, and their result is added to that mean.
    So bfloat16 rounds only the detail, and shading passes through untouched.
    """

    def __init__(self, axes: int, channels: int, coarse_channels: int, depth: int) -> None:
        super().__init__()
        self.axes, self.stride = axes, 2**depth
        self.reach = 0
        for _ in range(depth):
            self.reach = 2 * (self.reach + 4)
        self.reach += 4 + 5 * _MEAN_RADIUS + self.stride // 2
        self.prediction_bytes_per_voxel = 40 + 24.0 * channels / 2**axes
        self.training_bytes_per_voxel = 100 + 120.0 * channels / 2**axes
        convolution, transposed = CONVOLUTIONS[axes]
        widths = [channels] + [coarse_channels] * (depth - 1)
        steps = list(itertools.pairwise(widths))
        self.stem = convolution(3 * 2**axes, channels, 3, padding=1)
        self.before = nn.ModuleList(Block(width, 1, 3, axes) for width in widths)
        self.down = nn.ModuleList(convolution(fine, coarse, 2, stride=2) for fine, coarse in steps)
        self.up = nn.ModuleList(transposed(coarse, fine, 2, stride=2) for fine, coarse in steps)
        self.after = nn.ModuleList(Block(width, 1, 3, axes) for width in widths)
        self.head = convolution(channels, 2 * 2**axes, 3, padding=1)

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the first weights."""
        draw_small_weights(self, generator)

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Restore images or volumes whose sides are multiples of `stride`."""
        result = self.with_doubt(volumes, None)[0]
        return result if keep is None else cropped(result, keep)

    def with_doubt(self, images: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Restore images without seeing the pixels at which `hidden` is 1.

        The second result is free for a method to train as the logarithm of a variance.
        """
        seen = torch.ones_like(images[:1]) if hidden is None else 1 - hidden
        mean = local_mean(images, seen)
        inputs = [(images - mean) * seen, mean, (1 - seen).expand_as(images)]
        features = self._level(self.stem(to_channels(inputs)), 0)
        change, doubt = self.head(features).float().chunk(2, dim=1)
        if not self.training and hidden is None:
            change = change - _checkerboard(change)
        return mean + to_voxels(change), to_voxels(doubt)

    def _level(self, features: Tensor, level: int) -> Tensor:
        features = self.before[level](features)
        if level < len(self.down):
            below = self._level(self.down[level](features), level + 1)
            features = self.up[level](below).add_(features)
        result: Tensor = self.after[level](features)
        return result


def local_mean(images: Tensor, seen: Tensor) -> Tensor:
    """Average the pixels nearby at which `seen` is 1. Where there is none, the mean is 0."""
    return _box_sums(images * seen) / _box_sums(seen).clamp(min=0.1)


def _checkerboard(blocks: Tensor) -> Tensor:
    """Find the lasting differences between the pixels of 2×2 blocks, which are channels here.

    Each has its own weights, and the loss hardly notices if they disagree a little. The eye does.
    """
    ones = torch.ones_like(blocks[:1, :1])
    differences = (blocks - blocks.mean(1, keepdim=True)).contiguous()
    return _box_sums(_box_sums(differences)) / _box_sums(_box_sums(ones))


def _box_sums(values: Tensor) -> Tensor:
    """Sum five values along each axis. The outer two count half, so no checkerboard passes."""
    shape = values.shape
    values = nn.functional.pad(values, (_MEAN_RADIUS,) * 2 * (values.ndim - 2))
    for axis in range(2, len(shape)):
        parts = [values.narrow(axis, i, shape[axis]) for i in range(2 * _MEAN_RADIUS + 1)]
        values = sum(parts[1:-1], (parts[0] + parts[-1]) / 2)
    return values
