"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreImportSem(ProtEmrestoreBase):
    """Not built yet."""
