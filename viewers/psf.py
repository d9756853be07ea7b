"""Not built yet."""

from pyworkflow.viewer import Viewer


class EmrestorePsfViewer(Viewer):
    """Not built yet."""
