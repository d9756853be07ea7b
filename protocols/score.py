"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreScore(ProtEmrestoreBase):
    """Not built yet."""
