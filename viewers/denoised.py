"""The viewer of a prediction run."""

from __future__ import annotations

import shutil
import subprocess
from typing import Any

from matplotlib.image import imread
from pwem.viewers.views import TableView
from pyworkflow.gui.plotter import Plotter
from pyworkflow.protocol import params
from pyworkflow.viewer import DESKTOP_TKINTER, ProtocolViewer

from emrestore.contract.plots import decibels_text, plot_shells, snr_text
from emrestore.contract.volumes import describe
from emrestore_plugin.protocols import ProtEmrestoreCryocarePredict
from emrestore_plugin.viewers.slices import BeforeAndAfter

_COLUMNS = ("Tomogram", "Size", "Before", "After", "Gain", "Note")


class EmrestoreDenoisedViewer(ProtocolViewer):
    """Shows each denoised tomogram beside its input, and the quality of the whole set."""

    _label = "denoised tomograms"
    _targets = [ProtEmrestoreCryocarePredict]
    _environments = [DESKTOP_TKINTER]

    def _defineParams(self, form: Any) -> None:
        self._records = self.protocol.records()
        form.addSection("Results")
        views = {
            "table": ("Quality of the set", "Each tomogram's SNR, with the failed ones first.")
        }
        if self._records:
            form.addParam(
                "tomogram",
                params.EnumParam,
                choices=sorted(self._records),
                default=0,
                label="Tomogram",
                help="The tomogram that the next views show.",
            )
            single = {
                "slices": (
                    "Before and after",
                    "Slices side by side. The wheel moves through them.",
                ),
                "shells": ("SNR per shell", "Estimated from the halves. It is not a resolution."),
            }
            if self.protocol.command == "dewedge":
                del single["shells"]
                about = "XY, XZ and YZ slices and the XZ spectrum, before and after."
                single["report"] = ("The filled wedge", about)
            if shutil.which("3dmod"):
                single["imod"] = ("Open in 3dmod", "The denoised tomogram, in IMOD's viewer.")
            views = {**single, **views}
        for name, (label, about) in views.items():
            form.addParam(name, params.LabelParam, label=label, help=about)

    def _getVisualizeDict(self) -> dict[str, Any]:
        views = {
            "slices": self._slices,
            "shells": self._shells,
            "report": self._report,
            "imod": self._imod,
            "table": self._table,
        }
        return {name: view for name, view in views.items() if self.getParam(name)}

    def _slices(self, _name: str) -> list[Any]:
        ts_id = self.getEnumText("tomogram")
        return [BeforeAndAfter(ts_id, *self.protocol.volumes(ts_id))]

    def _shells(self, _name: str) -> list[Any]:
        ts_id = self.getEnumText("tomogram")
        figures, plotter = self._records[ts_id].figures, Plotter(figsize=(7, 5), windowTitle=ts_id)
        plotter.figure.suptitle(snr_text(figures), fontsize=10, wrap=True)
        plot_shells(plotter.figure.subplots(), figures)
        return [plotter]

    def _report(self, _name: str) -> list[Any]:
        ts_id = self.getEnumText("tomogram")
        picture = imread(self.protocol.volumes(ts_id)[2].with_suffix(".report.png"))
        plotter = Plotter(figsize=(9 * picture.shape[1] / picture.shape[0], 9), windowTitle=ts_id)
        plotter.tightLayoutOn = False
        plotter.figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[]).imshow(picture)
        return [plotter]

    def _imod(self, _name: str) -> list[Any]:
        subprocess.Popen(["3dmod", str(self.protocol.volumes(self.getEnumText("tomogram"))[2])])
        return []

    def rows(self) -> list[list[str]]:
        """Give the rows of the quality table."""
        rows = [[i, *["-"] * 4, f"Failed: {m[:90]}"] for i, m in self.protocol.failures().items()]
        for ts_id, record in sorted(self.protocol.records().items()):
            figures, snr = record.figures, record.figures["snr"]
            cells = [decibels_text(snr[k]) if snr else "-" for k in ("before", "after", "gain")]
            said = figures.get("summary") or figures.get("no_snr_because") or ""
            note = " ".join([*figures["notes"], said]).strip()
            rows.append([ts_id, describe(figures["shape"]), *cells, note[:90]])
        return rows

    def _table(self, _name: str) -> list[Any]:
        about = "SNR with its standard error, on voxels that training never saw."
        rows = self.rows()
        TableView(
            _COLUMNS,
            rows,
            about,
            "emrestore quality",
            height=min(25, max(3, len(rows))),
            padding=30,
        )
        return []
