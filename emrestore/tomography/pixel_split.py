"""Two halves from one image: its black and its white pixels, as on a chessboard."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from emrestore.contract.volumes import centred
from emrestore.tomography.resampling import checkered_weight, reduce_image

#: Within this range of `whiteness`, the halves' noise correlates by at most a quarter.
NEARLY_WHITE = (0.6, 1.67)
_SAMPLE_SIDE = 1024


def split_pixels(image: Tensor, binning: int, antialias: int) -> tuple[Tensor, Tensor]:
    """Reduce the black and the white pixels of a raw `(y, x)` image, each on their own.

    The halves share their pixel centres, and their mean is the reduced image. Their noise is
    independent if the image's noise is white.
    """
    mean = reduce_image(image, binning, antialias)
    difference = reduce_image(image, binning, antialias, checkered=True)
    # With an odd binning, and at the borders, one colour has more weight than the other.
    down, across = (checkered_weight(size, binning, antialias) for size in image.shape)
    difference -= mean * torch.tensor(down[:, None] * across).to(image)
    return mean + difference, mean - difference


def whiteness(images: Iterable[Tensor]) -> float:
    """Give the power in the spectrum's corners, over that around a quarter cycle a pixel.

    The halves' difference comes from the corners, and stands for the noise at low frequencies.
    Specimen can only lower an image's ratio, so this is the upper quartile over some images.
    """
    return float(np.quantile([_corner_ratio(image) for image in images], 0.75))


def _corner_ratio(image: Tensor) -> float:
    middle = centred(image.shape, (_SAMPLE_SIDE,) * 2)
    sample = image[middle] - image[middle].mean()
    down, across = (torch.hann_window(size, device=image.device) for size in sample.shape)
    power = torch.fft.rfft2(sample * down[:, None] * across).abs() ** 2
    fy = torch.fft.fftfreq(len(down), device=image.device).abs()[:, None]
    fx = torch.fft.rfftfreq(len(across), device=image.device)
    corners = torch.hypot(0.5 - fy, 0.5 - fx) < 0.2
    ring = (torch.hypot(fy, fx) - 0.25).abs() < 0.05
    return float((power[corners].mean() / power[ring].mean()).nan_to_num(0, 0))
