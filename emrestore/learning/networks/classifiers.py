"""Networks that give each voxel a score for each of some classes."""

from torch import Tensor, nn

from emrestore.contract.volumes import Box
from emrestore.learning.networks.base import CONVOLUTIONS, cropped, to_channels
from emrestore.learning.networks.pyramid import PyramidNet
from emrestore.learning.networks.unet import UNet


class PyramidClassifier(PyramidNet):
    """The denoiser's pyramid, with less work at its finest level and `outputs` logits.

    The logits are interpolated from half the size. Sparse labels could not teach a head of its own
    to each voxel of a block, and their disagreement would break objects into specks.
    """

    def __init__(
        self, axes: int, channels: int, coarse_channels: int, depth: int, outputs: int
    ) -> None:
        super().__init__(axes, channels, coarse_channels, depth)
        convolution = CONVOLUTIONS[axes][0]
        self.stem = convolution(2**axes, channels, 3, padding=1)
        self.before[0] = nn.ReLU()
        self.head = convolution(channels, outputs, 1)
        self.reach = 8 * 2**depth - 6
        self.prediction_bytes_per_voxel = 16 + 16.0 * outputs + 24.0 * channels / 2**axes

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Give `(batch, outputs, ...)` logits for inputs whose sides are multiples of `stride`."""
        features = self._level(self.stem(to_channels([volumes])), 0)
        coarse = self.head(features).float().contiguous()
        mode = "trilinear" if self.axes == 3 else "bilinear"
        logits: Tensor = nn.functional.interpolate(coarse, scale_factor=2, mode=mode)
        return logits if keep is None else cropped(logits, keep)


class UNetClassifier(UNet):
    """A plain U-Net with `outputs` logits, as in the thesis."""

    def __init__(self, axes: int, channels: int, depth: int, outputs: int) -> None:
        super().__init__(depth, channels, axes=axes)
        self.head = CONVOLUTIONS[axes][0](channels, outputs, 1)
        self.prediction_bytes_per_voxel += 16.0 * outputs

    def forward(self, volumes: Tensor, keep: Box | None = None) -> Tensor:
        """Give `(batch, outputs, ...)` logits for inputs whose sides are multiples of `stride`."""
        return self._layers(volumes, keep)
