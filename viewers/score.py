"""Not built yet."""

from pyworkflow.viewer import Viewer


class EmrestoreScoreViewer(Viewer):
    """Not built yet."""
