"""The one trainer."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from emrestore.contract.errors import UserError
from emrestore.learning import devices


class Point(NamedTuple):
    """A point of the loss curve. `validation_loss` is None when no voxel could be held out."""

    step: int
    training_loss: float
    validation_loss: float | None


class Method(Protocol):
    """What the trainer needs of a way to learn."""

    @property
    def network(self) -> nn.Module:
        """The weights to train, on the device."""

    @property
    def bytes_per_sample(self) -> float:
        """The memory that one sample's forward and backward pass takes."""

    @property
    def fewest_planes(self) -> int:
        """The depth of the smallest feature map in training."""

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Give optimisers that cover the weights between them."""

    def rate(self, fraction: float, curve: Sequence[Point]) -> float:
        """Scale the optimisers' learning rates, `fraction` of the way through training."""

    def validation_is_due(self, step: int, fraction: float, curve: Sequence[Point]) -> bool:
        """Say whether to validate now. The last step is always validated."""

    def draw(self, step: int) -> Tensor:
        """Give a step's batch on the device. It depends only on the seed and the step."""

    def validation_samples(self) -> Tensor:
        """Give the same held-out samples each time. There may be none."""

    def loss(self, samples: Tensor, fraction: float | None) -> Tensor:
        """Give the mean loss of some samples. `fraction` is None in validation."""


@dataclass(frozen=True)
class Budget:
    """Training ends when either runs out."""

    steps: float = math.inf
    seconds: float = math.inf

    def unless(self, steps: int | None, seconds: float | None) -> "Budget":
        """Give the user's budget if there is one, and otherwise this one."""
        return Budget(steps or math.inf, seconds or math.inf) if steps or seconds else self


def is_due_evenly(step: int, fraction: float, curve: Sequence[Point]) -> bool:
    """Space a run's validations evenly, but not so closely that they slow a short run."""
    previous = curve[-1].step if curve else 0
    return fraction * 16 >= len(curve) + 1 and step - previous >= 200


@dataclass(frozen=True)
class Progress:
    """Where training stands after a step. `point` is set when the step ended in a validation."""

    step: int
    fraction: float
    seconds: float
    point: Point | None

    @property
    def seconds_left(self) -> float:
        """The time that the rest will take at the pace so far."""
        return self.seconds * (1 - self.fraction) / max(self.fraction, 1e-9)


class Trainer:
    """Runs a method's steps, and leaves its network with the weights that validated best."""

    def __init__(self, method: Method, budget: Budget, device: torch.device) -> None:
        self.method, self.budget, self.device = method, budget, device
        self.step, self.seconds = 0, 0.0
        self.curve: list[Point] = []
        self._optimisers = method.optimisers()
        self._groups = [(g, g["lr"]) for one in self._optimisers for g in one.param_groups]
        self._dtype = devices.training_dtype(device, method.fewest_planes)
        self._scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._samples_per_pass = max(
            1, int(devices.working_bytes(device) / method.bytes_per_sample)
        )
        self._best: dict[str, Tensor] = {}
        self._loss_sum = torch.zeros((), device=device)

    @property
    def fraction(self) -> float:
        """The share of the budget that is spent."""
        return min(1, max(self.step / self.budget.steps, self.seconds / self.budget.seconds))

    def run(self) -> Iterator[Progress]:
        """Train to the end of the budget, yielding after each step."""
        began = time.monotonic() - self.seconds
        while self.fraction < 1:
            self._take_step()
            self.step += 1
            self.seconds = time.monotonic() - began
            due = self.method.validation_is_due(self.step, self.fraction, self.curve)
            point = self._validate() if due or self.fraction == 1 else None
            yield Progress(self.step, self.fraction, self.seconds, point)
        self.method.network.load_state_dict(self._best)

    def _take_step(self) -> None:
        scale = self.method.rate(self.fraction, self.curve)
        for group, base_rate in self._groups:
            group["lr"] = base_rate * scale
        batch = self.method.draw(self.step)
        while True:
            try:
                self._loss_sum += self._accumulate_gradients(batch)
                break
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._samples_per_pass = min(len(batch), self._samples_per_pass) // 2
                if not self._samples_per_pass:
                    message = "There is not enough memory to train on one patch. Lower --patch."
                    raise UserError(message) from error
        for optimiser in self._optimisers:
            self._scaler.step(optimiser)
        self._scaler.update()

    def _accumulate_gradients(self, batch: Tensor) -> Tensor:
        self.method.network.zero_grad()
        total = torch.zeros_like(self._loss_sum)
        for samples in batch.split(self._samples_per_pass):
            with devices.precision(self.device, self._dtype):
                loss = self.method.loss(samples, self.fraction) * (len(samples) / len(batch))
            torch.autograd.backward(self._scaler.scale(loss))
            total += loss.detach()
        return total

    @torch.no_grad()
    def _validate(self) -> Point:
        self._check_finite()
        steps = self.step - (self.curve[-1].step if self.curve else 0)
        held_out, loss = self.method.validation_samples(), None
        if len(held_out):
            with devices.precision(self.device, self._dtype):
                parts = held_out.split(min(8, self._samples_per_pass))
                loss = sum(float(self.method.loss(p, None)) * len(p) for p in parts) / len(held_out)
        if loss is None or all(loss < (p.validation_loss or math.inf) for p in self.curve):
            self._best = {k: v.clone() for k, v in self.method.network.state_dict().items()}
        self.curve.append(Point(self.step, float(self._loss_sum) / steps, loss))
        self._loss_sum.zero_()
        return self.curve[-1]

    def _check_finite(self) -> None:
        tensors = [self._loss_sum, *self.method.network.parameters()]
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise UserError(
                f"Training diverged by step {self.step}: the loss is no longer finite. "
                "Try another --seed, or a larger --batch."
            )

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Give all that `resume` needs, as named tensors and as plain values."""
        self._check_finite()
        tensors = {f"now/{k}": v for k, v in self.method.network.state_dict().items()}
        tensors |= {f"best/{k}": v for k, v in self._best.items()} | {"loss_sum": self._loss_sum}
        for index, optimiser in enumerate(self._optimisers):
            for parameter, entries in optimiser.state_dict()["state"].items():
                tensors |= {f"{index}/{parameter}/{k}": v for k, v in entries.items()}
        values = {"step": self.step, "seconds": self.seconds, "curve": self.curve}
        return tensors, values | {"scaler": self._scaler.state_dict()}

    def resume(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        """Go on from a state of a trainer with the same method and budget."""

        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.method.network.load_state_dict(under("now/"))
        self._best = under("best/")
        self._loss_sum.copy_(tensors["loss_sum"])
        for index, optimiser in enumerate(self._optimisers):
            parameters = [p for group in optimiser.param_groups for p in group["params"]]
            for number, parameter in enumerate(parameters):
                # Fused optimisers need their state laid out in memory as the parameter is.
                optimiser.state[parameter] = {
                    name: torch.empty_like(parameter).copy_(saved)
                    if saved.ndim
                    else saved.to(self.device, copy=True)
                    for name, saved in under(f"{index}/{number}/").items()
                }
        if values["scaler"]:
            self._scaler.load_state_dict(values["scaler"])
        self.step, self.seconds = values["step"], values["seconds"]
        self.curve = [Point(*point) for point in values["curve"]]
