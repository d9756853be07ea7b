"""Our small denoising network."""

import math

import torch
from torch import Tensor, nn

from emrestore.contract.volumes import Box, coarser, grown, relative, whole
from emrestore.learning.networks.base import Network, cropped

# Values this many standard deviations out are gold or hot voxels, not noise.
_LIMIT = 8.0
_LOW_PASS_REACH = 8


class SubvoxelNet(Network):
    """A two-level residual network that does no work at full resolution.

    Each 2×2×2 block of voxels becomes eight channels on the way in, and eight channels become a
    block on the way out, so no detail is lost. Most of the work is done at a quarter of the size.
    """

    def __init__(self, channels: int, coarse_channels: int, blocks: int) -> None:
        super().__init__()
        self.stride = 4
        self.reach = 8 * blocks + 6 + _LOW_PASS_REACH
        self.prediction_bytes_per_voxel = 3.5 * channels
        self.training_bytes_per_voxel = 12.0 * channels
        self.stem = nn.Conv3d(8, channels, 3, padding=1)
        self.down = nn.Conv3d(channels, coarse_channels, 2, stride=2)
        self.blocks = nn.ModuleList(_Block(coarse_channels, 1, 3) for _ in range(blocks))
        self.up = nn.ConvTranspose3d(coarse_channels, channels, 2, stride=2)
        self.mix = _Block(channels, 2, 1)
        self.head = nn.Conv3d(channels, 8, 3, padding=1)

    def initialise(self, generator: torch.Generator) -> None:
        """Draw small weights, and smaller ones for the last layer of each branch."""
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                bound = 1 / math.sqrt(layer.weight[0].numel())
                for parameter in layer.parameters():
                    nn.init.uniform_(parameter, -bound, bound, generator)
                if name.endswith(("second", "head")):
                    layer.weight.data *= 0.3

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Restore volumes. Outside training, the lowest frequencies are taken from the input.

        They hold little noise and count for little in the loss, so the network alone would give
        them less exactly than it got them.
        """
        shape = tuple(volumes.shape[2:])
        keep = keep or whole(shape)
        if self.training:
            return self._restore(volumes, keep)
        box = grown(keep, _LOW_PASS_REACH, shape, self.stride)
        result = self._restore(volumes, box)
        lost = _cell_means(cropped(volumes, box)) - _cell_means(result)
        return cropped(result.add_(_smoothly_enlarged(lost)), relative(keep, box))

    def _restore(self, volumes: Tensor, keep: Box) -> Tensor:
        """Apply the layers. What lies beyond `_LIMIT` goes round them, unchanged."""
        shape = tuple(volumes.shape[2:])
        held = whole(shape)
        fine = self.stem(_to_channels(volumes.clamp(-_LIMIT, _LIMIT)))
        coarse = self.down(fine)
        for index, block in enumerate(self.blocks, start=1):
            needed = grown(keep, 8 * (len(self.blocks) - index) + 4, shape, self.stride)
            coarse = cropped(block(coarse), coarser(relative(needed, held), 4))
            held = needed
        fine = self.up(coarse).add_(cropped(fine, coarser(held, 2)))
        result = cropped(_to_voxels(self.head(self.mix(fine))), relative(keep, held))
        return nn.functional.softshrink(cropped(volumes, keep), _LIMIT).add_(result)


class _Block(nn.Module):
    def __init__(self, channels: int, expansion: int, second_kernel: int) -> None:
        super().__init__()
        self.first = nn.Conv3d(channels, expansion * channels, 3, padding=1)
        self.second = nn.Conv3d(expansion * channels, channels, second_kernel, padding="same")

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.second(self.first(features).relu_()).add_(features)
        return result


def _cell_means(volumes: Tensor) -> Tensor:
    """Average 4×4×4 cells. Summing whole planes first is several times faster than pooling."""
    for axis in (2, 3, 4):
        volumes = volumes.unflatten(axis, (-1, 4)).sum(axis + 1)
    return volumes / 64


def _smoothly_enlarged(cells: Tensor) -> Tensor:
    """Blur cells and enlarge them to voxels. With their own width, that is a sigma of 4 voxels."""
    padded = nn.functional.pad(cells, (1,) * 6, mode="replicate")
    blurred = nn.functional.avg_pool3d(padded, 3, stride=1)
    enlarged: Tensor = nn.functional.interpolate(blurred, scale_factor=4, mode="trilinear")
    return enlarged


def _to_channels(volumes: Tensor) -> Tensor:
    batch, _, z, y, x = volumes.shape
    blocks = volumes.reshape(batch, z // 2, 2, y // 2, 2, x // 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
    return blocks.reshape(batch, z // 2, y // 2, x // 2, 8).movedim(-1, 1)


def _to_voxels(features: Tensor) -> Tensor:
    batch, _, z, y, x = features.shape
    blocks = features.movedim(1, -1).reshape(batch, z, y, x, 2, 2, 2)
    return blocks.permute(0, 1, 4, 2, 5, 3, 6).reshape(batch, 1, 2 * z, 2 * y, 2 * x)
