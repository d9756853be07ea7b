"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreExportImod(ProtEmrestoreBase):
    """Not built yet."""
