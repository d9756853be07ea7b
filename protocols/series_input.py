"""The input that protocols on tilt series share: aligned series, or the alignment of others."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyworkflow.protocol import LEVEL_ADVANCED, params
from tomo.objects import SetOfTiltSeries

from emrestore.bindings.imod.stacks import stack_of, write_stack
from emrestore.bindings.imod.tables import IDENTITY, table_text, view_list_text
from emrestore.contract.errors import UserError
from emrestore.contract.tilt_series import Section, Stack
from emrestore_plugin.conversion import Series, link, path_of
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase, Work


@dataclass(frozen=True, eq=False)
class UsedViews:
    """The enabled views of a series, and how they are aligned."""

    #: The images, by what follows the series' name in their file's: "", "_even" and "_odd".
    stacks: dict[str, Stack]
    angles_deg: NDArray[np.float64]
    transforms: NDArray[np.float64]
    pixel_size_angstrom: float

    def lay_out(self, folder: Path, name: str) -> dict[str, Any]:
        """Put the series in a folder as the engine reads it, and give the options that name it."""
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.iterdir():
            earlier.unlink()
        numbers = [section.number for section in self.stacks[""]]
        is_linked = all(
            stack == tuple(Section(stack[0].path, number) for number in numbers)
            for stack in self.stacks.values()
        )
        for mark, stack in self.stacks.items():
            if is_linked:
                link(stack[0].path, folder / f"{name}{mark}.mrc")
            else:
                write_stack(folder / f"{name}{mark}.mrc", [stack], None)
        count = len(stack_of(folder / f"{name}.mrc"))
        numbers = numbers if is_linked else list(range(count))
        if max(numbers) >= count:
            raise UserError(f"{self.stacks[''][0].path} has fewer images than its tilt series.")
        angles, transforms = np.zeros(count), np.array([IDENTITY] * count)
        angles[numbers], transforms[numbers] = self.angles_deg, self.transforms
        files = {"angles": folder / f"{name}.tlt", "xf": folder / f"{name}.xf"}
        files["angles"].write_text(table_text(angles))
        files["xf"].write_text(table_text(transforms))
        return {
            "input": folder / f"{name}.mrc",
            "exclude": view_list_text(set(range(count)) - set(numbers)),
            "pixel_size_angstrom": self.pixel_size_angstrom,
            **files,
        }


class ProtEmrestoreSeriesBase(ProtEmrestoreBase):
    """Offers each tilt series that has its alignment. A work's `detail` is its `UsedViews`."""

    failed_name = "failed_tilt_series"

    def _define_series_params(self, form: Any) -> None:
        form.addSection("Input")
        form.addParam(
            "tilt_series",
            params.PointerParam,
            pointerClass="SetOfTiltSeries",
            important=True,
            label="Tilt series",
            help="A set marked +oe carries its even and odd frames. It may still be growing. "
            "Excluded views are left out.",
        )
        form.addParam(
            "alignment_from",
            params.PointerParam,
            pointerClass="SetOfTiltSeries",
            allowsNull=True,
            label="Alignment from (optional)",
            help="Aligned, not interpolated series with the same tsIds, at any binning. Their "
            "angles, transforms and excluded views are used.",
        )
        form.addParam(
            "is_aligned",
            params.BooleanParam,
            default=False,
            condition="alignment_from is None",
            expertLevel=LEVEL_ADVANCED,
            label="The images are aligned already",
            help="Take series without transforms as they are, with the tilt axis vertical.",
        )

    def _new_set(self, name: str) -> Any:
        failed = SetOfTiltSeries.create(self._getPath(), prefix=name)
        failed.copyInfo(self.tilt_series.get())
        return failed

    def _offer(self) -> Offer:
        snapshot, work = self._read("tilt_series"), {}
        others = snapshot if self.alignment_from.get() is None else self._read("alignment_from")
        for ts_id, series in snapshot.items.items():
            try:
                if ts_id in others.items:
                    views = self._used_views(series, others.items[ts_id])
                    files = sorted({one.path for stack in views.stacks.values() for one in stack})
                    work[ts_id] = Work(files, series, views, more=others.items[ts_id].getObjDict())
                elif not others.is_open:
                    raise UserError(f'"Alignment from" has no tilt series with the tsId {ts_id}.')
            except UserError as error:
                work[ts_id] = Work(source=series, problem=str(error))
        return Offer(work, snapshot.is_open or others.is_open)

    def _used_views(self, series: Series, aligned: Series) -> UsedViews:
        ts_id, size = series.getTsId(), series.series.getSamplingRate()
        pairs = [pair for pair in _matched(series, aligned) if all(v.isEnabled() for v in pair)]
        if len(pairs) < 2:
            raise UserError(f"{ts_id} has fewer than two views that are not excluded.")
        if aligned is not series and series.series.interpolated():
            raise UserError(f"{ts_id} is interpolated, so another alignment does not apply to it.")
        if all(other.hasTransform() for _, other in pairs):
            matrices = np.array([other.getTransform().getMatrix() for _, other in pairs], float)
            shifts = matrices[:, :2, -1] * aligned.series.getSamplingRate() / size
            transforms = np.column_stack([matrices[:, :2, :2].reshape(-1, 4), shifts])
        elif aligned is series and (series.series.interpolated() or self.is_aligned.get()):
            transforms = np.array([IDENTITY] * len(pairs))
        else:
            raise UserError(
                f'{ts_id} has no alignment. Align it, or give "Alignment from" a set that is '
                "aligned and not interpolated."
            )
        views = [view for view, _ in pairs]
        stacks = {"": tuple(_section(view.getFileName(), view) for view in views)}
        if all(view.hasOddEven() for view in views):
            stacks["_even"] = tuple(_section(view.getEven(), view) for view in views)
            stacks["_odd"] = tuple(_section(view.getOdd(), view) for view in views)
        return UsedViews(stacks, np.array([o.getTiltAngle() for _, o in pairs]), transforms, size)


def _section(location: str, view: Any) -> Section:
    """Read a location such as `3@stack.mrcs`. Without a number it has the view's own."""
    *_, number, name = [view.getIndex() or 1, *re.split(r"^(\d+)@", location)[-2:]]
    return Section(path_of(name), int(number) - 1)


def _matched(series: Series, aligned: Series) -> list[tuple[Any, Any]]:
    """Pair two series' views: by acquisition order if their angles bear that out, else by angle."""
    own, others = (sorted(one.views, key=lambda v: v.getTiltAngle()) for one in (series, aligned))
    by_order = {view.getAcquisitionOrder(): view for view in others}
    orders = [view.getAcquisitionOrder() for view in own]
    candidates = [list(zip(own, others))] * (len(own) == len(others))
    if aligned is not series and len(by_order) == len(others) and len(set(orders)) == len(own):
        shared = [(view, by_order[order]) for view, order in zip(own, orders) if order in by_order]
        candidates.insert(0, shared)
    step = np.median(np.diff([view.getTiltAngle() for view in own]))
    for pairs in filter(None, candidates):
        # Refinement may add one offset to all the angles.
        offsets = np.array([other.getTiltAngle() - view.getTiltAngle() for view, other in pairs])
        if not np.abs(offsets - np.median(offsets)).max() > step / 2:
            return pairs
    raise UserError(
        f"The {len(own)} views of {series.getTsId()} cannot be matched with the {len(others)} of "
        "its alignment, by acquisition order or by angle."
    )
