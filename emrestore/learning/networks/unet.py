"""The residual U-Net of CSBDeep, which CARE, cryoCARE and Noise2Void use."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d, max_pool3d

from emrestore.contract.volumes import Box, Shape, box_shape, coarser, grown, relative
from emrestore.learning.networks.base import CONVOLUTIONS, Network, cropped
from emrestore.learning.tiling import Tile, Tiling

_PIECE_VOXELS = 2**19


class UNet(Network):
    """Two convolutions a level, max pooling down, nearest neighbours up, and the input added.

    `layers` holds the convolutions under their Keras names, and `head` is the last, 1×1×1 one.
    Batch normalisation uses its stored statistics in prediction, so tiles do not show.
    """

    def __init__(
        self,
        depth: int = 3,
        channels: int = 16,
        kernel: int = 3,
        axes: int = 3,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.depth, self.axes = depth, axes
        self._pool = max_pool3d if axes == 3 else max_pool2d
        self._piece_voxels = _PIECE_VOXELS * 16 // max(16, channels)
        self._radius = kernel // 2
        self.stride = 2**depth
        self.reach = _reach(depth, self._radius)
        self.prediction_bytes_per_voxel = 3.5 * max(16, channels)
        self.training_bytes_per_voxel = 70.0 * channels
        self.layers, self.norms = nn.ModuleDict(), nn.ModuleDict()
        convolution = CONVOLUTIONS[axes][0]
        norm = nn.BatchNorm3d if axes == 3 else nn.BatchNorm2d

        def add_pair(names: tuple[str, str], *widths: int) -> None:
            for name, source, target in zip(names, widths, widths[1:]):
                self.layers[name] = convolution(source, target, kernel, padding=kernel // 2)
                if batch_norm:
                    self.norms[name] = norm(target, eps=1e-3)

        source = 1
        for level in range(depth):
            width = channels * 2**level
            add_pair(_down(level), source, width, width)
            source = width
        add_pair(_MIDDLE, source, 2 * source, source)
        for level in reversed(range(depth)):
            width = channels * 2**level
            add_pair(_up(level), 2 * width, width, max(channels, width // 2))
        self.head = convolution(channels, 1, 1)

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the weights as Keras does: Glorot-uniform, with no bias."""
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter, generator=generator)
        for norm in self.norms.values():
            norm.reset_parameters()  # type: ignore[operator]

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Restore `(batch, 1, z, y, x)` volumes whose sides are multiples of `stride`."""
        if keep is None:
            return volumes.add(self._whole(volumes, 0))
        return cropped(volumes, keep).add(self._in_pieces(volumes, 0, keep))

    def _whole(self, features: Tensor, level: int) -> Tensor:
        if level == self.depth:
            return self._pair(_MIDDLE, features)
        skip = self._pair(_down(level), features)
        return self._rise(level, skip, self._whole(self._pool(skip, 2), level + 1))

    def _in_pieces(self, features: Tensor, level: int, keep: Box) -> Tensor:
        """Give a box of what `_whole` gives, in a tenth of the memory.

        The network sees far, so its tiles must be large. But one level alone does not, so its wide
        feature maps are computed in small pieces, and its skip twice instead of being stored.
        """
        if level == self.depth:
            return cropped(self._pair(_MIDDLE, features), keep)
        shape = tuple(features.shape[2:])
        pieces = Tiling(shape, 2, 4 * self._radius, self._piece_voxels >> level)

        def down(piece: Tile) -> tuple[Box, Tensor]:
            skip = self._pair(_down(level), cropped(features, piece.source))
            return coarser(piece.target, 2), self._pool(cropped(skip, piece.keep), 2)

        def up(piece: Tile) -> tuple[Box, Tensor]:
            skip = self._pair(_down(level), cropped(features, piece.source))
            risen = self._rise(
                level, skip, cropped(below, coarser(relative(piece.source, needed), 2))
            )
            return relative(piece.target, keep), cropped(risen, piece.keep)

        needed = grown(keep, pieces.reach, shape, 2)
        pooled = map(down, replace(pieces, reach=2 * self._radius).plan())
        halved = tuple(size // 2 for size in shape)
        below = self._in_pieces(_joined(pooled, halved), level + 1, coarser(needed, 2))
        return _joined(map(up, pieces.plan(keep)), box_shape(keep))

    def _rise(self, level: int, skip: Tensor, below: Tensor) -> Tensor:
        joined = torch.cat([interpolate(below, scale_factor=2), skip], dim=1)
        features = self._pair(_up(level), joined)
        return features if level else self.head.forward(features)

    def _pair(self, names: tuple[str, str], features: Tensor) -> Tensor:
        for name in names:
            features = self.layers[name](features)
            features = (self.norms[name](features) if self.norms else features).relu_()
        return features


_MIDDLE = ("middle_0", "middle_2")


def _joined(pieces: Iterator[tuple[Box, Tensor]], shape: Shape) -> Tensor:
    """Put pieces together, with channels last in memory."""
    box, piece = next(pieces)
    result = piece.new_empty(len(piece), *shape, piece.shape[1]).movedim(-1, 1)
    cropped(result, box)[:] = piece
    for box, piece in pieces:
        cropped(result, box)[:] = piece
    return result


def _reach(depth: int, radius: int, margin: int = 0) -> int:
    """Follow a margin back from a level's output to its input. Halving rounds it up."""
    if depth == 0:
        return margin + 2 * radius
    return 2 * _reach(depth - 1, radius, -(-(margin + 2 * radius) // 2)) + 2 * radius


def _down(level: int) -> tuple[str, str]:
    return f"down_level_{level}_no_0", f"down_level_{level}_no_1"


def _up(level: int) -> tuple[str, str]:
    return f"up_level_{level}_no_0", f"up_level_{level}_no_2"
