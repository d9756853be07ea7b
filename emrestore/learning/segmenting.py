"""Applying a segmentation model, and finding particles in what it gives."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from skimage.filters import threshold_otsu

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, Volume, box_shape, grown, round_up, whole
from emrestore.learning import devices
from emrestore.learning.labels import Cut, Example, stored_classes
from emrestore.learning.model import Model, on_device
from emrestore.learning.planes import Array, Plane
from emrestore.learning.prediction import tiling_for
from emrestore.learning.tiling import Tile, apply_tiled
from emrestore.quality.components import sample_boxes

#: Probabilities are stored as bytes, and this is 1.
CERTAIN = 255
# Otsu's rule splits even an empty volume in two.
_LEAST_THRESHOLD = 0.2
# Values this many standard deviations out are gold or hot voxels.
_LIMIT = 8.0
_MIRRORED = 8

Bytes = NDArray[np.uint8]


class Standardised:
    """A stack with a mean of 0 and a spread of 1, leaving out its padding and its extremes."""

    def __init__(self, stack: Volume, name: str) -> None:
        self.shape, self._plane = tuple(stack.shape), Plane(stack, None, name)
        pairs, smooth = [], []
        for box in sample_boxes(self.shape):
            rows = self._plane.read(box).astype(np.float64)
            varies = rows[..., 1:] != rows[..., :-1]
            pairs.append([rows[..., 1:][varies], rows[..., :-1][varies]])
            smooth.append(ndimage.uniform_filter(rows, (1, 5, 5))[..., 1:][varies][::7])
        values = np.concatenate(pairs, axis=1)
        if not values.size:
            raise UserError(f"{name} is constant, so there is nothing to segment.")
        values = values.clip(*np.percentile(values, (0.5, 99.5)))
        self._mean, self._std = float(values.mean()), float(values.std()) or 1.0
        #: How much neighbours differ. It tells raw data from restored.
        self.roughness = float((values[0] - values[1]).std() / self._std)
        means = np.concatenate(smooth)
        means = means.clip(*np.percentile(means, (0.5, 99.5)))
        means -= means.mean()
        #: The skewness of local means. It is negative where objects are dark.
        self.skew = float(((means / (means.std() or 1)) ** 3).mean())

    def __getitem__(self, box: Box) -> Array:
        values = self._plane.read(box)
        values -= self._mean
        values /= self._std
        return values.clip(-_LIMIT, _LIMIT, out=values)


class Segmenter:
    """A segmentation model on a device."""

    def __init__(self, model: Model, device: torch.device, tile_memory_gb: float | None) -> None:
        self.classes = stored_classes(model.info.classes)
        self._network, self._device = on_device(model.network, device).eval(), device
        self.axes, self._memory_gb = self._network.axes, tile_memory_gb
        self._dtype = torch.float16 if device.type == "cuda" else torch.float32

    def pieces(
        self, stack: Standardised, region: Box | None = None
    ) -> Iterator[tuple[Box, Bytes, Bytes]]:
        """Yield boxes, each voxel's class index, and the probabilities to detect each class by."""
        region = region or whole(stack.shape)
        tiling = tiling_for(self._network, stack.shape[-self.axes :], self._device, self._memory_gb)
        planes = [(slice(z, z + 1),) for z in range(region[0].start, region[0].stop)]
        for plane in planes if self.axes == 2 else [()]:
            work = partial(self._tile, stack, plane)
            for target, (mask, chances) in apply_tiled(work, tiling, region[-self.axes :]):
                box = (*plane, *target)
                yield box, mask.reshape(box_shape(box)), chances.reshape(-1, *box_shape(box))

    @torch.inference_mode()
    def _tile(self, stack: Standardised, plane: Box, tile: Tile) -> tuple[Bytes, Bytes]:
        values = stack[grown((*plane, *tile.source), 0, stack.shape)]
        values = values.reshape(values.shape[-self.axes :])
        # Sparse labels say little of a network's own faces, so those are moved off the volume's.
        margin, pads = round_up(_MIRRORED, self._network.stride), []
        for side, size in zip(tile.source, stack.shape[-self.axes :]):
            beyond = side.stop - size
            pads.append((margin * (side.start == 0), (margin + beyond) * (beyond >= 0)))
        keep = tuple(slice(s.start + pad[0], s.stop + pad[0]) for s, pad in zip(tile.keep, pads))
        inputs = torch.from_numpy(np.pad(values, pads, "symmetric")).to(self._device)
        with devices.precision(self._device, self._dtype):
            logits = self._network(inputs[None, None], keep)[0]
        chances, count = logits.float().softmax(0), len(self.classes.numbers)
        detected = chances[1 - count :].mul(CERTAIN).round_().byte()
        if self.classes.radii:
            chances[1:count] += chances[count:]
        # Comparing a few planes in turn is many times faster than argmax over the first axis.
        mask, best = torch.zeros_like(detected[0]), chances[0]
        for index in range(1, count):
            mask.masked_fill_(chances[index] > best, index)
            torch.maximum(best, chances[index], out=best)
        return mask.cpu().numpy(), detected.cpu().numpy()

    def held_out_confusion(self, examples: Sequence[Example], cut: Cut) -> NDArray[np.int64]:
        """Count the held-out voxels by their true class and by the one that they are given."""
        count = len(self.classes.numbers)
        owners, confusion = np.array([*self.classes.owners, -1]), np.zeros(count**2, np.int64)
        for example in examples:
            points = np.concatenate([spots.points for spots in example.spots.values()])
            points = points[cut.holds(points[:, cut.axis])]
            stack, planes = (
                Standardised(example.stack, example.name),
                points[:, 0] * (self.axes == 2),
            )
            for group in (points[planes == z] for z in np.unique(planes)):
                region = tuple(map(slice, group.min(0).tolist(), (group.max(0) + 1).tolist()))
                for box, mask, _ in self.pieces(stack, region):
                    true = owners[example.outputs(box)]
                    confusion += np.bincount((true * count + mask)[true >= 0], None, count**2)
        return confusion.reshape(count, count)


def otsu_level(histogram: NDArray[Any]) -> int:
    """Give the stored probability above which a voxel belongs to a particle."""
    least = round(_LEAST_THRESHOLD * CERTAIN)
    if np.count_nonzero(histogram) < 2:
        return least
    return max(least, int(threshold_otsu(hist=(histogram.astype(float), np.arange(CERTAIN + 1)))))
