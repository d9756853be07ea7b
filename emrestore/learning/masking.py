"""Noise2Void's masks: where the blind spots lie, and what replaces their pixels."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from emrestore.contract.volumes import Shape

# The authors' code fixes this, whatever the window.
_GPS_SIGMA = 4.0


@dataclass(frozen=True)
class BlindSpot:
    """What is hidden with each pixel that is scored."""

    #: How far it reaches along each axis. None is all the way: whole scan lines, or whole planes.
    reach: tuple[int | None, ...]
    #: True for arms along the axes, in place of a box.
    cross: bool = False

    @classmethod
    def named(cls, shape: str, radius: int, axes: int) -> "BlindSpot":
        """Give one of structN2V's shapes."""
        along = {"row": [axes - 1], "column": [axes - 2], "pixel": []}.get(shape, range(axes))
        return cls(tuple(radius * (axis in along) for axis in range(axes)), shape == "cross")

    def __str__(self) -> str:
        if None not in self.reach and not any(self.reach):
            return "one pixel"
        sides = "×".join("all" if reach is None else str(2 * reach + 1) for reach in self.reach)
        return f"{'a cross of ' * self.cross}{sides} pixels"

    @property
    def is_square(self) -> bool:
        """Whether it is the same along y and x."""
        return self.reach[-1] == self.reach[-2]

    def cell(self, spacing: int) -> tuple[int | None, ...]:
        """Give the sides of the cells that hold one spot each. `spacing` is that of lone pixels."""
        return tuple(None if reach is None else spacing + 2 * reach for reach in self.reach)

    def draw(self, like: Tensor, spacing: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Mark the pixels to score, and all that are hidden, for `(batch, 1, ...)` patches."""
        scored = self._stratified(like.shape, self.cell(spacing), generator)
        hidden = scored
        for axis, reach in enumerate(self.reach, start=2):
            hidden = hidden | _widened(scored if self.cross else hidden, axis, reach or 0)
        return scored, hidden

    def ripple(self, like: Tensor) -> Tensor:
        """Give a pattern of ±1 that has one sign at any spot's centre, and the other beside it."""
        signs = torch.ones_like(like[:1])
        for axis, reach in enumerate(self.reach, start=2):
            if reach is not None:
                odd = torch.arange(like.shape[axis], device=like.device) // (reach + 1) % 2
                signs = signs * (1 - 2 * odd).view(-1, *[1] * (like.ndim - axis - 1))
        return signs

    def _stratified(
        self, shape: Shape, cell: tuple[int | None, ...], generator: torch.Generator
    ) -> Tensor:
        """Choose one place in each cell of a grid, such that no two spots touch."""
        device, (batch, _, *sides) = generator.device, shape
        counts = [1 if step is None else side // step + 2 for side, step in zip(sides, cell)]
        grid = [batch, *itertools.chain.from_iterable((count, 1) for count in counts)]
        chosen = torch.ones(grid, dtype=torch.bool, device=device)
        for axis, (step, reach) in enumerate(zip(cell, self.reach, strict=True)):
            if step is not None and reach is not None:
                place = torch.randint(
                    step - 2 * reach - 1, grid, generator=generator, device=device
                )
                places = torch.arange(step, device=device).view(
                    -1, *[1] * (len(grid) - 2 * axis - 3)
                )
                chosen = chosen & (places == place)
        chosen = chosen.reshape(batch, 1, *(n * (step or 1) for n, step in zip(counts, cell)))
        # The grid itself moves too, or some pixels would never be chosen.
        for axis, (side, step) in enumerate(zip(sides, cell, strict=True), start=2):
            if step is not None:
                start = torch.randint(step, (), generator=generator, device=device)
                chosen = chosen.index_select(axis, torch.arange(side, device=device) + start)
        return chosen.expand(shape)


def _widened(mask: Tensor, axis: int, reach: int) -> Tensor:
    wide, size = mask.clone(), mask.shape[axis]
    for shift in range(1, min(reach + 1, size)):
        for to, source in ((shift, 0), (0, shift)):
            wide.narrow(axis, to, size - shift).logical_or_(mask.narrow(axis, source, size - shift))
    return wide


def replaced(
    patches: Tensor,
    masks: tuple[Tensor, Tensor],
    scheme: str,
    radius: int,
    generator: torch.Generator,
) -> Tensor:
    """Replace the scored pixels of standardised patches by one of the published schemes.

    As in structN2V, the other hidden pixels become uniform noise between -2 and 2.
    """
    (scored, hidden), device = masks, patches.device
    uniform = torch.rand(patches.shape, generator=generator, device=device)
    patches = torch.where(hidden & ~scored, 4 * uniform - 2, patches)
    places = scored.nonzero()
    count, axes = len(places), patches.ndim - 2
    last = torch.tensor(patches.shape[2:], device=device) - 1

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def at(offsets: Tensor) -> Tensor:
        """Read `(count, n)` values. Beyond a border lies its mirror image."""
        moved = (last - (last - (places[:, None, 2:] + offsets).abs()).abs()).clamp(min=0)
        return patches[(places[:, :1], places[:, 1:2], *moved.unbind(-1))]

    window = torch.cartesian_prod(*[torch.arange(-radius, radius + 1, device=device)] * axes)
    if scheme == "ups":
        values = at(
            window[torch.randint(len(window), (count, 1), generator=generator, device=device)]
        )
    elif scheme == "g":
        values = patches[scored][:, None] + radius * normal(count, 1)
    elif scheme == "gf":
        spread, mean = torch.std_mean(at(window), dim=1, correction=0, keepdim=True)
        values = mean + spread * normal(count, 1)
    elif scheme == "gps":
        offsets = (_GPS_SIGMA * normal(count, 1, axes)).round().long()
        offsets[..., -1] += (offsets == 0).all(-1)
        values = at(offsets)
    else:
        around = at(window[window.any(1)]).sort(1).values
        values = around.narrow(1, len(window) // 2 - 1, 2).mean(1)
    return patches.masked_scatter(scored, values)
