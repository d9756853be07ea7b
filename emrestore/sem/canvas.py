"""A piece of a scan, made ready for Fourier filters and for comparing its patches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import fft, ndimage
from torch import Tensor

from emrestore.contract.volumes import Box, Shape, centred
from emrestore.sem.noise import NoiseModel
from emrestore.sem.registration import Image
from emrestore.sem.spectra import Spectra, noise_colour

#: A line of this many equal pixels is no noise.
PADDING_RUN = 17


def find_padding(values: Image, padding: float | None) -> Image:
    """Mark the runs of the value `padding`, such as the alignment of a stack leaves at borders."""
    found = np.zeros(values.shape, bool)
    if padding is not None:
        for axis in (0, 1):
            whole = ndimage.minimum_filter1d(values == padding, PADDING_RUN, axis)
            found |= ndimage.maximum_filter1d(whole, PADDING_RUN, axis)
    return found


def filled(values: Image, missing: Image) -> Image:
    """Give missing pixels the value of the nearest one that is there."""
    if missing.all() or not missing.any():
        return values
    nearest = ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True)
    return np.asarray(values[tuple(nearest)])


@dataclass(frozen=True)
class Filters:
    """`Spectra` as tensors in rfft order, for canvases of one shape."""

    spectra: Spectra
    shape: Shape
    specimen: Tensor
    transfer: Tensor
    colour: Tensor
    gain: Tensor
    ky: Tensor
    kx: Tensor

    @classmethod
    def of(cls, spectra: Spectra, shape: Shape, device: torch.device) -> "Filters":
        """Evaluate the spectra."""
        arrays = (
            spectra.specimen(shape),
            spectra.blur.transfer(shape),
            noise_colour(spectra.noise, shape),
            2 * np.pi * fft.fftfreq(shape[0])[:, None],
            2 * np.pi * fft.rfftfreq(shape[1]),
        )
        specimen, transfer, colour, ky, kx = (
            torch.as_tensor(array, dtype=torch.float32, device=device) for array in arrays
        )
        signal = specimen * transfer**2
        gain = signal / (signal + spectra.noise_variance * colour)
        # The mean level is no part of the specimen's spectrum, and always passes.
        gain[0, 0] = 1
        return cls(spectra, shape, specimen, transfer, colour, gain, ky, kx)

    @property
    def noise(self) -> NoiseModel:
        """The noise model."""
        return self.spectra.noise


def filtered(image: Tensor, response: Tensor) -> Tensor:
    """Apply a filter that is given in rfft order."""
    result: Tensor = torch.fft.irfft2(torch.fft.rfft2(image).mul_(response), image.shape)
    return result


def canvas_shape(shape: Shape, border: int) -> Shape:
    """Give a shape with room for a border all round, whose transform is quick."""
    return tuple(2 * fft.next_fast_len(-(-size // 2) + border, real=True) for size in shape)


def inside(shape: Shape, canvas: Shape) -> Box:
    """Give the place of an image on its canvas."""
    return centred(canvas, shape)


def on_canvas(image: Tensor, canvas: Shape) -> Tensor:
    """Mirror an image outwards. The mirror images fade into each other, to repeat with no step."""
    for axis, (place, length) in enumerate(zip(inside(image.shape, canvas), canvas)):
        size = image.shape[axis]
        gap = np.arange(length - size)
        mirror = np.pad(np.arange(size), len(gap), "symmetric")
        after, before = (
            image.index_select(axis, torch.as_tensor(mirror[start + gap], device=image.device))
            for start in (len(gap) + size, 0)
        )
        fade = np.sin(np.pi / 2 * np.clip(2 * (gap + 0.5) / len(gap) - 0.5, 0, 1)) ** 2
        weight = torch.as_tensor(fade).to(image).unsqueeze(1 - axis)
        tail, head = after.lerp_(before, weight).tensor_split([length - place.stop], axis)
        image = torch.cat([head, image, tail], axis)
    return image


def stabilised(scan: Tensor, noise: NoiseModel) -> Tensor:
    """Map levels so that the noise has a variance of 1 at each. The scan's level is about zero."""
    at_zero = float(noise.variance(np.float64(0))) ** 0.5
    result: Tensor = 2 * scan / noise.variance(scan).sqrt_().add_(at_zero)
    return result


def half_window(side: int) -> list[tuple[int, int]]:
    """List the `(y, x)` offsets of a search window: one of each pair of opposites."""
    radius = side // 2
    return [
        (y, x) for y in range(radius + 1) for x in range(-radius, radius + 1) if (y, x) > (0, 0)
    ]


def patch_distances(
    guide: Tensor, offsets: list[tuple[int, int]], summed: Callable[[Tensor], Tensor], reach: int
) -> Iterator[tuple[int, Tensor]]:
    """Compare the patch about each pixel with the one at each offset from it.

    Pixels are numbered row after row, so that an offset is one step and every operation runs over
    contiguous memory. Yields that step, and a distance for each pixel that has a pixel so far on.
    `summed` adds up squared differences over patches that extend `reach` pixels from their middle.
    """
    width = guide.shape[1]
    flat = torch.nn.functional.pad(guide.flatten(), (reach * (width + 1),) * 2)
    for y, x in offsets:
        step = y * width + x
        difference = flat[step:] - flat[:-step]
        yield step, summed(difference.mul_(difference))


def box_sum(flat: Tensor, side: int, width: int, spacing: int = 1) -> Tensor:
    """Add up `side` × `side` pixels that are `spacing` apart, in rows of `width` laid end to end.

    The result is shorter by the span of the box.
    """
    for step in (spacing, spacing * width):
        # Doubling, and adding one more where the side has a binary 1.
        total, count = flat, 1
        for bit in bin(side)[3:]:
            total, count = total[: -count * step] + total[count * step :], 2 * count
            if bit == "1":
                total, count = total[:-step].add_(flat[count * step :]), count + 1
        flat = total
    return flat


def similarity(excess: Tensor) -> Tensor:
    """Turn `1 - d²/h²` into the weight of NLMS-SC, in place: its eighth power, or else zero."""
    excess.clamp_(0, 1)
    for _ in range(3):
        excess.mul_(excess)
    return excess
