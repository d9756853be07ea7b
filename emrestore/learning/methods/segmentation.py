"""Learning to classify voxels from sparse labels."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from emrestore.contract.options.training import TrainingOptions
from emrestore.contract.volumes import Shape, round_up
from emrestore.learning.labels import Classes, Cut, Example
from emrestore.learning.model import Model, ModelInfo, new_network, on_device
from emrestore.learning.optimisers import keras_adam, muon_and_adam, trapezoid
from emrestore.learning.patches import PatchPool
from emrestore.learning.segmenting import Standardised
from emrestore.learning.training import Budget, Point, is_due_evenly

_PATCH_STREAM, _STEP_STREAM, _VALIDATION_STREAM = range(3)
#: The side of a patch and the patches in a batch, by the number of axes and the device.
_SIZES = {(2, "cpu"): (160, 4), (3, "cpu"): (32, 4), (2, "cuda"): (192, 16), (3, "cuda"): (48, 16)}
_POOL_VOXELS, _VALIDATION_VOXELS = 2**21, 2**20
_DEFAULT_BUDGET = Budget(steps=2000, seconds=270)
_RATE = 0.02
_TURNED_SHARE, _MOST_BLEND = 0.8, 0.5


def _architecture(axes: int, classes: Classes, is_paper: bool) -> dict[str, Any]:
    """Choose a network that sees the largest particle whole."""
    depth = 4 if axes == 2 else 2
    while 2 ** (depth + 2) < max(classes.radii, default=0) * 1.3 and depth < 7 - axes:
        depth += 1
    sizes = {"axes": axes, "depth": depth, "outputs": classes.outputs}
    if is_paper:
        return {"name": "unet-classifier", "channels": 16, **sizes}
    return {"name": "pyramid-classifier", "channels": 16, "coarse_channels": 32, **sizes}


def _turned(batch: Tensor, rng: np.random.Generator) -> Tensor:
    """Turn most patches about z, and zoom them a little.

    Nearest neighbours keep the labels whole and the noise as strong as it was.
    """
    count, (height, width) = len(batch), batch.shape[-2:]
    exponents = rng.normal(0, 0.04, count) + 2j * np.pi * rng.random(count)
    turn = np.exp(exponents * (rng.random(count) < _TURNED_SHARE))
    matrices = np.zeros((count, 2, 3), np.float32)
    matrices[:, 0, 0] = matrices[:, 1, 1] = turn.real
    matrices[:, 0, 1], matrices[:, 1, 0] = -turn.imag * height / width, turn.imag * width / height
    planes = batch.reshape(count, -1, height, width)
    grid = affine_grid(torch.from_numpy(matrices).to(batch.device), list(planes.shape), False)
    return grid_sample(planes, grid, "nearest", "reflection", False).reshape(batch.shape)


class Segmentation:
    """A batch is `(n, 2, ...)`: standardised values, and each voxel's output or -1."""

    def __init__(
        self,
        examples: Sequence[Example],
        classes: Classes,
        axes: int,
        cut: Cut | None,
        options: TrainingOptions,
        device: torch.device,
        start: Model | None,
    ) -> None:
        self._examples, self._classes, self._cut = examples, classes, cut
        self._device, self._axes, self._is_new = device, axes, start is None
        self._stacks = [Standardised(example.stack, example.name) for example in examples]
        self._architecture = _architecture(axes, classes, options.preset != "default")
        if start:
            self._architecture = start.info.architecture
        self._is_paper = self._architecture["name"] == "unet-classifier"
        self.network = on_device(new_network(self._architecture, start, options.seed), device)

        stride, (side, batch) = self.network.stride, _SIZES[axes, device.type]
        side = options.patch or max(side, 8 * stride)
        preset: Any = "paper" if self._is_paper else "default"
        self._batch = options.batch or batch
        self.options = replace(options, preset=preset, patch=side, batch=self._batch)
        room = np.max([example.stack.shape for example in examples], axis=0)
        self._shape = tuple(round_up(int(min(side, size)), stride) for size in room[-axes:])
        voxels = math.prod(self._shape)
        self.fewest_planes = self._shape[0] // stride if axes == 3 else 3
        per_voxel = self.network.training_bytes_per_voxel + 40 * classes.outputs
        self.bytes_per_sample = voxels * per_voxel
        self._batches = max(1, min(32, _POOL_VOXELS // (voxels * self._batch)))
        self._pool = PatchPool(self._load_pool, self._batches, device)

    def budget(self) -> Budget:
        """Give the user's budget, or one that two cores get through in under five minutes."""
        return _DEFAULT_BUDGET.unless(self.options.steps, self.options.train_seconds)

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Give the recipe's optimisers."""
        if self._is_paper:
            return keras_adam(self.network)
        return muon_and_adam(self.network, _RATE * (1 if self._is_new else 0.3))

    def rate(self, fraction: float, curve: Sequence[Point]) -> float:
        """Scale the learning rate."""
        return 1 if self._is_paper else trapezoid(fraction)

    def validation_is_due(self, step: int, fraction: float, curve: Sequence[Point]) -> bool:
        """Validate at even intervals."""
        return is_due_evenly(step, fraction, curve)

    def draw(self, step: int) -> Tensor:
        """Give a step's batch. Few labels are soon learnt by heart, so it is turned and varied."""
        first = step % self._batches * self._batch
        pool = self._pool.at(step)
        batch = pool[first : first + self._batch]
        if self._is_paper:
            return batch
        rng = self._rng(_STEP_STREAM, step)
        batch = _turned(batch, rng)
        values, each = batch[:, 0], (len(batch), *[1] * self._axes)
        # Another patch serves as fresh noise of the right kind. Masks may tell their classes by
        # grey value alone, which it would hide.
        gain, offset, blend = (
            torch.tensor(drawn, dtype=torch.float32, device=self._device)
            for drawn in (
                np.exp(rng.normal(0, 0.1, each)),
                rng.normal(0, 0.1, each),
                rng.uniform(0, _MOST_BLEND * bool(self._classes.radii), each),
            )
        )
        others = pool[torch.from_numpy(rng.integers(len(pool), size=len(batch))), 0]
        others = others - others.mean(list(range(1, others.ndim)), keepdim=True)
        values.sub_(blend * others).mul_(gain / (1 + blend**2).sqrt()).add_(offset)
        return batch

    def validation_samples(self) -> Tensor:
        """Give patches of the held-out labels."""
        return self._held_out

    def loss(self, samples: Tensor, fraction: float | None) -> Tensor:
        """Add cross-entropy, and one less the soft Dice. Validation has only the latter.

        Cross-entropy rises on held-out labels as a network grows sure, even while it errs less.
        """
        self.network.train(fraction is not None)
        logs: Tensor = self.network(samples[:, :1]).float().flatten(2).log_softmax(1)
        outputs = torch.arange(self._classes.outputs, device=self._device)
        wanted = (samples[:, 1:].flatten(2) == outputs[:, None]).float()
        known = wanted.sum(1, keepdim=True)
        entropy = -((logs * wanted).sum((1, 2)) / known.sum((1, 2)).clamp(min=1)).mean()
        chances, wanted = logs[:, 1:].exp() * known, wanted[:, 1:]
        hit, said, true = (t.sum((0, 2)) for t in (chances * wanted, chances, wanted))
        overlap: Tensor = 1 - ((2 * hit + 1) / (said + true + 1)).mean()
        if fraction is None:
            return overlap
        return entropy if self._is_paper else entropy + overlap

    @cached_property
    def _held_out(self) -> Tensor:
        if self._cut is None:
            return torch.empty(0)
        voxels = min(_VALIDATION_VOXELS, sum(math.prod(stack.shape) for stack in self._stacks))
        count = max(8, voxels // math.prod(self._shape) // 8 * 8)
        return self._patches(count, self._rng(_VALIDATION_STREAM, 0), True).to(self._device)

    def _load_pool(self, index: int) -> Tensor:
        return self._patches(self._batches * self._batch, self._rng(_PATCH_STREAM, index), False)

    def _rng(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.options.seed, stream, index])

    def _places(self, held_out: bool) -> tuple[np.ndarray, np.ndarray]:
        """Give rows of an example and a point, and chances that make half of them background."""
        rows, chances = [], []
        for output in range(self._classes.outputs):
            own = [(i, e.spots[output]) for i, e in enumerate(self._examples) if output in e.spots]
            if own:
                points = np.concatenate([np.insert(s.points, 0, i, axis=1) for i, s in own])
                weights = np.concatenate([spots.weights for _, spots in own])
                if self._cut:
                    weights *= self._cut.holds(points[:, 1 + self._cut.axis]) == held_out
                share = 1 if output else self._classes.outputs - 1
                rows.append(points)
                chances.append(weights * share / weights.sum())
        return np.concatenate(rows), np.concatenate(chances) / sum(map(np.sum, chances))

    @cached_property
    def _training_places(self) -> tuple[np.ndarray, np.ndarray]:
        return self._places(False)

    def _patches(self, count: int, rng: np.random.Generator, held_out: bool) -> Tensor:
        rows, chances = self._places(True) if held_out else self._training_places
        sides = np.array((1, *self._shape)[-3:])
        patches = np.empty((count, 2, *sides), np.float32)
        for patch, (index, *point) in zip(patches, rng.choice(rows, count, p=chances)):
            example = self._examples[index]
            corner = self._corner(np.array(point), sides, example.stack.shape, rng)
            starts, stops = np.maximum(0, corner), np.minimum(corner + sides, example.stack.shape)
            box = tuple(map(slice, starts.tolist(), stops.tolist()))
            outputs = example.outputs(box)
            if cut := self._cut:
                other_side = cut.holds(np.arange(starts[cut.axis], stops[cut.axis])) != held_out
                outputs.swapaxes(0, cut.axis)[other_side] = -1
            pads = list(zip(starts - corner, corner + sides - stops))
            patch[0] = np.pad(self._stacks[index][box], pads, "symmetric")
            patch[1] = np.pad(outputs, pads, "symmetric")
            if not self._is_paper:
                patch[:] = np.flip(patch, tuple(1 + np.flatnonzero(rng.integers(2, size=3))))
        return torch.from_numpy(patches).reshape(count, 2, *self._shape)

    def _corner(
        self, point: np.ndarray, sides: np.ndarray, shape: Shape, rng: np.random.Generator
    ) -> np.ndarray:
        """Place a patch around a point, and all but inside the volume.

        Sparse labels must come to lie at every place in the network's blocks, even in a volume that
        is no larger than a patch.
        """
        corner = point - (sides * rng.uniform(0.25, 0.75, 3)).astype(int)
        corner = np.maximum(0, np.minimum(corner, shape - sides)) + rng.integers(-2, 3, 3)
        return np.asarray(corner.clip(point - sides + 1, point))

    def model(self, curve: Sequence[Point], voxel_size_angstrom: float | None) -> Model:
        """Give the trained model."""
        roughness, skew = np.median([(s.roughness, s.skew) for s in self._stacks], axis=0).tolist()
        info = ModelInfo(
            architecture=self._architecture,
            method="segment",
            applied_to="mean",
            voxel_size_angstrom=voxel_size_angstrom,
            options=asdict(self.options),
            curve=[list(point) for point in curve],
            classes=asdict(self._classes) | {"roughness": roughness, "skew": skew},
        )
        return Model(self.network, info)
