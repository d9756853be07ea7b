"""cryoCARE: learning to denoise a tomogram from its even and odd halves."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emrestore.contract.errors import UserError
from emrestore.contract.options.training import TrainingOptions
from emrestore.contract.volumes import Shape
from emrestore.learning.model import Model, ModelInfo, new_network, on_device
from emrestore.learning.networks.base import Network
from emrestore.learning.networks.subvoxel import SubvoxelNet
from emrestore.learning.optimisers import halved_on_plateaus, keras_adam, muon_and_adam, trapezoid
from emrestore.learning.pairs import HalfPair, tilt_axis
from emrestore.learning.patches import Patches, PatchPool, wedge_keeping_flip
from emrestore.learning.training import Budget, Point, is_due_evenly

_TRAINING_STREAM, _POOL_STREAM, _VALIDATION_STREAM = range(3)
_GRID_BATCHES, _GRID_VOXELS = 5, 2**18


@dataclass(frozen=True)
class _Sizes:
    """How patches reach a device. A pool holds `pool_voxels`, and each is used `reuse` times."""

    patch: int
    batch: int
    pool_voxels: int
    reuse: int


class EvenOdd:
    """What both presets share: the patches, and the model that training leaves."""

    architecture: dict[str, Any]
    sizes: dict[str, _Sizes]
    patch_kind: type[Patches] = Patches

    def __init__(
        self,
        pairs: Sequence[HalfPair],
        options: TrainingOptions,
        device: torch.device,
        start: Model | None,
    ) -> None:
        self._pairs, self._device, self._start = pairs, device, start
        if start:
            self.architecture = start.info.architecture
        self.network = on_device(new_network(self.architecture, start, options.seed), device)

        sizes = self.sizes[device.type]
        self._side = options.patch or sizes.patch
        self._patches = self._patches_of(held_out=False)
        if not self._patches.voxels:
            raise UserError(
                "There is nothing to train on: the mask, or all that is not padding, lies within "
                "the rows kept for validation. Use a larger mask or tomogram."
            )
        self.fewest_planes = self._patches.shape[0] // self.network.stride
        self._patch_voxels = math.prod(self._patches.shape)
        self._batch = options.batch or self._default_batch(sizes.batch)
        self.options = replace(options, patch=self._side, batch=self._batch)
        batches = max(1, min(64, sizes.pool_voxels // (self._patch_voxels * self._batch)))
        self._pool_size, self._batches_per_pool = batches * self._batch, batches
        self._pool = PatchPool(self._load_pool, batches * sizes.reuse, device)

    def _patch_sides(self) -> Shape:
        return (self._side,) * 3

    def _patches_of(self, held_out: bool) -> Patches:
        return self.patch_kind(self._pairs, self._patch_sides(), self.network.stride, held_out)

    def _default_batch(self, most: int) -> int:
        return most

    def _rng(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.options.seed, stream, index])

    def _load_pool(self, index: int) -> Tensor:
        return self._patches.draw(self._pool_size, self._rng(_POOL_STREAM, index))

    def _next_patches(self, step: int) -> Tensor:
        first = step % self._batches_per_pool * self._batch
        return self._pool.at(step)[first : first + self._batch]

    def validation_samples(self) -> Tensor:
        """Give patches of the held-out rows."""
        return self._held_out

    @cached_property
    def _held_out(self) -> Tensor:
        patches = self._patches_of(held_out=True)
        count = math.ceil(min(patches.voxels, 2**20) / math.prod(patches.shape))
        return patches.draw(count, self._rng(_VALIDATION_STREAM, 0)).to(self._device)

    def _budget(self, default: Budget) -> Budget:
        return default.unless(self.options.steps, self.options.train_seconds)

    def _model(self, curve: Sequence[Point], voxel_size: float | None, on_mean: bool) -> Model:
        info = ModelInfo(
            architecture=self.architecture,
            applied_to="mean" if on_mean else "halves",
            voxel_size_angstrom=voxel_size,
            options=asdict(self.options),
            curve=[list(point) for point in curve],
        )
        return Model(self.network, info)


class Published(EvenOdd):
    """cryoCARE 0.3's network and recipe: Noise2Noise between the halves, with Adam.

    As in that program, patch positions are drawn once and no rotation is applied.
    """

    architecture = {"name": "unet", "depth": 3, "channels": 16, "kernel": 3}  # noqa: RUF012
    sizes = {"cpu": _Sizes(72, 16, 2**21, 1), "cuda": _Sizes(72, 16, 2**24, 1)}  # noqa: RUF012
    _EPOCHS, _STEPS_PER_EPOCH, _PATCHES_PER_TOMOGRAM = 100, 200, 1080

    @property
    def bytes_per_sample(self) -> float:
        """The memory that one patch takes in training."""
        return self._patch_voxels * self.network.training_bytes_per_voxel

    def budget(self) -> Budget:
        """Give the user's budget, or the published 100 epochs."""
        return self._budget(Budget(steps=self._EPOCHS * self._STEPS_PER_EPOCH))

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Give Adam, with Keras's epsilon."""
        return keras_adam(self.network)

    def rate(self, fraction: float, curve: Sequence[Point]) -> float:
        """Halve the rate after ten epochs without a better validation loss."""
        return halved_on_plateaus([p.validation_loss for p in curve if p.validation_loss])

    def validation_is_due(self, step: int, fraction: float, curve: Sequence[Point]) -> bool:
        """Validate after each epoch."""
        return step % self._STEPS_PER_EPOCH == 0

    def _load_pool(self, index: int) -> Tensor:
        pools = math.ceil(self._PATCHES_PER_TOMOGRAM * len(self._pairs) / self._pool_size)
        return super()._load_pool(index % pools)

    def draw(self, step: int) -> Tensor:
        """Give patches whose halves are swapped at random."""
        swaps = self._rng(_TRAINING_STREAM, step).integers(2, size=self._batch)
        patches = zip(self._next_patches(step), swaps, strict=True)
        return torch.stack([torch.stack([p[swap], p[1 - swap], p[2]]) for p, swap in patches])

    def loss(self, samples: Tensor, fraction: float | None) -> Tensor:
        """Give the mean squared error of predicting one half from the other."""
        source, target, weight = samples.split(1, dim=1)
        result: Tensor = self.network(source)
        return torch.mean(weight * (result - target).square())

    def model(self, curve: Sequence[Point], voxel_size_angstrom: float | None) -> Model:
        """Give the trained model."""
        return self._model(curve, voxel_size_angstrom, on_mean=False)


