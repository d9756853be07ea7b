"""The viewer of a training run."""

from __future__ import annotations

from typing import Any

from pyworkflow.gui.plotter import Plotter
from pyworkflow.viewer import DESKTOP_TKINTER, Viewer

from emrestore.contract.plots import noise_text, plot_correlation, plot_curve, plot_shells, snr_text
from emrestore_plugin.protocols.training_base import TrainsModel

_REFRESH_MS = 3000


class EmrestoreTrainingViewer(Viewer):
    """Shows the loss curve, which follows a running training, and the SNR or the noise."""

    _name = "emrestore training"
    _targets = [TrainsModel]
    _environments = [DESKTOP_TKINTER]

    def _visualize(self, protocol: Any, **_kwargs: Any) -> list[Any]:
        return [TrainingPlot(protocol)]


class TrainingPlot(Plotter):
    """Redraws itself whenever the run has written more."""

    def __init__(self, protocol: Any) -> None:
        super().__init__(figsize=(11, 4.5), windowTitle=protocol.getRunName())
        self._protocol, self.panels = protocol, self.figure.subplots(1, 2)
        self._shown: Any = None
        self.refresh()
        # The figure keeps the timer alive for as long as its window is open.
        timer = self.figure.emrestore_timer = self.figure.canvas.new_timer(_REFRESH_MS)
        timer.add_callback(self.refresh)
        self.figure.canvas.mpl_connect("close_event", lambda _: timer.stop())
        timer.start()

    def refresh(self) -> None:
        """Draw what the run has written so far."""
        curve, figures = self._protocol.curve(), self._protocol.figures()
        if (curve, figures) == self._shown:
            return
        self._shown = curve, figures
        for panel in self.panels:
            panel.clear()
        plot_curve(self.panels[0], curve)
        if "task" in figures or "summary" in figures:
            self.panels[1].set_visible(False)
            title = f"For {figures['task']}" if "task" in figures else figures["summary"]
            self.figure.suptitle(title, fontsize=11)
            self.figure.canvas.draw_idle()
            return
        plot, text = (
            (plot_correlation, noise_text) if figures.get("noise") else (plot_shells, snr_text)
        )
        plot(self.panels[1], figures)
        self.figure.suptitle(
            text(figures) if figures else "Training has not ended", fontsize=11, wrap=True
        )
        self.figure.canvas.draw_idle()
