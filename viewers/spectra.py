"""The viewer of a Fourier Image Transformer's results: each slice beside its spectrum."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.widgets import Slider
from pyworkflow.gui.plotter import Plotter
from pyworkflow.protocol import params
from pyworkflow.viewer import DESKTOP_TKINTER, ProtocolViewer

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.image_names import FROM_THE_TOP, natural_key
from emrestore.contract.plots import contrast_limits, log_spectrum
from emrestore_plugin.protocols.fit_model import AppliesFit


class EmrestoreSpectrumViewer(ProtocolViewer):
    """Shows a result's slices, each beside its power spectrum."""

    _label = "slices and spectra"
    _targets = [AppliesFit]
    _environments = [DESKTOP_TKINTER]

    def _defineParams(self, form: Any) -> None:
        self._files = self.protocol.results()
        form.addSection("Results")
        if not self._files:
            form.addParam("nothing", params.LabelParam, label="There is no result yet.")
            return
        names = sorted(self._files, key=natural_key)
        form.addParam("result", params.EnumParam, choices=names, default=0, label="Result")
        if self.protocol.method == "fit-trec":
            about = "Across the tilt axis. The missing wedge lies above and below the centre."
            form.addParam("xz", params.LabelParam, label="XZ slices and spectra", help=about)
        form.addParam("xy", params.LabelParam, label="XY slices and spectra")

    def _getVisualizeDict(self) -> dict[str, Any]:
        return dict.fromkeys(filter(self.getParam, ("xz", "xy")), self._show)

    def _show(self, view: str) -> list[Any]:
        name = self.getEnumText("result")
        return [SliceAndSpectrum(name, self._files[name], axis=int(view == "xz"))]


class SliceAndSpectrum(Plotter):
    """The slices across one axis of a file. Only the one on show is read."""

    def __init__(self, title: str, path: Path, axis: int) -> None:
        super().__init__(figsize=(11, 5.5), windowTitle=title)
        self.tightLayoutOn = False
        self._volume, self._axis, figure = MrcVolume(path), axis, self.figure
        margins = {"left": 0.02, "right": 0.97, "bottom": 0.18, "wspace": 0.15}
        self.panels = figure.subplots(1, 2, gridspec_kw=margins)
        count = self._volume.shape[axis]
        place = figure.add_axes([0.2, 0.03, 0.6, 0.04], visible=count > 1)
        self.position = Slider(
            place, "zy"[axis], 0, max(1, count - 1), valinit=count // 2, valstep=1
        )
        self.position.on_changed(self._draw)
        # Matplotlib holds its callbacks weakly, and Scipion drops a view once it is shown.
        figure.emrestore_view = self
        self._draw(count // 2)

    def _draw(self, index: float) -> None:
        box = (*[slice(None)] * self._axis, slice(int(index), int(index) + 1))
        image = np.array(self._volume[box], np.float32).squeeze(self._axis)
        logs = log_spectrum(image[None])
        origin = "upper" if FROM_THE_TOP in self._volume.header.labels else "lower"
        for panel, values, extent in zip(self.panels, (image, logs), (None, (-0.5, 0.5) * 2)):
            panel.clear()
            shown = panel.imshow(values, cmap="gray", origin=origin, extent=extent)
            shown.set_clim(*(np.percentile(logs, (5, 99.9)) if extent else contrast_limits(image)))
        self.panels[0].set(title="Result, in part inferred", xticks=[], yticks=[])
        self.panels[1].set(title="Log power", xlabel="x, cycles a pixel", ylabel="yz"[self._axis])
        self.figure.canvas.draw_idle()
