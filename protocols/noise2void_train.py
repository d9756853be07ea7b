"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreNoise2voidTrain(ProtEmrestoreBase):
    """Not built yet."""
