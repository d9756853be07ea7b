"""The classical filters that learnt denoisers are compared with."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from torch import Tensor

from emrestore.contract.options.segmentation import FilterSettings
from emrestore.contract.volumes import Box, box_shape, grown, relative
from emrestore.learning import devices
from emrestore.learning.planes import Array, Plane
from emrestore.learning.tiling import Tile, Tiling, apply_tiled
from emrestore.quality.components import sample_boxes

# The explicit scheme is stable up to 1/6 in three dimensions.
TIME_STEP = 0.15
# Edges move little in so many steps, so they share one diffusion tensor.
_STEPS_PER_TENSOR = 5
# Weickert's constant, with which the flux across an edge is greatest at the threshold.
_FLUX_PEAK = 3.31488
_BYTES_PER_VOXEL = {"nad": 80, "gaussian": 16, "median": 16}
_SORTED_VALUES = 2**18


def filtered(
    plane: Plane, settings: FilterSettings, device: torch.device, tile_memory_gb: float | None
) -> Iterator[tuple[Box, Array]]:
    """Yield an image or a volume, filtered, in `(z, y, x)` boxes. Its faces are mirrors."""
    if settings.method == "gaussian":
        reach = math.ceil(4 * settings.sigma)
        function = partial(ndimage.gaussian_filter, sigma=settings.sigma, radius=reach)
    elif settings.method == "median":
        reach, function = settings.size // 2, partial(median, size=settings.size)
    else:
        tensors = -(-settings.iterations // _STEPS_PER_TENSOR)
        reach = settings.iterations + tensors * (_radius(settings.sigma) + 1)
        threshold = settings.edge * median_gradient(plane, settings.sigma)
        function = partial(_diffused, settings=settings, threshold=threshold, device=device)

    def work(tile: Tile) -> Array:
        return np.asarray(function(plane.read(tile.source))[tile.keep])

    memory = tile_memory_gb * 1e9 if tile_memory_gb else devices.working_bytes(device)
    voxels = min(2**26, int(memory / _BYTES_PER_VOXEL[settings.method]))
    for target, values in apply_tiled(work, Tiling(plane.shape, 1, reach, voxels)):
        box = plane.in_stack(target)
        yield box, values.reshape(box_shape(box))


def median(values: Array, size: int) -> Array:
    """Give what scipy's `median_filter` gives. numpy's vectorised sort is several times faster."""
    result, count = np.empty_like(values), size**values.ndim
    windows = sliding_window_view(np.pad(values, size // 2, "symmetric"), (size,) * values.ndim)
    rows = max(1, _SORTED_VALUES // (count * values.shape[-1]))
    for plane in np.ndindex(values.shape[:-2]):
        for row in range(0, values.shape[-2], rows):
            band = (*plane, slice(row, row + rows))
            ordered = np.array(windows[band], order="C").reshape(-1, count)
            ordered.sort()
            result[band] = ordered[:, count // 2].reshape(-1, values.shape[-1])
    return result


def median_gradient(plane: Plane, sigma: float) -> float:
    """Measure the typical length of the smoothed gradient, on a sample that is not constant."""
    lengths, axes = [], len(plane.shape)
    for box in sample_boxes((1, *plane.shape)[-3:], depth=16):
        source = grown(box[-axes:], _radius(sigma) + 1, plane.shape)
        slopes = _slopes(_smoothed(torch.from_numpy(plane.read(source)), sigma))
        lengths.append(_length(slopes)[relative(box[-axes:], source)].flatten())
    found = torch.cat(lengths)
    return float(found[found > 0].median().nan_to_num(1))


def _diffused(
    values: Array, settings: FilterSettings, threshold: float, device: torch.device
) -> Array:
    """Run Weickert's edge-enhancing diffusion, which Frangakis and Hegerl brought to tomograms.

    The diffusion tensor is I - w wᵀ, where w points across an edge and nears a length of 1 on a
    strong one. What leaves a voxel enters its neighbour, so the mean is kept.
    """
    image = torch.from_numpy(values).to(device)
    axes = [axis for axis in range(image.ndim) if image.shape[axis] > 1]
    slopes, along, flux = _slopes(image), torch.empty_like(image), torch.empty_like(image)
    for step in range(settings.iterations):
        if step % _STEPS_PER_TENSOR == 0:
            across = _slopes(_smoothed(image, settings.sigma))
            length = _length(across).clamp_(min=threshold / 4)
            blocked = (threshold / length).square_().square_().square_().mul_(-_FLUX_PEAK)
            across *= blocked.clamp_(min=-30).exp_().sqrt_().div_(length)
            free = {a: torch.add(*_sides(across[a].square(), a)).mul_(-0.5).add_(1) for a in axes}
        _slopes(image, slopes)
        torch.mul(across[0], slopes[0], out=along)
        for axis in range(1, image.ndim):
            along.addcmul_(across[axis], slopes[axis])
        before = image.clone()
        for axis in axes:
            # The tensor's diagonal acts between neighbours, and the rest on central differences.
            mixed = torch.addcmul(along, across[axis], slopes[axis], value=-1, out=slopes[axis])
            mixed *= across[axis]
            low, high = _sides(before, axis)
            flow = torch.sub(high, low, out=_sides(flux, axis)[0]).mul_(free[axis])
            for side in _sides(mixed, axis):
                flow.sub_(side, alpha=0.5)
            for side, sign in zip(_sides(image, axis), (1, -1)):
                side.add_(flow, alpha=sign * TIME_STEP)
    return image.cpu().numpy()


def _sides(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """View the voxels before and after each inner face."""
    count = values.shape[axis] - 1
    return values.narrow(axis, 0, count), values.narrow(axis, 1, count)


def _slopes(image: Tensor, out: Tensor | None = None) -> Tensor:
    """Give central differences along each axis, and 0 across the faces."""
    out = image.new_empty(image.ndim, *image.shape) if out is None else out
    for axis, (slope, size) in enumerate(zip(out, image.shape)):
        if size > 2:
            low, high = (image.narrow(axis, start, size - 2) for start in (0, 2))
            torch.sub(high, low, out=slope.narrow(axis, 1, size - 2)).mul_(0.5)
        for end in (0, -1):
            slope.select(axis, end).zero_()
    return out


def _length(vectors: Tensor) -> Tensor:
    length = vectors[0].abs()
    for part in vectors[1:]:
        length.hypot_(part)
    return length


def _radius(sigma: float) -> int:
    return max(1, round(2.5 * sigma))


def _smoothed(image: Tensor, sigma: float) -> Tensor:
    """Apply a short Gaussian on the device. Beyond a face, a voxel sees its own value."""
    weights = np.exp(-0.5 * (np.arange(1, _radius(sigma) + 1) / sigma) ** 2)
    weights /= 1 + 2 * weights.sum()
    for axis, size in enumerate(image.shape):
        result = image.clone()
        for shift, weight in enumerate(weights[: size - 1].tolist(), start=1):
            step = image.narrow(axis, shift, size - shift) - image.narrow(axis, 0, size - shift)
            result.narrow(axis, 0, size - shift).add_(step, alpha=weight)
            result.narrow(axis, shift, size - shift).sub_(step, alpha=weight)
        image = result
    return image
