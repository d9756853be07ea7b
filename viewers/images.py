"""Not built yet."""

from pyworkflow.viewer import Viewer


class EmrestoreImagesViewer(Viewer):
    """Not built yet."""
