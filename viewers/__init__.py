"""Scipion viewers."""

from emrestore_plugin.viewers.denoised import EmrestoreDenoisedViewer
from emrestore_plugin.viewers.training import EmrestoreTrainingViewer

__all__ = ["EmrestoreDenoisedViewer", "EmrestoreTrainingViewer"]
