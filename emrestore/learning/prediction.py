"""Applying a denoiser to two halves, and measuring how well it does."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emrestore.contract.volumes import Box, Shape, box_shape, relative
from emrestore.learning import devices
from emrestore.learning.model import Model, on_device
from emrestore.learning.networks.base import Network, cropped
from emrestore.learning.pairs import HalfPair, Level, held_out_rows, slab
from emrestore.learning.tiling import Tile, Tiling, apply_tiled
from emrestore.quality.snr import PartSums, shell_sums

# The step of the finite difference in Stein's estimate, as a share of the noise.
_PROBE = 0.1
_SNR_VOXELS, _FEWEST_PARTS = 2**21, 12
# cuDNN indexes a tensor with 32 bits. No tensor takes more than half of a tile's memory.
_MAX_TILE_BYTES = 2 * 4 * (2**31 - 1)
# A GPU's tile and its result pass through the host's memory, at 16 bytes a voxel.
_MAX_HOST_VOXELS = 2**26


def tiling_for(
    network: Network, shape: Shape, device: torch.device, tile_memory_gb: float | None
) -> Tiling:
    """Choose the largest tiles that the user's limit, or the device, has room for."""
    memory = tile_memory_gb * 1e9 if tile_memory_gb else devices.working_bytes(device)
    voxels = int(min(memory, _MAX_TILE_BYTES) / network.prediction_bytes_per_voxel)
    if tile_memory_gb is None:
        voxels = min(voxels, _MAX_HOST_VOXELS)
    return Tiling(shape, network.stride, network.reach, voxels)


class Predictor:
    """A model on a device, set up for one tomogram."""

    def __init__(
        self, model: Model, pair: HalfPair, device: torch.device, tile_memory_gb: float | None
    ) -> None:
        self._network, self.pair, self.device = on_device(model.network, device), pair, device
        self._network.eval()
        self._on_mean = model.info.applied_to == "mean"
        stored = Level(**model.info.normalisation) if model.info.normalisation else None
        #: True when the model's fixed normalisation does not suit this tomogram and is not used.
        self.renormalised = stored is not None and not _alike(stored, pair.level)
        self._fixed_level = None if self.renormalised else stored
        # cryoCARE's models are reproduced to 1e-4, which half precision would not do.
        self._dtype = torch.float16 if device.type == "cuda" and not stored else torch.float32
        self.tiling = tiling_for(self._network, pair.shape, device, tile_memory_gb)
        #: What `restore` made of each held-out region: of the mean, or of each half.
        self._held_out: list[tuple[Box, Tensor]] = []

    def restore(self) -> Iterator[tuple[Box, NDArray[np.float32]]]:
        """Yield the denoised volume box by box, in the input's units."""
        count, regions = 1 if self._on_mean else 2, _held_out_regions(self.pair)
        held_out = [(region, torch.empty(count, *box_shape(region))) for region in regions]
        yield from apply_tiled(partial(self._restore_tile, held_out), self.tiling)
        self._held_out = held_out

    def held_out_sums(self, unseen: Box | None = None) -> Iterator[PartSums]:
        """Yield the sums behind the SNR, from the rows that training leaves out or another box."""
        regions = [unseen] if unseen else _held_out_regions(self.pair)
        for region in regions:
            fields = torch.empty(4, *box_shape(region))
            known = next((results for box, results in self._held_out if box == region), None)
            probe = partial(self._probe_tile, region, known)
            for box, piece in apply_tiled(probe, self.tiling, region):
                cropped(fields, relative(box, region))[:] = piece
            yield from shell_sums(fields.numpy(), parts=-(-_FEWEST_PARTS // len(regions)))

    @torch.inference_mode()
    def _restore_tile(self, held_out: list[tuple[Box, Tensor]], tile: Tile) -> NDArray[np.float32]:
        halves, padding = self.pair.read(tile.source, self.device)
        if self._on_mean:
            results = self._apply(halves[0].add_(halves[1]).mul_(0.5), tile)[None]
        else:
            results = self._apply_to_each(halves, tile)
        for region, kept in held_out:
            sides = zip(region, tile.target, strict=True)
            box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides)
            if min(box_shape(box)) > 0:
                part = cropped(results, relative(box, tile.target))
                cropped(kept, relative(box, region)).copy_(part)
        result = results[0] if self._on_mean else results[0].lerp_(results[1], 0.5)
        level = self.pair.level
        values = result.mul_(level.std).add_(level.mean).cpu().numpy()
        if padding is not None:
            flat = cropped(padding, tile.keep).numpy()
            even, odd = (half[tile.target][flat] for half in (self.pair.even, self.pair.odd))
            values[flat] = (even.astype(np.float32) + odd) / 2
        return values

    @torch.inference_mode()
    def _probe_tile(self, region: Box, known: Tensor | None, tile: Tile) -> Tensor:
        """Give the mean, the half difference, the result, and its response to that difference."""
        halves, padding = self.pair.read(tile.source, self.device)
        mean, difference = halves.mean(0), (halves[0] - halves[1]) / 2
        if known is not None:
            known = cropped(known, relative(tile.target, region)).to(self.device)
        if self._on_mean:
            result = self._apply(mean, tile) if known is None else known[0]
            response = (self._apply(mean + _PROBE * difference, tile) - result) / _PROBE
        else:
            even, odd = self._apply_to_each(halves, tile) if known is None else known
            result, response = (even + odd) / 2, (even - odd) / 2
        inputs = cropped(mean, tile.keep), cropped(difference, tile.keep)
        fields = torch.stack([*inputs, result, response]).cpu()
        return fields if padding is None else fields.masked_fill_(cropped(padding, tile.keep), 0)

    def _apply_to_each(self, halves: Tensor, tile: Tile) -> Tensor:
        """Restore both halves, which may be overwritten."""
        if self._fixed_level is None:
            return torch.stack([self._apply(half, tile) for half in halves])
        fixed, levels = self._fixed_level, self.pair.levels
        results = torch.empty_like(cropped(halves, tile.keep))
        for result, half, level in zip(results, halves, levels, strict=True):
            result[:] = self._apply(_convert(half, level, fixed), tile)
        return _convert(results, fixed, self.pair.level)

    def _apply(self, volume: Tensor, tile: Tile) -> Tensor:
        with devices.precision(self.device, self._dtype):
            result: Tensor = self._network(volume[None, None], tile.keep)
        return result[0, 0].float()


def _alike(stored: Level, found: Level) -> bool:
    return 2 / 3 < found.std / stored.std < 3 / 2 and abs(found.mean - stored.mean) < stored.std


def _convert(values: Tensor, source: Level, target: Level) -> Tensor:
    """Restandardise values from one level to another, in place."""
    return values.mul_(source.std / target.std).add_((source.mean - target.mean) / target.std)


def _held_out_regions(pair: HalfPair) -> list[Box]:
    """Give the held-out slabs or, in a large volume, a staggered window of each."""
    slabs = [slab(pair.shape, rows) for rows in held_out_rows(pair.shape)]
    voxels = sum(math.prod(box_shape(box)) for box in slabs)
    width, budget = pair.shape[2], max(_SNR_VOXELS, math.prod(pair.shape) // 64)
    window = min(width, max(32, width * min(budget, 16 * _SNR_VOXELS) // max(1, voxels)))
    # Steps of the golden ratio keep the windows from lining up along a diagonal.
    starts = [int((0.5 + 0.618 * index) % 1 * (width - window + 1)) for index in range(len(slabs))]
    return [(*box[:2], slice(x, x + window)) for box, x in zip(slabs, starts, strict=True)]
