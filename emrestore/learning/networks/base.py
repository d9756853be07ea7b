"""What the tiler and the trainer need to know of a network, and the parts that ours share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from emrestore.contract.volumes import Box

#: The convolution and the transposed one, by the number of axes.
CONVOLUTIONS: dict[int, tuple[Any, Any]] = {
    2: (nn.Conv2d, nn.ConvTranspose2d),
    3: (nn.Conv3d, nn.ConvTranspose3d),
}


class Network(nn.Module):
    """A convolutional network from `(batch, 1, z, y, x)` to the same shape."""

    #: With 2 axes, there is no z.
    axes: int = 3
    #: Shifting the input by this many voxels shifts the output alike. Sides are multiples of it.
    stride: int
    #: A box that lies on the stride depends on no input further away than this.
    reach: int
    #: Estimated peaks in float32, for each voxel of input.
    prediction_bytes_per_voxel: float
    training_bytes_per_voxel: float

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the first weights."""
        raise NotImplementedError

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Restore volumes. With `keep`, give only that box, and skip the work it does not need."""
        raise NotImplementedError


def cropped(tensor: Tensor, box: Box) -> Tensor:
    """View a box of a tensor's last axes."""
    return tensor[(slice(None),) * (tensor.ndim - len(box)) + box]


class Block(nn.Module):
    """Two convolutions, whose result is added to their input."""

    def __init__(self, channels: int, expansion: int, second_kernel: int, axes: int = 3) -> None:
        super().__init__()
        convolution = CONVOLUTIONS[axes][0]
        self.first = convolution(channels, expansion * channels, 3, padding=1)
        self.second = convolution(expansion * channels, channels, second_kernel, padding="same")

    def forward(self, features: Tensor) -> Tensor:
        """Apply the block."""
        result: Tensor = self.second(self.first(features).relu_()).add_(features)
        return result


def draw_small_weights(network: Network, generator: torch.Generator) -> None:
    """Draw small weights, and smaller ones for the last layer of each branch."""
    for name, layer in network.named_modules():
        if isinstance(layer, CONVOLUTIONS[network.axes]):
            bound = 1 / math.sqrt(layer.weight[0].numel())
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator)
            if name.endswith(("second", "head")):
                layer.weight.data *= 0.3


def to_channels(volumes: Sequence[Tensor]) -> Tensor:
    """Turn each block of side 2, in some one-channel volumes, into channels that lie last."""
    batch, _, *sides = volumes[0].shape
    halved, last = [side // 2 for side in sides], 2 * len(sides)
    split = [size for side in halved for size in (side, 2)]
    order = 0, *range(1, last, 2), *range(2, last + 1, 2)
    blocks = [volume.reshape(batch, *split).permute(order) for volume in volumes]
    return torch.stack(blocks, 1 + len(sides)).reshape(batch, *halved, -1).movedim(-1, 1)


def to_voxels(features: Tensor) -> Tensor:
    """Turn channels back into blocks of side 2, in a volume of one channel."""
    batch, _, *sides = features.shape
    blocks = features.movedim(1, -1).reshape(batch, *sides, *[2] * len(sides))
    order = [axis + shift for axis in range(1, len(sides) + 1) for shift in (0, len(sides))]
    return blocks.permute(0, *order).reshape(batch, 1, *(2 * side for side in sides))
