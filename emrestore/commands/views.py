"""A tilt series' images: reading them, choosing how to halve them, and aligning them."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from emrestore.bindings.imod.stacks import check_halves_belong
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import Layout, writing
from emrestore.commands.workers import side_by_side
from emrestore.contract.errors import UserError
from emrestore.contract.tilt_series import Alignment, Plan, Section, TiltSeries
from emrestore.io.atomic import scratch
from emrestore.tomography import pixel_split
from emrestore.tomography.resampling import reduce_image, to_reduced, transformed_rows

Halving = Literal["frames", "pixels", "tilts", "none"]
_VIEWS_FOR_WHITENESS = 9


class Views:
    """The used images of a series, on a device."""

    def __init__(self, series: TiltSeries, device: torch.device) -> None:
        self.series, self.device = series, device
        self._open = functools.cache(MrcVolume)
        self.shape = self._open(series.stacks[0][0].path).shape[1:]

    def read(self, section: Section) -> Tensor:
        """Read one image, as the program that aligned it did."""
        stored = self._open(section.path).imod_image(section.number, section.as_stored)
        image = stored.astype(np.float32, order="C")
        if not math.isfinite(np.einsum("ij->", image)):
            raise UserError(
                f"Image {section.number + 1} of {section.path} has values that are not finite. "
                "Mend it, or leave it out with --exclude."
            )
        return torch.from_numpy(image).to(self.device)

    def choose_halving(self, asked: str) -> tuple[Halving, list[str]]:
        """Settle where the halves come from, and give the notes that say so."""
        series = self.series
        if asked in ("pixels", "tilts") and not series.full:
            raise UserError(f"--split {asked} needs a full stack, and {series.source} is a half.")
        if series.halves and asked in ("auto", "none"):
            check_halves_belong(series)
            return "frames", []
        if series.earlier_split == "tilts":
            return "tilts", []
        if asked == "none":
            return "none", []
        notes = ["The halves are alternate tilts. They smear detail across the tilt axis."]
        if asked != "tilts":
            sample = np.linspace(0, len(series.used) - 1, _VIEWS_FOR_WHITENESS).round().astype(int)
            ratio = pixel_split.whiteness(self.read(series.full[series.used[i]]) for i in sample)
            figure = f"its power at the highest frequencies is {ratio:.2f} of that lower down"
            if pixel_split.NEARLY_WHITE[0] <= ratio <= pixel_split.NEARLY_WHITE[1]:
                return "pixels", [f"The halves are split by pixels. The noise allows it: {figure}."]
            if asked == "pixels":
                return "pixels", [
                    f"The halves are split by pixels, but the noise is NOT white: {figure}. Some "
                    "noise will be kept as if it were specimen, and the SNR will be overstated."
                ]
            notes.append(f"The noise is not white enough to split the pixels: {figure}.")
        if len(series.used) < 4:
            raise UserError(f"{series.source} has fewer than 4 views, too few for alternate tilts.")
        return "tilts", notes

    def share_of_halves(self) -> float | None:
        """Give 1 if the full images are the halves' sum, 0.5 for their mean, and otherwise None."""
        full, halves = self.series.full, self.series.halves
        if not (full and halves):
            return 0.5 if not halves or self.series.earlier_split else 1.0
        rounding = 0.0 if self._open(full[0].path).dtype.kind == "f" else 1.0

        def shares(view: int) -> set[float]:
            image = self.read(full[view])
            total = self.read(halves[0][view]).add_(self.read(halves[1][view]))
            spread = float(image.flatten()[::17].std())
            limit = max(1e-3 * spread, min(rounding, 0.05 * spread))
            share = min(1.0, 0.5, key=lambda share: abs(image.mean() - share * total.mean()))
            least, greatest = image.sub_(total, alpha=share).aminmax()
            return {share} if max(-least, greatest) <= limit else set()

        found = side_by_side("Comparing the halves", shares, self.series.used, self._bytes_each)
        return next(iter(set.intersection(*found)), None)

    @contextlib.contextmanager
    def aligned(
        self, plan: Plan, halving: Halving, roles: Sequence[str], beside: Path
    ) -> Iterator[dict[str, MrcVolume]]:
        """Give aligned stacks of some of `even`, `odd` and `full`, which last for the block."""
        with contextlib.ExitStack() as stack:
            files = {
                r: stack.enter_context(scratch(beside.with_suffix(f".{r}.ali"))) for r in roles
            }
            self._align(plan, halving, files)
            yield {role: MrcVolume(path) for role, path in files.items()}

    def _align(self, plan: Plan, halving: Halving, files: dict[str, Path]) -> None:
        series, shape = self.series, plan.geometry.image_shape
        alignment = series.alignment or Alignment(np.empty((0, 6)))
        antialias = alignment.antialias
        if alignment.binning == 1 and plan.binning > 1:
            antialias = 0 if halving == "pixels" and plan.binning == 2 else 6
        layout, used = Layout.new((len(series.used), *shape), None, [], is_stack=True), series.used

        def work(index: int) -> None:
            to_image = to_reduced(plan.to_raw[index], self.shape, plan.binning)
            for role, image in self.reduced(
                used[index], halving, list(files), plan.binning, antialias
            ):
                for rows, values in transformed_rows(image, to_image, shape, alignment):
                    box = slice(index, index + 1), rows, slice(0, shape[1])
                    writers[role](box, values.cpu().numpy()[None])

        with contextlib.ExitStack() as stack:
            writers = {
                role: stack.enter_context(writing(path, layout)) for role, path in files.items()
            }
            side_by_side(f"Aligning {series.name}", work, range(len(used)), self._bytes_each)

    def reduced(
        self, view: int, halving: Halving, roles: Sequence[str], binning: int, antialias: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield a view's binned images, by role."""
        series = self.series
        if halving == "pixels":
            even, odd = pixel_split.split_pixels(self.read(series.full[view]), binning, antialias)
            images = {"even": even, "odd": odd, "full": (even + odd) / 2}
            yield from ((role, images[role]) for role in roles)
            return
        stacks = dict(zip(("full", "even", "odd"), (series.full, *(series.halves or ()))))
        for role in roles:
            yield role, reduce_image(self.read(stacks[role][view]), binning, antialias)

    @property
    def _bytes_each(self) -> int:
        return 12 * math.prod(self.shape) + 2**25
