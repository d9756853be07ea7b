"""Scipion viewers."""

from emrestore_plugin.viewers.denoised import EmrestoreDenoisedViewer
from emrestore_plugin.viewers.images import EmrestoreImagesViewer
from emrestore_plugin.viewers.overlay import EmrestoreOverlayViewer
from emrestore_plugin.viewers.psf import EmrestorePsfViewer
from emrestore_plugin.viewers.score import EmrestoreScoreViewer
from emrestore_plugin.viewers.spectra import EmrestoreSpectrumViewer
from emrestore_plugin.viewers.training import EmrestoreTrainingViewer

__all__ = [
    "EmrestoreDenoisedViewer",
    "EmrestoreImagesViewer",
    "EmrestoreOverlayViewer",
    "EmrestorePsfViewer",
    "EmrestoreScoreViewer",
    "EmrestoreSpectrumViewer",
    "EmrestoreTrainingViewer",
]
