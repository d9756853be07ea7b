"""The residual U-Net of CSBDeep, which cryoCARE uses."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool3d

from emrestore.contract.volumes import Box, box_shape, coarser, relative
from emrestore.learning.networks.base import Network, cropped
from emrestore.learning.tiling import Tiling

_PIECE_VOXELS = 2**19


class UNet(Network):
    """Two convolutions a level, max pooling down, nearest neighbours up, and the input added.

    `layers` holds the convolutions under their Keras names, and `head` is the last, 1×1×1 one.
    """

    def __init__(self, depth: int = 3, channels: int = 16, kernel: int = 3) -> None:
        super().__init__()
        self.depth = depth
        self._radius = kernel // 2
        self.stride = 2**depth
        self.reach = _reach(depth, self._radius)
        self.prediction_bytes_per_voxel = 8.0 * channels
        self.training_bytes_per_voxel = 70.0 * channels
        self.layers = nn.ModuleDict()

        def add_pair(names: tuple[str, str], *widths: int) -> None:
            for name, source, target in zip(names, widths, widths[1:]):
                self.layers[name] = nn.Conv3d(source, target, kernel, padding=kernel // 2)

        source = 1
        for level in range(depth):
            width = channels * 2**level
            add_pair(_down(level), source, width, width)
            source = width
        add_pair(_MIDDLE, source, 2 * source, source)
        for level in reversed(range(depth)):
            width = channels * 2**level
            add_pair(_up(level), 2 * width, width, max(channels, width // 2))
        self.head = nn.Conv3d(channels, 1, 1)

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the weights as Keras does: Glorot-uniform, with no bias."""
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.xavier_uniform_(parameter, generator=generator)

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Restore `(batch, 1, z, y, x)` volumes whose sides are multiples of `stride`.

        With `keep`, give only that box, in little memory. The top level is the widest and sees
        the least far, so it is computed in small pieces, and its skip is computed twice.
        """
        if keep is None:
            skip = self._pair(_down(0), volumes)
            return self._top(volumes, skip, self._below(max_pool3d(skip, 2)))
        batch, _, *shape = volumes.shape
        pieces = Tiling(tuple(shape), 2, 4 * self._radius, _PIECE_VOXELS)
        pooled = volumes.new_empty(batch, *(n // 2 for n in shape), self.head.in_channels)
        pooled = pooled.movedim(-1, 1)
        for piece in replace(pieces, reach=2 * self._radius).plan():
            skip = self._pair(_down(0), cropped(volumes, piece.source))
            cropped(pooled, coarser(piece.target, 2))[:] = max_pool3d(cropped(skip, piece.keep), 2)
        below = self._below(pooled)
        result = volumes.new_empty(batch, 1, *box_shape(keep))
        for piece in pieces.plan(keep):
            part = cropped(volumes, piece.source)
            part_below = cropped(below, coarser(piece.source, 2))
            restored = self._top(part, self._pair(_down(0), part), part_below)
            cropped(result, relative(piece.target, keep))[:] = cropped(restored, piece.keep)
        return result

    def _below(self, features: Tensor, level: int = 1) -> Tensor:
        if level == self.depth:
            return self._pair(_MIDDLE, features)
        skip = self._pair(_down(level), features)
        return self._rise(level, skip, self._below(max_pool3d(skip, 2), level + 1))

    def _rise(self, level: int, skip: Tensor, below: Tensor) -> Tensor:
        return self._pair(_up(level), torch.cat([interpolate(below, scale_factor=2), skip], dim=1))

    def _top(self, volumes: Tensor, skip: Tensor, below: Tensor) -> Tensor:
        return volumes.add(self.head(self._rise(0, skip, below)))

    def _pair(self, names: tuple[str, str], features: Tensor) -> Tensor:
        for name in names:
            features = self.layers[name](features).relu_()
        return features


_MIDDLE = ("middle_0", "middle_2")


def _reach(depth: int, radius: int, margin: int = 0) -> int:
    """Follow a margin back from a level's output to its input. Halving rounds it up."""
    if depth == 0:
        return margin + 2 * radius
    return 2 * _reach(depth - 1, radius, -(-(margin + 2 * radius) // 2)) + 2 * radius


def _down(level: int) -> tuple[str, str]:
    return f"down_level_{level}_no_0", f"down_level_{level}_no_1"


def _up(level: int) -> tuple[str, str]:
    return f"up_level_{level}_no_0", f"up_level_{level}_no_2"
