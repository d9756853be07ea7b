"""The ranks that train one model together."""

import atexit
import contextlib
import json
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from emrestore.contract.errors import RANK_LOST, UserError

# A rank that dies is noticed at once. This is for one that hangs, or whose node has gone.
_PATIENCE = timedelta(minutes=30)


class Team:
    """This process among the ranks. All of them must make the same calls in the same order.

    Gradients go by NCCL between GPUs. All else goes by gloo, which neither stalls a GPU nor waits
    for a rank that has died.
    """

    def __init__(self, rendezvous: str, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size = rank, size
        with _contact():
            if not distributed.is_initialized():
                backend = "nccl" if device.type == "cuda" else "gloo"
                distributed.init_process_group(backend, rendezvous, _PATIENCE, size, rank)
                atexit.register(_close)
            self._talk = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def largest(self, value: float) -> float:
        """Give the largest of the ranks' values."""
        values = torch.tensor(value, dtype=torch.float64)
        with _contact():
            distributed.all_reduce(values, distributed.ReduceOp.MAX, self._talk)
        return float(values)

    def of_first(self, value: Any) -> Any:
        """Give the first rank's value, which must be fit for JSON."""
        content = json.dumps(value, default=str).encode() if self.rank == 0 else b""
        data = bytearray(content.ljust(int(self.largest(len(content)))))
        with _contact():
            distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._talk)
        return json.loads(data)

    def leave(self, for_good: bool) -> None:
        """Close the connections, so that no rank waits for this one. Or keep some for later."""
        talk, self._talk = self._talk, None
        distributed.destroy_process_group(None if for_good else talk)


class SharedGradients:
    """DistributedDataParallel for a loss that calls its network in any way, any number of times.

    Each rank first takes all its passes alone, so that it can split one that does not fit. A last
    pass through the wrapper adds nothing, and has it average what they left.
    """

    def __init__(self, network: nn.Module) -> None:
        with _contact():
            self._wrapper = DistributedDataParallel(_Weights(network))

    def average(self, loss: Tensor) -> Tensor:
        """Average the gradients over the ranks, and give the average of their losses."""
        for weight in self._wrapper.parameters():
            # The wrapper warns of strides that differ, even along an axis of length 1.
            if weight.grad is not None and weight.grad.stride() != weight.stride():
                weight.grad = torch.empty_like(weight).copy_(weight.grad)
        with _contact():
            weights = self._wrapper()
            torch.autograd.backward(weights, [torch.zeros_like(one) for one in weights])
            distributed.all_reduce(loss)
        return loss / distributed.get_world_size()


class _Weights(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self) -> list[Tensor]:
        return [weight.view_as(weight) for weight in self.parameters() if weight.requires_grad]


def _close() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextlib.contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(f"{RANK_LOST} torch says: {str(error).splitlines()[0][:300]}") from error
