"""Our small denoising network."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from emrestore.contract.volumes import Box, coarser, grown, relative, whole
from emrestore.learning.networks.base import (
    Block,
    Network,
    cropped,
    draw_small_weights,
    to_channels,
    to_voxels,
)
from emrestore.learning.networks.sweeping import SMALL_PLANE, Sweep, added, plane_sizes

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
        # This covers a sweep, and whole feature maps in a GPU's half precision.
        self.prediction_bytes_per_voxel = 5 + 1.75 * channels
        self.training_bytes_per_voxel = 12.0 * channels
        self.stem = nn.Conv3d(8, channels, 3, padding=1)
        self.down = nn.Conv3d(channels, coarse_channels, 2, stride=2)
        self.blocks = nn.ModuleList(Block(coarse_channels, 1, 3) for _ in range(blocks))
        self.up = nn.ConvTranspose3d(coarse_channels, channels, 2, stride=2)
        self.mix = Block(channels, 2, 1)
        self.head = nn.Conv3d(channels, 8, 3, padding=1)
        self.grid: Tensor
        self.register_buffer("grid", torch.zeros(4, 4, 4))

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the first weights."""
        draw_small_weights(self, generator)
        self.grid.zero_()

    @torch.no_grad()
    def swap_z_and_y(self) -> None:
        """Do from now on to a volume what was done to it with these axes swapped."""
        for weight in [self.grid, *(one for one in self.parameters() if one.ndim > 1)]:
            weight.copy_(weight.transpose(-3, -2).clone())
        voxels = torch.arange(8).view(2, 2, 2).transpose(0, 1).flatten()
        self.stem.weight.copy_(self.stem.weight[:, voxels])
        for parameter in self.head.parameters():
            parameter.copy_(parameter[voxels])

    @torch.no_grad()
    def measure_grid(self, batches: Iterable[Tensor]) -> None:
        """Find the offset that each voxel of a 4×4×4 cell gets, to take it off results.

        Each has weights of its own, and the loss hardly notices if they disagree a little.
        """
        means = []
        for volumes in batches:
            result = self._restore(volumes, whole(tuple(volumes.shape[2:])))
            # A gradient, too, sets the voxels of a cell apart.
            detail = result - _enlarged(_cell_means(result))
            inner = tuple(slice(4, n - 4) if n > 8 else slice(0, n) for n in volumes.shape[2:])
            means.append(_by_cell(cropped(detail, inner)).mean((0, 1, 2, 4, 6)))
        offsets = torch.stack(means).median(0).values
        self.grid.copy_(offsets - offsets.mean())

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
        _by_cell(result).sub_(self.grid[:, None, :, None, :])
        lost = _cell_means(cropped(volumes, box)) - _cell_means(result)
        return cropped(result.add_(_smoothly_enlarged(lost)), relative(keep, box))

    def _restore(self, volumes: Tensor, keep: Box) -> Tensor:
        """Apply the layers. What lies beyond `_LIMIT` goes round them, unchanged."""
        shape = tuple(volumes.shape[2:])
        # What is needed of the input, and then of each block's result.
        margins = range(8 * len(self.blocks) - 4, 0, -8)
        boxes = [whole(shape), *(grown(keep, margin, shape, self.stride) for margin in margins)]
        # On a GPU or in a small tile, the many steps of a sweep would cost more than they save.
        is_swept = torch.is_inference_mode_enabled() and volumes.is_cpu
        is_swept &= max(plane_sizes(volumes)) > SMALL_PLANE
        features = to_channels([volumes.clamp(-_LIMIT, _LIMIT)])
        features = (self._swept if is_swept else self._layers)(features, boxes)
        result = cropped(to_voxels(features), relative(keep, boxes[-1]))
        return nn.functional.softshrink(cropped(volumes, keep), _LIMIT).add_(result)

    def _layers(self, features: Tensor, boxes: Sequence[Box]) -> Tensor:
        fine = self.stem(features)
        coarse = self.down(fine)
        for block, held, needed in zip(self.blocks, boxes, boxes[1:]):
            coarse = cropped(block(coarse), coarser(relative(needed, held), 4))
        fine = self.up(coarse).add_(cropped(fine, coarser(boxes[-1], 2)))
        return self.head.forward(self.mix(fine))

    def _swept(self, features: Tensor, boxes: Sequence[Box]) -> Tensor:
        """Give what `_layers` gives, with fewer multiplications and in the processor's cache."""
        sweep, last = Sweep.of(features), coarser(boxes[-1], 2)
        fine, skip = sweep.forked(sweep.through(sweep.planes(features), self.stem), last)
        coarse = sweep.through(fine, self.down)
        for block, held, needed in zip(self.blocks, boxes, boxes[1:]):
            coarse = sweep.through_block(coarse, block, coarser(relative(needed, held), 4))
        fine = added(sweep.through(coarse, self.up), skip)
        fine = sweep.through_block(fine, self.mix, relative(last, last))
        return sweep.joined(sweep.through(fine, self.head), last)


class SubvoxelCorrector(SubvoxelNet):
    """The same layers, for a correction to a denoised volume."""

    # Such a volume has about half the spread of a noisy one.
    _GAIN = 2.0

    def __init__(self, channels: int, coarse_channels: int, blocks: int) -> None:
        super().__init__(channels, coarse_channels, blocks)
        self.reach -= _LOW_PASS_REACH

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Correct volumes, at their lowest frequencies too."""
        shape = tuple(volumes.shape[2:])
        keep = keep or whole(shape)
        box = grown(keep, 0, shape, self.stride)
        result = self._restore(volumes, box)
        if not self.training:
            _by_cell(result).sub_(self.grid[:, None, :, None, :])
        return cropped(result, relative(keep, box))

    def _restore(self, volumes: Tensor, keep: Box) -> Tensor:
        scaled = (volumes * self._GAIN).clamp_(-_LIMIT, _LIMIT)
        return cropped(volumes, keep).add(super()._restore(scaled, keep), alpha=1 / self._GAIN)


def _by_cell(volumes: Tensor) -> Tensor:
    """View each of the last three axes as cells, and the four voxels of a cell."""
    for axis in (4, 3, 2):
        volumes = volumes.unflatten(axis, (-1, 4))
    return volumes


def _cell_means(volumes: Tensor) -> Tensor:
    """Average 4×4×4 cells. Summing whole planes first is several times faster than pooling."""
    for axis in (2, 3, 4):
        volumes = volumes.unflatten(axis, (-1, 4)).sum(axis + 1)
    return volumes / 64


def _smoothly_enlarged(cells: Tensor) -> Tensor:
    """Blur cells and enlarge them to voxels. With their own width, that is a sigma of 4 voxels."""
    padded = nn.functional.pad(cells, (1,) * 6, mode="replicate")
    return _enlarged(nn.functional.avg_pool3d(padded, 3, stride=1))


def _enlarged(cells: Tensor) -> Tensor:
    """Interpolate linearly. Doing z first, and alone, takes half the time."""
    planes = nn.functional.interpolate(cells, scale_factor=(4, 1, 1), mode="trilinear")
    enlarged: Tensor = nn.functional.interpolate(planes[:, 0], scale_factor=4, mode="bilinear")
    return enlarged[:, None]
