"""The network that fills the missing wedge, and the filters that go around a network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from emrestore.contract.imaging import Imaging
from emrestore.contract.volumes import Box, grown, relative, round_up, whole
from emrestore.learning.networks.base import Network, cropped
from emrestore.learning.networks.subvoxel import SubvoxelCorrector, SubvoxelNet
from emrestore.tomography.convolution import Convolution
from emrestore.tomography.deconvolution import (
    boost_response,
    flip_response,
    radial_filter,
    wiener_response,
)
from emrestore.tomography.wedge import wedge_filter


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

    def __init__(self, convolution: Convolution) -> None:
        super().__init__()
        self._convolution, self.reach = convolution, convolution.reach

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        return cropped(self._convolution(volumes[:, 0].float())[:, None], keep or ())


class _FilteredChange(Network):
    """A network of which only what passes a filter may change the volume."""

    def __init__(self, network: Network, convolution: Convolution) -> None:
        super().__init__()
        self.network, self.filter, self.stride = network, _Filter(convolution), network.stride
        self.reach = network.reach + round_up(convolution.reach, self.stride)
        self.prediction_bytes_per_voxel = self.filter.prediction_bytes_per_voxel

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        shape = tuple(volumes.shape[2:])
        keep = keep or whole(shape)
        box = grown(keep, self.filter.reach, shape, self.stride)
        change = self.network(volumes, box).sub_(cropped(volumes, box))
        return self.filter.forward(change, relative(keep, box)).add_(cropped(volumes, keep))


def with_filters(network: Network, imaging: Imaging, ctf_was_in_loss: bool) -> Network:
    """Set a trained network up for one tomogram's wedge and CTF."""
    ctf, stages = imaging.ctf, [network]
    if isinstance(network, FillingNet) and imaging.tilt_range_deg:
        denoiser, filler = network.parts
        if ctf and ctf_was_in_loss:
            flip = [] if ctf.phase_flipped else [_Filter(radial_filter(flip_response, ctf))]
            return Chain([denoiser, *flip, filler, _Filter(radial_filter(boost_response, ctf))])
        stages = [denoiser, _FilteredChange(filler, wedge_filter(imaging.tilt_range_deg))]
    return Chain([*stages, _Filter(radial_filter(wiener_response, ctf))] if ctf else stages)
