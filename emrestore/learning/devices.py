"""Choosing a device, and what follows from it: precision and memory."""

import contextlib
from collections.abc import Iterator

import torch

from emrestore.contract.errors import UserError

_CPU_TILE_BYTES = 10**9
_WAY_OUT = "Use --device cpu to run without a GPU."


def find_device(name: str) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that exists, without touching it."""
    if "," in name:
        raise UserError(
            f"--device {name} is several, and this takes one. Batches of files take more."
        )
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", int(name.partition(":")[2] or 0))
    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise UserError(
            f"--device {name} cannot be used: torch {torch.__version__} {cause}. {_WAY_OUT}"
        )
    if device.index >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise UserError(f"--device {name} cannot be used: torch sees {count} GPUs, from cuda:0.")
    return device


def choose_device(name: str) -> torch.device:
    """Find a device, make it the current one, and see that it works."""
    if (device := find_device(name)).type == "cpu":
        return device
    try:
        torch.cuda.set_device(device)
        self_test(device)
    except RuntimeError as error:
        raise UserError(
            f"{device} cannot run torch {torch.__version__}: {str(error).splitlines()[0]}. "
            f"Install a torch build for this card and its driver. {_WAY_OUT}"
        ) from error
    return device


def self_test(device: torch.device) -> None:
    """Run a small 3D convolution forward and backward, and check its known answer."""
    weight = torch.ones(4, 2, 3, 3, 3, device=device, requires_grad=True)
    total = torch.nn.functional.conv3d(torch.ones(1, 2, 6, 6, 6, device=device), weight).sum()
    (gradient,) = torch.autograd.grad(total, weight)
    if not (total.item() == 4 * 54 * 64 and gradient.allclose(torch.full_like(gradient, 64), 1e-2)):
        raise RuntimeError("a small convolution gave a wrong answer")


def describe_device(device: torch.device) -> str:
    """Name a device for a progress line or a record."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})"


def training_dtype(device: torch.device, fewest_planes: int = 3) -> torch.dtype:
    """Give bfloat16 where the hardware has it. Emulated, it is slower than float32.

    On the CPU, torch 2.13's bfloat16 convolutions give wrong gradients for feature maps of one or
    two planes, so a network that has such maps trains in float32.
    """
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native and fewest_planes > 2 else torch.float32


@contextlib.contextmanager
def precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Compute convolutions in `dtype`. float32 means all its bits, also on a GPU."""
    full = dtype == torch.float32
    cudnn = torch.backends.cudnn
    previous, cudnn.allow_tf32 = cudnn.allow_tf32, not full
    try:
        with contextlib.nullcontext() if full else torch.autocast(device.type, dtype):
            yield
    finally:
        cudnn.allow_tf32 = previous


def working_bytes(device: torch.device) -> int:
    """Give the memory that one tile, or one pass of a training step, may take."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(0.6 * (torch.cuda.mem_get_info(device)[0] + unused))
    return _CPU_TILE_BYTES


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether a smaller tile or batch might mend an error."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
