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
from emrestore.learning.team import SharedGradients, Team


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


class Diverged(UserError):
    """The loss is no longer finite. `Trainer.step_back` gives a state to go on from."""


class Trainer:
    """Runs a method's steps, and leaves its network with the weights that validated best.

    The ranks of a `team` share each batch, so they train the model that one device would.
    """

    def __init__(
        self, method: Method, budget: Budget, device: torch.device, team: Team | None = None
    ) -> None:
        self.method, self.budget, self.device, self._team = method, budget, device, team
        #: What the method's learning rates are scaled by. Each divergence halves it.
        self.rate_factor = 1.0
        self.step, self.seconds = 0, 0.0
        self.curve: list[Point] = []
        self._optimisers = method.optimisers()
        self._groups = [(g, g["lr"]) for one in self._optimisers for g in one.param_groups]
        self._dtype = devices.training_dtype(device, method.fewest_planes)
        self._scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._samples_per_pass = max(
            1, int(devices.working_bytes(device) / method.bytes_per_sample)
        )
        self._best, self._best_step = self._weights(), 0
        self._loss_sum, self._draws = torch.zeros((), device=device), 0

    @property
    def fraction(self) -> float:
        """The share of the budget that is spent."""
        return min(1, max(self.step / self.budget.steps, self.seconds / self.budget.seconds))

    def run(self) -> Iterator[Progress]:
        """Train to the end of the budget, yielding after each step."""
        self._began = time.monotonic() - self.seconds
        if self._team and self._team.largest(self.step) + self._team.largest(-self.step):
            raise UserError("The ranks see different checkpoints. Give an --output that all share.")
        self._shared = SharedGradients(self.method.network) if self._team else None
        # A run may have been cut short between a step and its validation.
        if self.step > (self.curve[-1].step if self.curve else 0):
            yield self._end_step()
        while self.fraction < 1:
            self._take_step()
            yield self._end_step()
        self.method.network.load_state_dict(self._best)

    def _take_step(self) -> None:
        loss, seconds = self._find_gradients(), time.monotonic() - self._began
        if self._team and self._shared:
            # On one clock, all ranks set the same rate and stop at the same step.
            seconds, loss = self._team.largest(seconds), self._shared.average(loss)
        self._update_weights()
        self._loss_sum += loss
        self.step, self.seconds = self.step + 1, seconds

    def _end_step(self) -> Progress:
        due = self.method.validation_is_due(self.step, self.fraction, self.curve)
        point = self._validate() if due or self.fraction == 1 else None
        return Progress(self.step, self.fraction, self.seconds, point)

    def _own_samples(self) -> tuple[Tensor, float]:
        """Give this rank's part of the batch, and the size of the average rank's."""
        if not self._team:
            batch = self.method.draw(self.step)
            return batch, len(batch)
        # A batch that would leave a rank without a sample is joined by the next ones.
        self._draws = self._draws or math.ceil(self._team.size / len(self.method.draw(self.step)))
        batch = torch.cat(
            [self.method.draw(self.step * self._draws + n) for n in range(self._draws)]
        )
        return batch.tensor_split(self._team.size)[self._team.rank], len(batch) / self._team.size

    def _find_gradients(self) -> Tensor:
        batch, count = self._own_samples()
        while True:
            try:
                return self._accumulate_gradients(batch, count)
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._samples_per_pass = min(len(batch), self._samples_per_pass) // 2
                if not self._samples_per_pass:
                    message = "There is not enough memory to train on one patch. Lower --patch."
                    raise UserError(message) from error

    def _update_weights(self) -> None:
        scale = self.rate_factor * self.method.rate(self.fraction, self.curve)
        for group, base_rate in self._groups:
            group["lr"] = base_rate * scale
        for optimiser in self._optimisers:
            self._scaler.step(optimiser)
        self._scaler.update()

    def _accumulate_gradients(self, batch: Tensor, count: float) -> Tensor:
        self.method.network.zero_grad()
        total = torch.zeros_like(self._loss_sum)
        for samples in batch.split(self._samples_per_pass):
            with devices.precision(self.device, self._dtype):
                loss = self.method.loss(samples, self.fraction) * (len(samples) / count)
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
            loss = self._team.of_first(loss) if self._team else loss
            self._check_finite(loss)
        if loss is None or all(loss < (p.validation_loss or math.inf) for p in self.curve):
            self._best, self._best_step = self._weights(), self.step
        self.curve.append(Point(self.step, float(self._loss_sum) / steps, loss))
        self._loss_sum.zero_()
        return self.curve[-1]

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.method.network.state_dict().items()}

    def _check_finite(self, loss: float = 0) -> None:
        tensors = [self._loss_sum, *self.method.network.parameters()]
        if not (math.isfinite(loss) and all(tensor.isfinite().all() for tensor in tensors)):
            raise Diverged(f"Training diverged by step {self.step}: the loss is no longer finite.")

    def step_back(self) -> None:
        """Return to the weights that validated best, to go on from there at half the rate."""
        self.method.network.load_state_dict(self._best)
        self.seconds *= self._best_step / max(1, self.step)
        self.step, self.rate_factor = self._best_step, self.rate_factor / 2
        self.curve = [point for point in self.curve if point.step <= self.step]
        self._loss_sum.zero_()
        for optimiser in self._optimisers:
            optimiser.state.clear()

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Give all that `resume` needs, as named tensors and as plain values."""
        self._check_finite()
        tensors = {f"now/{k}": v for k, v in self.method.network.state_dict().items()}
        tensors |= {f"best/{k}": v for k, v in self._best.items()} | {"loss_sum": self._loss_sum}
        for index, optimiser in enumerate(self._optimisers):
            for parameter, entries in optimiser.state_dict()["state"].items():
                tensors |= {f"{index}/{parameter}/{k}": v for k, v in entries.items()}
        values = {"step": self.step, "seconds": self.seconds, "curve": self.curve}
        values |= {"best_step": self._best_step, "rate_factor": self.rate_factor}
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
        self._best_step, self.rate_factor = values["best_step"], values["rate_factor"]
        self.curve = [Point(*point) for point in values["curve"]]
