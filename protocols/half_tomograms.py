"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreHalfTomograms(ProtEmrestoreBase):
    """Not built yet."""
