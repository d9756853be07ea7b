"""The viewer of a measured PSF."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.image import imread
from pyworkflow.gui.plotter import Plotter
from pyworkflow.viewer import DESKTOP_TKINTER, Viewer

from emrestore.contract.psf_file import read_psf
from emrestore.contract.psf_plots import blur_text, plot_fits
from emrestore_plugin.objects import EmrestorePsf
from emrestore_plugin.protocols import ProtEmrestoreEstimatePsf


class EmrestorePsfViewer(Viewer):
    """Shows the edges that were used, and the fits in a window where they can be zoomed."""

    _name = "emrestore PSF"
    _targets = [ProtEmrestoreEstimatePsf, EmrestorePsf]
    _environments = [DESKTOP_TKINTER]

    def _visualize(self, shown: Any, **_kwargs: Any) -> list[Any]:
        psf = shown if isinstance(shown, EmrestorePsf) else getattr(shown, "psf", None)
        if psf is None:
            return [self.infoMessage("There is no PSF yet.", "PSF")]
        path = Path(psf.getFileName())
        fields, fits = read_psf(path), Plotter(figsize=(10, 7.5), windowTitle="PSF fits")
        plot_fits(fits.figure.subplots(2, 2).ravel(), fields)
        fits.figure.suptitle(blur_text(fields), fontsize=11)
        fits.figure.subplots_adjust(hspace=0.4, wspace=0.25)
        report = Plotter(figsize=(13, 6.5), windowTitle="PSF edges")
        axes = report.figure.add_axes((0, 0, 1, 1))
        axes.imshow(imread(str(path.with_suffix(".report.png"))))
        axes.set_axis_off()
        return [fits, report]
