"""What the tiler and the trainer need to know of a network."""

import torch
from torch import Tensor, nn

from emrestore.contract.volumes import Box


class Network(nn.Module):
    """A convolutional network from `(batch, 1, z, y, x)` to the same shape."""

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
