"""Doing many small pieces of torch work side by side."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from emrestore.commands.progress import Meter

_Piece = TypeVar("_Piece")
_Result = TypeVar("_Result")
_MEMORY_BYTES = 1.1e9


def side_by_side(
    title: str, work: Callable[[_Piece], _Result], pieces: Sequence[_Piece], bytes_each: float
) -> list[_Result]:
    """Share torch's threads out among as many pieces as memory allows.

    That keeps the cores busy through reading, writing and short operations too.
    """
    threads = torch.get_num_threads()
    workers = max(1, min(threads, len(pieces), int(_MEMORY_BYTES / bytes_each)))
    results = []
    torch.set_num_threads(threads // workers)
    try:
        with Meter(title) as meter, ThreadPoolExecutor(workers) as pool:
            for result in pool.map(work, pieces):
                results.append(result)
                meter.update(len(results) / len(pieces))
    finally:
        torch.set_num_threads(threads)
    return results
