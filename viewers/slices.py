"""Before and after, side by side. Only the slice on show is read."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.widgets import RadioButtons, Slider
from pyworkflow.gui.plotter import Plotter

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.plots import contrast_limits

_PLANES = {"XY": 0, "XZ": 1}


class BeforeAndAfter(Plotter):
    """The mean of the halves beside the result, with one zoom and one grey scale."""

    def __init__(self, title: str, even: Path, odd: Path, result: Path) -> None:
        super().__init__(figsize=(11, 6.5), windowTitle=title)
        self.tightLayoutOn = False
        self._volumes = [MrcVolume(path) for path in (even, odd, result)]
        figure = self.figure
        margins = {"left": 0.02, "right": 0.98, "top": 0.94, "bottom": 0.16, "wspace": 0.02}
        self.panels = figure.subplots(1, 2, sharex=True, sharey=True, gridspec_kw=margins)
        self.images = [p.imshow([[0]], cmap="gray", origin="lower") for p in self.panels]
        for panel, label in zip(self.panels, ("Before", "After")):
            panel.set(title=label, xticks=[], yticks=[])
        self.plane = RadioButtons(figure.add_axes([0.02, 0.02, 0.07, 0.11]), list(_PLANES))
        self.position = Slider(figure.add_axes([0.2, 0.08, 0.7, 0.04]), "", 0, 1, valstep=1)
        self.contrast = Slider(
            figure.add_axes([0.2, 0.03, 0.7, 0.04]), "Contrast", 0.3, 4, valinit=1
        )
        self.position.vline.set_visible(False)
        self.plane.on_clicked(self._choose_plane)
        self.position.on_changed(self._draw)
        self.contrast.on_changed(self._draw)
        figure.canvas.mpl_connect("scroll_event", self._scroll)
        # Matplotlib holds its callbacks weakly, and Scipion drops a view once it is shown.
        figure.emrestore_view = self

        # Limits between those of the two show both the noise and what lies under it.
        limits = np.array(
            [contrast_limits(i) for i in self._read(0, self._volumes[0].shape[0] // 2)]
        )
        self._middle, self._span = limits.mean(), np.sqrt(np.diff(limits).prod()) / 2
        self._choose_plane()

    def _read(self, axis: int, index: int) -> tuple[Any, Any]:
        box = tuple(slice(index, index + 1) if i == axis else slice(None) for i in range(3))
        even, odd, result = (np.array(v[box], np.float32).squeeze(axis) for v in self._volumes)
        return (even + odd) / 2, result

    def _choose_plane(self, _name: object = None) -> None:
        axis, shape = _PLANES[self.plane.value_selected], self._volumes[0].shape
        extent = (-0.5, shape[2] - 0.5, -0.5, shape[1 - axis] - 0.5)
        for image in self.images:
            image.set_extent(extent)
        self.panels[0].set(xlim=extent[:2], ylim=extent[2:])
        self.position.label.set_text("zy"[axis])
        self.position.valmax = shape[axis] - 1
        self.position.ax.set_xlim(0, max(1, self.position.valmax))
        self.position.set_val(shape[axis] // 2)

    def _scroll(self, event: Any) -> None:
        self.position.set_val(int(np.clip(self.position.val + event.step, 0, self.position.valmax)))

    def _draw(self, _value: float) -> None:
        span = self._span / self.contrast.val
        slices = self._read(_PLANES[self.plane.value_selected], int(self.position.val))
        for image, values in zip(self.images, slices):
            image.set_data(values)
            image.set_clim(self._middle - span, self._middle + span)
        self.figure.canvas.draw_idle()
