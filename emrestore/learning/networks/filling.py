"""The network that fills the missing wedge, and the filters that correct the CTF around one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from emrestore.contract.imaging import Ctf
from emrestore.contract.volumes import Box, grown, relative, round_up, whole
from emrestore.learning.networks.base import Network, cropped
from emrestore.learning.networks.subvoxel import SubvoxelCorrector, SubvoxelNet
from emrestore.tomography.deconvolution import (
    RadialFilter,
    boost_response,
    flip_response,
    radial_filter,
    wiener_response,
)


class Chain(Network):
    """Networks in a row. Each gives only the box that the rest need."""

    def __init__(self, stages: Sequence[Network]) -> None:
        super().__init__()
        self.stages, self._stages = nn.ModuleList(stages), tuple(stages)
        self.stride = max(stage.stride for stage in stages)
        self.reach = sum(round_up(stage.reach, self.stride) for stage in stages)
        self.prediction_bytes_per_voxel = 4 + max(s.prediction_bytes_per_voxel for s in stages)

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Restore volumes."""
        shape = tuple(volumes.shape[2:])
        boxes, held = [keep or whole(shape)], whole(shape)
        for stage in self._stages[:0:-1]:
            boxes.insert(0, grown(boxes[0], stage.reach, shape, self.stride))
        for stage, box in zip(self._stages, boxes, strict=True):
            volumes, held = stage(volumes, relative(box, held)), box
        return volumes


class FillingNet(Chain):
    """A denoiser, and a second network of its size that adds what the wedge lacks."""

    def __init__(self, channels: int, coarse_channels: int, blocks: int) -> None:
        sizes = channels, coarse_channels, blocks
        self.parts = SubvoxelNet(*sizes), SubvoxelCorrector(*sizes)
        super().__init__(self.parts)
        self.training_bytes_per_voxel = sum(part.training_bytes_per_voxel for part in self.parts)

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the first weights."""
        for part in self.parts:
            part.initialise(generator)


class _Filter(Network):
    stride, prediction_bytes_per_voxel = 1, 40.0

    def __init__(self, radial: RadialFilter) -> None:
        super().__init__()
        self._radial, self.reach = radial, radial.reach

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        return cropped(self._radial(volumes[:, 0].float())[:, None], keep or ())


def correcting(network: Network, ctf: Ctf, was_trained_for_it: bool) -> Network:
    """Add the filters that a network was trained between, or else the Wiener-like one."""
    if not (was_trained_for_it and isinstance(network, FillingNet)):
        return Chain([network, _Filter(radial_filter(wiener_response, ctf))])
    denoiser, filler = network.parts
    flip = [] if ctf.phase_flipped else [_Filter(radial_filter(flip_response, ctf))]
    return Chain([denoiser, *flip, filler, _Filter(radial_filter(boost_response, ctf))])
