"""Before and after, side by side. Only what is on show is read."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.widgets import RadioButtons, Slider
from pwem.emlib.image import ImageHandler
from pyworkflow.gui.plotter import Plotter

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.image_names import FROM_THE_TOP, MRC_ENDING, labelled_bar_rows
from emrestore.contract.plots import contrast_limits

_PLANES = {"XY": 0, "XZ": 1}
# A larger view is shown with pixels left out, until the user zooms in.
_MOST_SHOWN = 2048


class BeforeAndAfter(Plotter):
    """The mean of all files but the last, beside the last, with one zoom and one grey scale.

    `fit` is a scale and an offset for the first panel.
    """

    def __init__(
        self,
        title: str,
        *paths: Path,
        titles: tuple[str, str] = ("Before", "After"),
        difference: bool = False,
        fit: tuple[float, float] = (1, 0),
    ) -> None:
        super().__init__(figsize=(14 if difference else 11, 6.5), windowTitle=title)
        self.tightLayoutOn = False
        self._volumes, self._fit = [_open(path) for path in paths], fit
        self._shape = min(volume.shape for volume in self._volumes)
        first, figure = self._volumes[0], self.figure
        labels = first.header.labels if isinstance(first, MrcVolume) else [FROM_THE_TOP]
        self._from_top, is_flat = FROM_THE_TOP in labels, self._shape[0] == 1
        margins = {"left": 0.02, "right": 0.98, "top": 0.94, "wspace": 0.02}
        margins["bottom"] = 0.09 if is_flat else 0.16
        names = [*titles, "Difference"][: 2 + difference]
        self.panels = figure.subplots(1, len(names), sharex=True, sharey=True, gridspec_kw=margins)
        self.images = [p.imshow([[0]], cmap="gray", origin="lower") for p in self.panels]
        for panel, name in zip(self.panels, names):
            panel.set(title=name, xticks=[], yticks=[], autoscale_on=False)
        self.plane = RadioButtons(figure.add_axes([0.02, 0.02, 0.07, 0.11]), list(_PLANES))
        self.position = Slider(figure.add_axes([0.2, 0.08, 0.7, 0.04]), "", 0, 1, valstep=1)
        self.contrast = Slider(
            figure.add_axes([0.2, 0.03, 0.7, 0.04]), "Contrast", 0.3, 4, valinit=1
        )
        self.position.vline.set_visible(False)
        for control in (self.plane, self.position):
            control.ax.set_visible(not is_flat)
        if is_flat:
            # Radio buttons draw their dots even when hidden.
            self.plane.ax.set_position((-1, -1, 0.1, 0.1))
        self.plane.on_clicked(self._choose_plane)
        self.position.on_changed(self._draw)
        self.contrast.on_changed(self._draw)
        figure.canvas.mpl_connect("scroll_event", self._scroll)
        # Matplotlib holds its callbacks weakly, and Scipion drops a view once it is shown.
        figure.emrestore_view = self

        # Limits between those of the two show both the noise and what lies under it.
        rows = self._shape[1] - labelled_bar_rows(labels)
        sides = [_shown((0, size), size) for size in (rows, self._shape[2])]
        limits = np.array([contrast_limits(i) for i in self._read(0, self._shape[0] // 2, sides)])
        self._middle, self._span = limits.mean(), np.sqrt(np.diff(limits).prod()) / 2
        self._choose_plane()
        for panel in self.panels:
            panel.callbacks.connect("ylim_changed", self._draw)

    def _read(self, axis: int, index: int, sides: list[slice]) -> list[Any]:
        box = (*sides[:axis], slice(index, index + 1), *sides[axis:])
        *before, after = (np.array(v[box], np.float32).squeeze(axis) for v in self._volumes)
        return [sum(before) / len(before) * self._fit[0] + self._fit[1], after]

    def _choose_plane(self, _name: object = None) -> None:
        axis, shape = _PLANES[self.plane.value_selected], self._shape
        self.position.label.set_text("zy"[axis])
        self.position.valmax = shape[axis] - 1
        self.position.val = shape[axis] // 2
        self.position.ax.set_xlim(0, max(1, self.position.valmax))
        heights = (-0.5, shape[1 - axis] - 0.5)[:: -1 if self._from_top else 1]
        self.panels[0].set(xlim=(-0.5, shape[2] - 0.5), ylim=heights)
        self.position.set_val(shape[axis] // 2)

    def _scroll(self, event: Any) -> None:
        self.position.set_val(int(np.clip(self.position.val + event.step, 0, self.position.valmax)))

    def _draw(self, changed: Any) -> None:
        axis, span = _PLANES[self.plane.value_selected], self._span / self.contrast.val
        # A zoomed panel tells of it before the others follow.
        panel = changed if hasattr(changed, "get_ylim") else self.panels[0]
        rows = _shown(panel.get_ylim(), self._shape[1 - axis])
        columns = _shown(panel.get_xlim(), self._shape[2])
        before, after = self._read(axis, int(self.position.val), [rows, columns])
        extent = [end - 0.5 for side in (columns, rows) for end in (side.start, side.stop)]
        for image, values in zip(self.images, (before, after, before - after + self._middle)):
            image.set_data(values)
            image.set_extent(extent)
            image.set_clim(self._middle - span, self._middle + span)
        self.figure.canvas.draw_idle()


def _shown(limits: tuple[float, float], size: int) -> slice:
    """Give the pixels along one axis that a view between `limits` needs."""
    start = min(size - 1, max(0, math.floor(min(limits))))
    stop = max(start + 1, min(size, math.ceil(max(limits)) + 1))
    return slice(start, stop, -((start - stop) // _MOST_SHOWN))


def _open(path: Path) -> Any:
    if MRC_ENDING.search(path.name):
        return MrcVolume(path)
    values = ImageHandler().read(str(path)).getData()
    return values.reshape(-1, *values.shape[-2:])
