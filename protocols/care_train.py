"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreCareTrain(ProtEmrestoreBase):
    """Not built yet."""
