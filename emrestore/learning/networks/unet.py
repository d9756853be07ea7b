"""The residual U-Net of CSBDeep, which CARE, cryoCARE and Noise2Void use."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d, max_pool3d

from emrestore.contract.volumes import Box, Shape, coarser, grown, relative
from emrestore.learning.networks.base import CONVOLUTIONS, Network, cropped
from emrestore.learning.networks.sweeping import Planes, Sweep, added, pooled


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
        self._radius = kernel // 2
        self.stride = 2**depth
        self.reach = _reach(depth, self._radius)
        self.prediction_bytes_per_voxel = 20 + (1.0 if axes == 3 else 32.0) * channels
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
        return cropped(volumes, keep or ()).add(self._layers(volumes, keep))

    def _layers(self, volumes: Tensor, keep: Box | None) -> Tensor:
        if keep is None or self.axes == 2:
            return cropped(self.head(self._whole(volumes, 0)), keep or ())
        # The network sees far, so its tiles must be too large for whole feature maps.
        sweep = Sweep.of(volumes)
        planes = self._swept(sweep, sweep.planes(volumes), tuple(volumes.shape[2:]), 0, keep)
        return sweep.joined(sweep.through(planes, self.head), keep)

    def _whole(self, features: Tensor, level: int) -> Tensor:
        if level == self.depth:
            return self._pair(_MIDDLE, features)
        skip = self._pair(_down(level), features)
        below = self._whole(self._pool(skip, 2), level + 1)
        return self._pair(_up(level), torch.cat([interpolate(below, scale_factor=2), skip], dim=1))

    def _swept(self, sweep: Sweep, planes: Planes, shape: Shape, level: int, keep: Box) -> Planes:
        """Give a box of what `_whole` gives."""

        def activated(name: str, planes: Planes) -> Planes:
            return (self._activated(name, one[:, :, None])[:, :, 0] for one in planes)

        for lead, name in enumerate(_MIDDLE if level == self.depth else _down(level), -1):
            planes = activated(name, sweep.through(planes, self.layers[name], lead))
        if level == self.depth:
            return sweep.cropped(planes, keep)
        needed, halved = grown(keep, 2 * self._radius, shape, 2), tuple(n // 2 for n in shape)
        planes, skip = sweep.forked(planes, needed)
        below = self._swept(sweep, pooled(planes), halved, level + 1, coarser(needed, 2))
        first, second = _up(level)
        layer = self.layers[first]
        assert isinstance(layer, nn.Conv3d)
        of_below, of_skip = layer.weight.chunk(2, dim=1)
        risen = sweep.enlarged_and_convolved(below, of_below)
        planes = activated(first, added(risen, sweep.convolved(skip, of_skip, layer.bias)))
        planes = activated(second, sweep.through(planes, self.layers[second]))
        return sweep.cropped(planes, relative(keep, needed))

    def _pair(self, names: tuple[str, str], features: Tensor) -> Tensor:
        for name in names:
            features = self._activated(name, self.layers[name](features))
        return features

    def _activated(self, name: str, features: Tensor) -> Tensor:
        return (self.norms[name].forward(features) if self.norms else features).relu_()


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
