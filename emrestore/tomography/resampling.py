"""From a raw image to an aligned one, as IMOD's `newstack` does it: reduce, taper, transform."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from emrestore.contract.tilt_series import Alignment, reduced_axis
from emrestore.contract.volumes import Shape, pieces

_PIXELS_AT_ONCE = {"cpu": 2**17, "cuda": 2**24}
# How many pixels of an edge, to either side, a taper outside it starts from.
_EDGE_REACH = 7


def reduce_image(image: Tensor, binning: int, antialias: int, checkered: bool = False) -> Tensor:
    """Reduce a `(y, x)` image onto IMOD's binned grid, with its filter of that number.

    If `checkered`, every other pixel is subtracted instead, as on a chessboard.
    """
    if binning == 1:
        return image
    for _ in range(2):
        indices, weights = _reducing_taps(image.shape[0], binning, antialias)
        signed = weights * (1 - 2 * (indices % 2)) if checkered else weights
        image = functional.embedding_bag(
            torch.tensor(indices, device=image.device),
            image,
            mode="sum",
            per_sample_weights=torch.tensor(signed, dtype=image.dtype, device=image.device),
        ).T.contiguous()
    return image


def checkered_weight(size: int, binning: int, antialias: int) -> NDArray[np.float64]:
    """Give what a checkered reduction leaves of a row of ones."""
    indices, weights = _reducing_taps(size, binning, antialias)
    return np.asarray((weights * (1 - 2 * (indices % 2))).sum(axis=1), np.float64)


def to_reduced(to_raw: NDArray[np.float64], raw_shape: Shape, binning: int) -> NDArray[np.float64]:
    """Turn a `(2, 3)` map onto a raw image into one onto its `reduce_image`."""
    first = np.array([reduced_axis(size, binning)[1] for size in raw_shape[::-1]])
    return np.column_stack([to_raw[:, :2], to_raw[:, 2] - first - (binning - 1) / 2]) / binning


def transformed_rows(
    image: Tensor, to_image: NDArray[np.float64], shape: Shape, alignment: Alignment
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the aligned image some rows at a time, with the image's mean where there is no data.

    `to_image` is `(2, 3)`, from a result's `(column, row, 1)` to its place on `image`, which is
    overwritten.
    """
    if image.shape == shape and np.allclose(to_image, np.eye(2, 3), rtol=0, atol=1e-7):
        yield slice(0, shape[0]), image
        return
    fill = image.mean()
    image -= fill
    length = alignment.taper_px
    length = min(max(round(sum(shape) / 200), 16), 127) if length == 1 else length
    margin = 0 if alignment.taper_inside else length
    if margin:
        image = _with_skirt(image, length)
    elif length:
        _fade_edges(image, to_image, shape, length)
    # grid_sample's coordinates run from -1 to 1 between the image's outer edges.
    size = np.array(image.shape[::-1])[:, None]
    to_grid = (2 * (to_image + np.array([0, 0, margin + 0.5])) - size * (0, 0, 1)) / size
    across = torch.tensor(np.arange(shape[1])[:, None] * to_grid[:, 0]).to(image)
    for rows in pieces(slice(0, shape[0]), max(1, _PIXELS_AT_ONCE[image.device.type] // shape[1])):
        down = np.arange(rows.start, rows.stop)[:, None] * to_grid[:, 1] + to_grid[:, 2]
        grid = torch.tensor(down).to(image).repeat(1, shape[1]).view(1, -1, shape[1], 2)
        values = functional.grid_sample(
            image[None, None], grid.add_(across), alignment.interpolation, align_corners=False
        )
        yield rows, values[0, 0].add_(fill)


@functools.lru_cache(maxsize=8)
def _reducing_taps(
    size: int, binning: int, antialias: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    length, first = reduced_axis(size, binning)
    reach = math.ceil(((0.5, 0.5, 1, 1, 2, 2, 3)[antialias] - 0.5) * binning)
    steps = np.arange(-reach, binning + reach)
    starts = first + binning * np.arange(length)[:, None]
    distance = np.abs((steps + 0.5) / binning - 0.5)
    overhangs = (starts < 0) | (starts + binning > size)
    weights = np.where(overhangs, distance < 0.5, _kernel(antialias, distance))
    indices = starts + steps
    weights = weights * ((indices >= 0) & (indices < size))
    return indices.clip(0, size - 1), weights / weights.sum(axis=1, keepdims=True)


def _kernel(number: int, t: NDArray[np.float64]) -> Any:
    """Evaluate box, box, Blackman, triangle, Mitchell, Lanczos-2 or Lanczos-3, for t from 0."""
    blackman = 0.42 + 0.5 * np.cos(np.pi * t) + 0.08 * np.cos(2 * np.pi * t)
    mitchell = np.where(t < 1, 21 * t**3 - 36 * t**2 + 16, (2 - t) ** 2 * (8 - 7 * t))
    lanczos = [np.sinc(t) * np.sinc(t / lobes) * (t < lobes) for lobes in (2, 3)]
    box = t < 0.5
    return (box, box, blackman * (t < 1), (1 - t) * (t < 1), mitchell * (t < 2), *lanczos)[number]


def _with_skirt(image: Tensor, length: int) -> Tensor:
    """Surround an image with its smoothed edges, fading to zero."""
    away = torch.arange(1.0, length + 1, device=image.device)[:, None]
    along = torch.arange(-_EDGE_REACH, _EDGE_REACH + 1.0, device=image.device)
    kernels = 1 / (4 + torch.hypot(away, along))
    kernels *= (1 - away / length) / kernels.sum(dim=1, keepdim=True)

    def skirt(edge: Tensor) -> Tensor:
        padded = functional.pad(edge[None], (_EDGE_REACH, _EDGE_REACH), mode="replicate")[0]
        return kernels @ padded.unfold(0, len(along), 1).T

    result = functional.pad(image, (length,) * 4)
    for lines in (result[length:-length].T, result):
        lines[:length], lines[-length:] = skirt(lines[length]).flip(0), skirt(lines[-length - 1])
    return result


def _fade_edges(image: Tensor, to_image: NDArray[np.float64], shape: Shape, length: int) -> None:
    """Fade an image towards the parts of its edges that fall inside the aligned image."""
    to_aligned = np.linalg.inv(np.vstack([to_image, (0, 0, 1)]))[:2]
    weights = torch.ones_like(image)
    for axis, lines in enumerate((weights.T, weights)):
        count, size = lines.shape
        along, depth = np.arange(size), np.arange(min(length, count))
        for beyond, inward in ((-1, depth), (count, count - 1 - depth)):
            points = np.ones((3, size))
            points[axis], points[1 - axis] = beyond, along
            place = (to_aligned @ points).T
            shown = along[((place > -0.5) & (place < np.array(shape[::-1]) - 0.5)).all(axis=1)]
            if shown.size:
                distance = np.hypot(depth[:, None], along - along.clip(shown[0], shown[-1]))
                fade = torch.tensor((distance + 1) / length).to(image)
                lines[inward] = torch.minimum(lines[inward], fade)
    image *= weights
