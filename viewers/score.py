"""The viewer of a scoring run."""

from __future__ import annotations

from typing import Any

from pwem.viewers.views import TableView
from pyworkflow.gui.plotter import Plotter
from pyworkflow.protocol import params
from pyworkflow.viewer import DESKTOP_TKINTER, ProtocolViewer

from emrestore.contract.image_names import natural_key
from emrestore.contract.score_plots import plot_correlation, psnr_text, resolution_text, score_text
from emrestore_plugin.protocols import ProtEmrestoreScore
from emrestore_plugin.viewers.slices import BeforeAndAfter

_COLUMNS = ("Image", "PSNR", "SSIM", "Correlation 0.5", "Correlation 0.143", "Note")


class EmrestoreScoreViewer(ProtocolViewer):
    """Shows the scores of a set, and each image's curve and reference."""

    _label = "scores"
    _targets = [ProtEmrestoreScore]
    _environments = [DESKTOP_TKINTER]

    def _defineParams(self, form: Any) -> None:
        self._records = self.protocol.records()
        self._names = sorted(self._records, key=natural_key)
        form.addSection("Results")
        form.addParam("table", params.LabelParam, label="Scores of the set")
        if self._names:
            form.addParam("image", params.EnumParam, choices=self._names, default=0, label="Image")
            form.addParam("curve", params.LabelParam, label="FRC or FSC")
            form.addParam("sides", params.LabelParam, label="Beside its reference")

    def _getVisualizeDict(self) -> dict[str, Any]:
        views = {"table": self._table, "curve": self._curve, "sides": self._sides}
        return {name: view for name, view in views.items() if self.getParam(name)}

    def rows(self) -> list[list[str]]:
        """Give the rows of the table, with the failed items first."""
        rows = [[i, *["-"] * 4, f"Failed: {m[:90]}"] for i, m in self.protocol.failures().items()]
        for name in self._names:
            figures = self._records[name].figures
            crossings = [resolution_text(figures, one) for one in figures["resolution_pixels"]]
            note = f"{figures['curve']}, range {figures['data_range']:.5g}"
            rows.append([name, psnr_text(figures), f"{figures['ssim']:.4f}", *crossings, note])
        return rows

    def _table(self, _name: str) -> list[Any]:
        rows, about = self.rows(), "Against the reference, without any data bar."
        height = min(25, max(3, len(rows)))
        TableView(_COLUMNS, rows, about, "emrestore scores", height=height, padding=30)
        return []

    def _curve(self, _name: str) -> list[Any]:
        name = self.getEnumText("image")
        figures, plotter = self._records[name].figures, Plotter(figsize=(8, 5), windowTitle=name)
        plotter.figure.suptitle(score_text(figures), fontsize=10, wrap=True)
        plot_correlation(plotter.figure.subplots(), figures)
        return [plotter]

    def _sides(self, _name: str) -> list[Any]:
        name = self.getEnumText("image")
        figures = self._records[name].figures
        return [
            BeforeAndAfter(
                name,
                *self.protocol.compared(name),
                titles=("Input", "Reference"),
                difference=True,
                fit=(figures["scale"], figures["offset"]),
            )
        ]
