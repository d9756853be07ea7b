"""Optimisers and learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each layer's update made close to an orthogonal matrix.

    `torch.optim.Muon` takes no convolution weights, and always works in bfloat16, which most
    processors only emulate.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float = 0) -> None:
        super().__init__(weights, {"lr": lr, "momentum": 0.95, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update all weights of one shape together, which saves a GPU many small launches."""
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                directions = []
                for weight in weights:
                    if not self.state[weight]:
                        self.state[weight]["momentum"] = torch.zeros_like(weight)
                    momentum = self.state[weight]["momentum"]
                    momentum.lerp_(weight.grad, 1 - group["momentum"])
                    # Channels last is the order in memory, so the stack is a plain copy.
                    directions.append(weight.grad.lerp(momentum, group["momentum"]).movedim(1, -1))
                stacked = torch.stack(directions)
                matrices = orthogonalised(stacked.flatten(2))
                rate = group["lr"] * math.sqrt(max(1, matrices.shape[1] / matrices.shape[2]))
                for weight, update in zip(weights, matrices.reshape(stacked.shape), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.movedim(-1, 1), alpha=rate)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Push the singular values of `(batch, rows, columns)` matrices towards 1.

    These are Jordan's five Newton-Schulz steps, taken on the small Gram matrix.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    gram = matrices @ matrices.mT
    product = identity = torch.eye(gram.shape[1], device=gram.device)
    for _ in range(5):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315) + 3.4445 * identity
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrices


def muon_and_adam(network: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    """Give Muon for the weights and Adam for the biases."""
    parameters = list(network.parameters())
    return [
        Muon([p for p in parameters if p.ndim > 1], rate, weight_decay=0.1),
        torch.optim.Adam([p for p in parameters if p.ndim <= 1], rate / 5, fused=True),
    ]


def keras_adam(network: nn.Module) -> list[torch.optim.Optimizer]:
    """Give Adam at CSBDeep's rate, with Keras's epsilon."""
    return [torch.optim.Adam(network.parameters(), 4e-4, eps=1e-7, fused=True)]


def trapezoid(fraction: float) -> float:
    """Scale the rate: up over the first 3% of a run, and down to 0 over the last 70%."""
    return min(0.02 + fraction / 0.03, 1, (1 - fraction) / 0.7)


def halved_on_plateaus(validation_losses: Sequence[float], patience: int = 10) -> float:
    """Scale the rate as Keras does: halve it after `patience` epochs without a new best."""
    scale, best, waited = 1.0, math.inf, 0
    for loss in validation_losses:
        best, waited = (loss, 0) if loss < best else (best, waited + 1)
        if waited == patience:
            scale, waited = scale / 2, 0
    return scale