class Recorrupted(EvenOdd):
    """Our recipe: a small network, trained near the full dose by recorruption, with Muon.

    With m and d half the sum and half the difference of the halves, the noise of m + a·d is
    uncorrelated with that of m - d/a. a = 1 is Noise2Noise. As a falls, the input nears m, so that
    one pass over m restores the tomogram. The target's noise grows as 1/a, but both signs of d are
    in each batch, and it cancels between them.
    """

    architecture = {"name": "subvoxel", "channels": 16, "coarse_channels": 64, "blocks": 2}  # noqa: RUF012
    sizes = {"cpu": _Sizes(64, 1, 2**21, 1), "cuda": _Sizes(96, 8, 2**25, 8)}  # noqa: RUF012
    _FIRST_SHARE, _LAST_SHARE = 1.0, 0.4
    _VISITS_PER_VOXEL, _ENOUGH_STEPS, _MOST_SECONDS = 60, 4000, 420

    def _patch_sides(self) -> Shape:
        thin_axes = {tilt_axis(pair.shape) for pair in self._pairs}
        return tuple(self._short_side if thin_axes == {axis} else self._side for axis in range(3))

    @property
    def _short_side(self) -> int:
        # Noise and streaks run across the tilt axis, so that is where a wide patch pays.
        return min(self._side, max(20, self._side // 3))

    @property
    def _default_patches(self) -> float:
        return self._VISITS_PER_VOXEL * self._patches.voxels / self._patch_voxels

    def _default_batch(self, most: int) -> int:
        # A large batch would get through little data in too few steps to converge.
        return max(1, min(most, int(self._default_patches / self._ENOUGH_STEPS)))

    @cached_property
    def _same_views(self) -> bool:
        return all(pair.same_views for pair in self._pairs)

    @cached_property
    def _mirror_axes(self) -> frozenset[int]:
        return frozenset.intersection(*(pair.mirror_axes for pair in self._pairs))

    @property
    def bytes_per_sample(self) -> float:
        """The memory that one patch takes in training, with both signs."""
        return 2 * self._patch_voxels * self.network.training_bytes_per_voxel

    def budget(self) -> Budget:
        """Give the user's budget, or enough steps to visit each voxel so often."""
        steps = min(30_000, max(300, round(self._default_patches / self._batch)))
        return self._budget(Budget(steps, self._MOST_SECONDS))

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Give Muon for the weights and Adam for the biases."""
        return muon_and_adam(self.network, 0.003 if self._start else 0.01)

    def rate(self, fraction: float, curve: Sequence[Point]) -> float:
        """Warm up, hold, and fall to zero."""
        return trapezoid(fraction)

    def validation_is_due(self, step: int, fraction: float, curve: Sequence[Point]) -> bool:
        """Validate at even intervals, but not so often that it slows a short run."""
        return is_due_evenly(step, fraction, curve)

    def draw(self, step: int) -> Tensor:
        """Give patches, flipped in a way that leaves the missing wedge where it is."""
        axes = wedge_keeping_flip(self._mirror_axes, self._rng(_TRAINING_STREAM, step))
        return self._next_patches(step).flip([axis + 2 for axis in axes])

    def loss(self, samples: Tensor, fraction: float | None) -> Tensor:
        """Estimate the squared error against the noise-free tomogram, in a half's variances."""
        return self._denoising_loss(self.network, samples, fraction)

    def _denoising_loss(self, network: Network, samples: Tensor, fraction: float | None) -> Tensor:
        share = self._share(1 if fraction is None else fraction)
        even, odd, weight = samples.split(1, dim=1)
        error = recorrupted_error(network, (even + odd) / 2, (even - odd) / 2, share)
        return torch.mean(weight * error)

    def _share(self, fraction: float) -> float:
        # The difference of alternate tilts holds signal, so only Noise2Noise is valid for them.
        if not self._same_views:
            return 1.0
        return self._FIRST_SHARE + (self._LAST_SHARE - self._FIRST_SHARE) * fraction

    def model(self, curve: Sequence[Point], voxel_size_angstrom: float | None) -> Model:
        """Give the trained model."""
        if isinstance(self.network, SubvoxelNet):
            self.network.measure_grid(self._typical_inputs())
        return self._model(curve, voxel_size_angstrom, on_mean=self._same_views)

    def _typical_inputs(self) -> Iterator[Tensor]:
        rng, count = self._rng(_VALIDATION_STREAM, 1), -(-_GRID_VOXELS // self._patch_voxels)
        for _ in range(_GRID_BATCHES):
            patches = self._patches.draw(count, rng).to(self._device)
            yield patches[:, : 2 if self._same_views else 1].mean(1, keepdim=True)


def recorrupted_error(network: Network, mean: Tensor, difference: Tensor, share: float) -> Tensor:
    """Estimate each voxel's squared error against the truth, for inputs `mean ± share·difference`.

    `difference` is noise like that of `mean`, and independent of it.
    """
    signed = torch.stack([difference, -difference])
    result: Tensor = network((mean + share * signed).flatten(0, 1))
    return unbiased_square(result.unflatten(0, (2, -1)) - mean, signed, share)


def unbiased_square(residual: Tensor, difference: Tensor, share: float) -> Tensor:
    """Give the squared error against `mean - difference/share`, less the noise of that target.

    `residual` is the result for `mean + share·difference`, less `mean`.
    """
    return residual * (residual + 2 / share * difference) - difference.square()


def choose_method(
    pairs: Sequence[HalfPair], options: TrainingOptions, device: torch.device, start: Model | None
) -> Published | Recorrupted:
    """Set up the preset that the options name, or the one that suits the model to fine-tune."""
    if start:
        is_published = start.info.architecture["name"] == Published.architecture["name"]
        options = replace(options, preset="cryocare" if is_published else "default")
    preset = Published if options.preset != "default" else Recorrupted
    return preset(pairs, options, device, start)
