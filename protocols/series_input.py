"""The input that protocols on tilt series share: aligned series, or the alignment of others."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from numpy.typing import NDArray
from pyworkflow.protocol import LEVEL_ADVANCED, params
from tomo.objects import SetOfTiltSeries

from emrestore.bindings.imod.stacks import SAME_EXPOSURE, likeness, stack_of, write_stack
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
    """Offers each tilt series that has its alignment. A work's `detail` is the aligned one."""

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
                if (aligned := others.items.get(ts_id)) is not None:
                    self._check_alignment(series, aligned)
                    stacks = _stacks(series.views).values()
                    files = sorted({section.path for stack in stacks for section in stack})
                    work[ts_id] = Work(files, series, aligned, more=aligned.getObjDict())
                elif not others.is_open:
                    raise UserError(f'"Alignment from" has no tilt series with the tsId {ts_id}.')
            except UserError as error:
                work[ts_id] = Work(source=series, problem=str(error))
        return Offer(work, snapshot.is_open or others.is_open)

    def _check_alignment(self, series: Series, aligned: Series) -> None:
        ts_id, is_interpolated = series.getTsId(), series.series.interpolated()
        if aligned is not series and is_interpolated:
            raise UserError(f"{ts_id} is interpolated, so another alignment does not apply to it.")
        needs_none = aligned is series and (is_interpolated or self.is_aligned.get())
        if not (needs_none or all(v.hasTransform() for v in aligned.views if v.isEnabled())):
            raise UserError(
                f'{ts_id} has no alignment. Align it, or give "Alignment from" a set that is '
                "aligned and not interpolated."
            )

    def _used_views(self, work: Work) -> UsedViews:
        series, aligned, size = work.source, work.detail, work.source.series.getSamplingRate()
        pairs = [(v, v) for v in series.views] if aligned is series else _matched(series, aligned)
        pairs = [pair for pair in pairs if all(view.isEnabled() for view in pair)]
        if len(pairs) < 2:
            raise UserError(f"{series.getTsId()} has fewer than two views that are not excluded.")
        views, others = zip(*pairs)
        matrices = np.array(
            [o.getTransform().getMatrix() if o.hasTransform() else np.eye(3) for o in others], float
        )
        shifts = matrices[:, :2, -1] * aligned.series.getSamplingRate() / size
        transforms = np.column_stack([matrices[:, :2, :2].reshape(-1, 4), shifts])
        return UsedViews(
            _stacks(views), np.array([o.getTiltAngle() for o in others]), transforms, size
        )


def _stacks(views: Sequence[Any]) -> dict[str, Stack]:
    stacks = {"": tuple(_section(view.getFileName(), view) for view in views)}
    if all(view.hasOddEven() for view in views):
        stacks["_even"] = tuple(_section(view.getEven(), view) for view in views)
        stacks["_odd"] = tuple(_section(view.getOdd(), view) for view in views)
    return stacks


def _section(location: str, view: Any) -> Section:
    """Read a location such as `3@stack.mrcs`. Without a number it has the view's own."""
    *_, number, name = [view.getIndex() or 1, *re.split(r"^(\d+)@", location)[-2:]]
    return Section(path_of(name), int(number) - 1)


def _matched(series: Series, aligned: Series) -> list[tuple[Any, Any]]:
    """Pair views by their images: orders may be made up, and angles offset or negated."""
    alike = likeness(_stacks(series.views)[""], _stacks(aligned.views)[""])
    pairs = [
        (series.views[own], aligned.views[other])
        for own, other in enumerate(alike.argmax(axis=1))
        if alike[:, other].argmax() == own and alike[own, other] > SAME_EXPOSURE
    ]
    enabled = min(sum(view.isEnabled() for view in one.views) for one in (series, aligned))
    if len(pairs) >= max(2, 0.8 * enabled):
        own, others = np.array([[view.getTiltAngle() for view in pair] for pair in pairs]).T
        # Refinement stretches and offsets the angles, but does not move one by half a step.
        strays = np.polyval(np.polyfit(own, others, 1), own) - others
        if np.abs(strays).max() <= max(0.5, np.median(np.diff(np.sort(own))) / 2):
            return pairs
    raise UserError(
        f'The images of {series.getTsId()} are not those of its series in "Alignment from". They '
        "must be the same exposures in the same orientation, and not interpolated."
    )
