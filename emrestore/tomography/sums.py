"""The full, even and odd sums of aligned frames."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emrestore.tomography.frames import Frames, low_rows, phase_ramps


class Exposure(NamedTuple):
    """The dose that an image has had, in electrons per Å², and what weighting by it needs."""

    dose: float
    pixel_size_angstrom: float
    voltage_kv: float


def sum_frames(
    frame: Frames, drift: NDArray[np.float64], binning: int = 1, exposure: Exposure | None = None
) -> dict[str, Tensor]:
    """Give the sum of all frames as "full", and "even" and "odd" scaled to the same level.

    Frames count from 0. A binned pixel holds the sum of its block, and is centred on it.
    """
    levels, is_counts = [0.0, 0.0], True
    for index, shift in enumerate(drift + (binning - 1) / 2):
        image = frame(index)
        if index == 0:
            height, width = (side // binning for side in image.shape)
            top, left = (side % binning // 2 for side in image.shape)
            y = torch.fft.fftfreq(height, binning, device=image.device)
            x = torch.fft.rfftfreq(width, binning, device=image.device)
            halves = image.new_zeros((2, height, len(x)), dtype=torch.complex64)
            is_counts = bool(image.mean() > 0.02 * image[::8].std())
        spectrum = torch.fft.rfft2(image[top:, left:][: height * binning, : width * binning])
        if binning > 1:
            spectrum = low_rows(spectrum[:, : len(x)], height)
        levels[index % 2] += float(spectrum[0, 0].real)
        spectrum *= phase_ramps(x, shift[1:])
        halves[index % 2].addcmul_(spectrum, phase_ramps(y, shift[:1]).T)
    del image, spectrum
    if exposure:
        halves *= dose_filter(torch.hypot(y[:, None], x), exposure)
    even, odd = (torch.fft.irfft2(half, s=(height, width)) for half in halves)
    del halves
    full = even + odd
    # Frames may differ in exposure, which their counts show unless the mean was taken off.
    if not (is_counts and min(levels) > 0):
        levels = [(len(drift) + 1) // 2, len(drift) // 2]
    even *= sum(levels) / levels[0]
    odd *= sum(levels) / levels[1]
    return {"full": full, "even": even, "odd": odd}


def dose_filter(cycles_per_pixel: Tensor, exposure: Exposure) -> Tensor:
    """Give the share of the amplitude that survives a dose (Grant and Grigorieff, 2015)."""
    frequency = cycles_per_pixel / exposure.pixel_size_angstrom
    # Their critical exposure is for 300 kV, and they give 0.8 of it for 200 kV.
    critical = (0.245 * frequency**-1.665 + 2.81) * (0.4 + exposure.voltage_kv / 500)
    return torch.exp(-exposure.dose / (2 * critical))
