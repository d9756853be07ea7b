"""Square windows that cover an image, and blending their results.

A Fourier transform sees its whole window, so unlike a convolution's tiles these cannot be cropped
to a part that their edges do not reach.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from emrestore.contract.volumes import Shape

_LONGEST_STEP = 0.75


class Overlaps:
    """Evenly spread windows. An image that is smaller than one is padded about its centre."""

    def __init__(self, shape: Shape, side: int) -> None:
        self._shape, self.side = shape, side
        self._before = [max(0, side - size) // 2 for size in shape]
        spans = [max(0, size - side) for size in shape]
        counts = [1 + math.ceil(span / (_LONGEST_STEP * side)) for span in spans]
        down, across = (np.linspace(0, s, n).round().astype(int) for s, n in zip(spans, counts))
        self._corners = [(int(y), int(x)) for y in down for x in across]
        #: `(window, 2)`: the row and column of each window's centre in the image.
        self.centres = np.array(self._corners) + (side - 1) / 2 - self._before

    def cut(self, images: Tensor) -> Tensor:
        """Turn `(batch, y, x)` images into `(batch, window, side, side)`."""
        (top, left), side = self._before, self.side
        bottom, right = (max(0, side - n) - b for n, b in zip(self._shape, self._before))
        padded = pad(images[:, None], (left, right, top, bottom), "replicate")[:, 0]
        return torch.stack([padded[:, y : y + side, x : x + side] for y, x in self._corners], 1)

    def blend(self, windows: Tensor) -> Tensor:
        """Put windows back together, each fading towards its edges."""
        side, size = self.side, [max(self.side, length) for length in self._shape]
        fade = torch.hann_window(side + 2, periodic=False, device=windows.device)[1:-1]
        lines = torch.arange(side, device=windows.device)
        corners = torch.tensor(self._corners, device=windows.device)[..., None] + lines
        places = (corners[:, 0, :, None] * size[1] + corners[:, 1, None]).flatten()
        weights = (fade[:, None] * fade).expand(1, *windows.shape[1:])
        both = torch.cat([windows * weights, weights]).flatten(1)
        sums = both.new_zeros(len(both), size[0] * size[1]).index_add(1, places, both)
        (top, left), (height, width) = self._before, self._shape
        blended: Tensor = (sums[:-1] / sums[-1:]).unflatten(1, size)
        return blended[:, top : top + height, left : left + width]
