"""The sample of windows that training holds in memory, and the patches drawn from it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emrestore.contract.volumes import Box, Shape, round_up, whole
from emrestore.learning.planes import Array, Look, Plane, typical_look

MAX_PIXELS, LEAST_SIDE = 2**25, 24
# Opening a plane costs time, so each one that is opened gives at least this much if it can.
_LEAST_PIXELS_A_PLANE = 2**19
_WINDOWS_PER_HELD_OUT = 20


class Source(NamedTuple):
    """A plane, and a way to read boxes of it as `(channels, ...)` windows in its grey scale."""

    plane: Plane
    cut: Callable[[Sequence[Box]], Iterator[Array]]


@dataclass(frozen=True)
class Sample:
    """Standardised `(channels, ...)` windows, which are NaN where there is nothing to learn."""

    windows: list[Array]
    #: The normalisation that a model stores.
    typical: dict[str, float]
    streaks: list[float]

    def split(self) -> tuple[list[Array], list[Array]]:
        """Give the windows to train on, and those held out: a few whole, or a strip of each."""
        if len(self.windows) >= _WINDOWS_PER_HELD_OUT:
            held = range(_WINDOWS_PER_HELD_OUT // 2, len(self.windows), _WINDOWS_PER_HELD_OUT)
            rest = [window for i, window in enumerate(self.windows) if i not in held]
            return rest, [self.windows[i] for i in held]
        edges = [w.shape[-2] - w.shape[-2] // 80 * 8 for w in self.windows]
        return (
            [window[..., :edge, :] for window, edge in zip(self.windows, edges)],
            [window[..., edge:, :] for window, edge in zip(self.windows, edges)],
        )


def cut_alone(plane: Plane, boxes: Sequence[Box]) -> Iterator[Array]:
    """Read windows of one channel."""
    return (plane.read_marked(box)[None].copy() for box in boxes)


def sample_windows(sources: Sequence[Source], seed: int) -> Sample | None:
    """Read all of some planes or, if they are over `MAX_PIXELS`, windows from all over them."""
    rng = np.random.default_rng(seed)
    least = sum(min(math.prod(plane.shape), _LEAST_PIXELS_A_PLANE) for plane, _ in sources)
    chosen = sources[:: max(1, math.ceil(least / MAX_PIXELS))]
    share = min(1, MAX_PIXELS / max(1, sum(math.prod(plane.shape) for plane, _ in chosen)))
    found: list[tuple[Look, Array]] = []
    for plane, cut in chosen:
        if min(plane.shape[-2:]) >= LEAST_SIDE and (look := plane.look):
            boxes = plane.windows()
            picks = sorted(rng.permutation(len(boxes))[: math.ceil(share * len(boxes))])
            windows = cut([boxes[index] for index in picks])
            found += [(look, window) for window in windows if np.isfinite(window.sum(0)).any()]
    if not found:
        return None
    typical = typical_look([look for look, _ in found])
    for look, window in found:
        window -= look.level
        window /= look.unit(typical)
    streaks = np.median([look.streaks for look, _ in found], axis=0).tolist()
    return Sample([window for _, window in found], typical, streaks)


class WindowPatches:
    """Random patches from some windows. The last channel is each pixel's weight in the loss."""

    def __init__(self, windows: Sequence[Array], side: int, stride: int) -> None:
        counts = np.array([np.isfinite(window.sum(0)).sum() for window in windows])
        self._windows, self.pixels = windows, int(counts.sum())
        self._shares = counts / max(1, self.pixels)
        room = np.max([window.shape[1:] for window in windows], axis=0)
        self.shape: Shape = tuple(round_up(int(size), stride) for size in room.clip(1, side))

    def draw(self, count: int, rng: np.random.Generator, turns: str = "") -> Tensor:
        """Cut patches. `turns` may hold `flip`, and `transpose` if y and x are alike."""
        channels = len(self._windows[0])
        patches = np.full((count, channels + 1, *self.shape), np.nan, np.float32)
        for patch, index in zip(patches, rng.choice(len(self._windows), count, p=self._shares)):
            window = self._windows[index]
            if "transpose" in turns and self.shape[-1] == self.shape[-2] and rng.integers(2):
                window = window.swapaxes(-1, -2)
            if "flip" in turns:
                window = np.flip(
                    window, tuple(1 + np.flatnonzero(rng.integers(2, size=len(self.shape))))
                )
            # Starts beyond the ends are moved in, or the borders would seldom be seen.
            room = np.maximum(0, np.subtract(window.shape[1:], self.shape))
            slack = np.array(self.shape) // 4
            starts = rng.integers(-slack, room + slack + 1).clip(0, room)
            piece = window[(slice(None), *map(slice, starts, starts + self.shape))]
            patch[whole(piece.shape)] = piece
        patches[:, -1] = np.isfinite(patches[:, :-1].sum(1))
        return torch.from_numpy(patches).nan_to_num_(0)
