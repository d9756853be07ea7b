"""What the methods for images and single volumes share: two recipes, patches and the model."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emrestore.contract.options.training import TrainingOptions
from emrestore.learning.image_noise import ImageNoise
from emrestore.learning.model import Model, ModelInfo, new_network, on_device
from emrestore.learning.optimisers import halved_on_plateaus, keras_adam, muon_and_adam, trapezoid
from emrestore.learning.patches import PatchPool
from emrestore.learning.training import Budget, Point, is_due_evenly
from emrestore.learning.windows import Sample, WindowPatches

_PATCH_STREAM, _STEP_STREAM, _VALIDATION_STREAM = range(3)
_ARCHITECTURES = {
    2: {"name": "pyramid", "axes": 2, "channels": 48, "coarse_channels": 64, "depth": 3},
    3: {"name": "pyramid", "axes": 3, "channels": 16, "coarse_channels": 32, "depth": 2},
}
#: The side of a patch and the most patches in a batch, by the number of axes and the device.
_SIZES = {(2, "cpu"): (96, 4), (3, "cpu"): (32, 2), (2, "cuda"): (128, 16), (3, "cuda"): (48, 8)}
_POOL_PIXELS, _VALIDATION_PIXELS = 2**21, 2**18
_ENOUGH_STEPS, _STEPS_PER_EPOCH = 4000, 400
_RATE = 0.005


class Paper(NamedTuple):
    """A published recipe. All have CSBDeep's U-Net of depth 2, Adam and a plateau schedule."""

    network: dict[str, Any]
    patch: int
    batch: int
    epochs: int
    turns: str = ""


@dataclass(frozen=True)
class Setup:
    """What a method is made from."""

    sample: Sample
    noise: ImageNoise
    options: TrainingOptions
    device: torch.device
    start: Model | None

    @property
    def axes(self) -> int:
        """2 for images, and 3 for volumes."""
        return self.sample.windows[0].ndim - 1

    @property
    def is_paper(self) -> bool:
        """Whether the published recipe is used."""
        return is_paper(self.options, self.start)


def is_paper(options: TrainingOptions, start: Model | None) -> bool:
    """Tell whether the published recipe is asked for, or the model to fine-tune has its network."""
    return start.info.architecture["name"] == "unet" if start else options.preset != "default"


