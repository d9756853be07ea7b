"""Filters of bounded reach, which give the same result in any tile."""

from dataclasses import dataclass

import torch
from scipy.fft import next_fast_len
from torch import Tensor


@dataclass(frozen=True)
class Convolution:
    """A `(z, y, x)` kernel with odd sides, applied by Fourier transforms."""

    kernel: Tensor

    @property
    def reach(self) -> int:
        """The kernel's largest radius."""
        return max(self.kernel.shape) // 2

    def __call__(self, volumes: Tensor) -> Tensor:
        """Filter `(batch, z, y, x)` volumes, which go on beyond their faces as they end."""
        sides = self.kernel.shape
        margins = [side // 2 for side in sides[::-1] for _ in range(2)]
        padded = torch.nn.functional.pad(volumes, margins, mode="replicate")
        axes = [axis for axis in (-3, -2, -1) if sides[axis] > 1]
        sizes = [next_fast_len(padded.shape[axis], real=True) for axis in axes]
        spectra = torch.fft.rfftn(padded, sizes, axes)
        del padded
        spectra *= torch.fft.rfftn(self.kernel.to(volumes.device), sizes, axes)
        valid = (slice(side - 1, side - 1 + size) for side, size in zip(sides, volumes.shape[1:]))
        result: Tensor = torch.fft.irfftn(spectra, sizes, axes)[(slice(None), *valid)]
        return result.contiguous()
