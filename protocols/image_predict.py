"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreImagePredict(ProtEmrestoreBase):
    """Not built yet."""