class ImageMethod:
    """A subclass gives a loss, and may add channels to a batch in `_prepare`."""

    #: The `method` of the model's header.
    name: str
    #: How often the default budget shows each pixel. Beyond that, one image is learnt by heart.
    visits = 60
    applied_to: Any = "mean"

    def __init__(
        self, setup: Setup, paper: Paper | None, description: str, may_transpose: bool = True
    ) -> None:
        self.setup, self._paper, self.description = setup, paper, description
        options, axes = setup.options, setup.axes
        self._architecture = _ARCHITECTURES[axes]
        side, batch = _SIZES[axes, setup.device.type]
        # Scan lines and rays have a direction, which the network should know.
        self._turns = "flip" + " transpose" * (len(set(setup.noise.reach)) == 1)
        if paper:
            self._architecture = {"name": "unet", "axes": axes, "depth": 2, **paper.network}
            side, batch, self._turns = paper.patch, paper.batch, paper.turns
        if not may_transpose:
            self._turns = self._turns.replace("transpose", "")
        if setup.start:
            self._architecture = setup.start.info.architecture
        network = new_network(self._architecture, setup.start, options.seed)
        self.network = on_device(network, setup.device)

        training, self._held_out_windows = setup.sample.split()
        self._side = options.patch or side
        self._patches = WindowPatches(training, self._side, network.stride)
        self._patch_pixels = math.prod(self._patches.shape)
        self._default_patches = self.visits * self._patches.pixels / self._patch_pixels
        if not paper:
            # A large batch would get through little data in too few steps to converge.
            batch = max(2, min(batch, int(self._default_patches / _ENOUGH_STEPS)))
        self._batch = options.batch or batch
        preset = "paper" if paper else "default"
        self.options = replace(options, preset=preset, patch=self._side, batch=self._batch)  # type: ignore[arg-type]
        self.fewest_planes = self._patches.shape[0] // network.stride if axes == 3 else 3
        self.bytes_per_sample = 2 * self._patch_pixels * network.training_bytes_per_voxel
        self._batches = max(1, min(32, _POOL_PIXELS // (self._patch_pixels * self._batch)))
        self._pool = PatchPool(self._load_pool, self._batches, setup.device)

    def _prepare(self, patches: Tensor, generator: torch.Generator) -> Tensor:
        """Do a step's random work, so that the loss itself has none."""
        return patches

    def _error(self, samples: Tensor, fraction: float | None) -> Tensor:
        raise NotImplementedError

    def loss(self, samples: Tensor, fraction: float | None) -> Tensor:
        """Give the mean loss of some samples."""
        self.network.train(fraction is not None)
        return self._error(samples, fraction)

    def budget(self) -> Budget:
        """Give the user's budget, the published one, or one that suits the amount of data."""
        steps = min(30_000, max(400, round(self._default_patches / self._batch)))
        default = (
            Budget(self._paper.epochs * _STEPS_PER_EPOCH) if self._paper else Budget(steps, 420)
        )
        return default.unless(self.options.steps, self.options.train_seconds)

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Give the recipe's optimisers."""
        if self._paper:
            return keras_adam(self.network)
        return muon_and_adam(self.network, _RATE * (0.3 if self.setup.start else 1))

    def rate(self, fraction: float, curve: Sequence[Point]) -> float:
        """Scale the learning rate."""
        if self._paper:
            return halved_on_plateaus([p.validation_loss for p in curve if p.validation_loss])
        return trapezoid(fraction)

    def validation_is_due(self, step: int, fraction: float, curve: Sequence[Point]) -> bool:
        """Validate after each epoch, or at even intervals."""
        return step % _STEPS_PER_EPOCH == 0 if self._paper else is_due_evenly(step, fraction, curve)

    def draw(self, step: int) -> Tensor:
        """Give a step's batch."""
        first = step % self._batches * self._batch
        patches = self._pool.at(step)[first : first + self._batch]
        return self._prepare(patches, self._generator(_STEP_STREAM, step))

    def validation_samples(self) -> Tensor:
        """Give patches of the held-out windows."""
        return self._held_out

    @cached_property
    def _held_out(self) -> Tensor:
        patches = WindowPatches(self._held_out_windows, self._side, self.network.stride)
        if not patches.pixels:
            return torch.empty(0)
        count = math.ceil(min(4 * patches.pixels, _VALIDATION_PIXELS) / math.prod(patches.shape))
        drawn = patches.draw(count, self._rng(_VALIDATION_STREAM, 0), self._turns)
        return self._prepare(drawn.to(self.setup.device), self._generator(_VALIDATION_STREAM, 1))

    def _load_pool(self, index: int) -> Tensor:
        rng = self._rng(_PATCH_STREAM, index)
        return self._patches.draw(self._batches * self._batch, rng, self._turns)

    def _rng(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.options.seed, stream, index])

    def _generator(self, stream: int, index: int) -> torch.Generator:
        seed = int(self._rng(stream, index).integers(2**63))
        return torch.Generator(self.setup.device).manual_seed(seed)

    def model(self, curve: Sequence[Point], pixel_size_angstrom: float | None) -> Model:
        """Give the trained model."""
        sample = self.setup.sample
        noise = self.setup.noise.describe(sample.typical["std"])
        info = ModelInfo(
            architecture=self._architecture,
            method=self.name,
            applied_to=self.applied_to,
            normalisation=sample.typical,
            voxel_size_angstrom=pixel_size_angstrom,
            options=asdict(self.options),
            curve=[list(point) for point in curve],
            noise=noise | {"streaks": sample.streaks, "training": self.description},
        )
        return Model(self.network, info)
