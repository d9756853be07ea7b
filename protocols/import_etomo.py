"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreImportEtomo(ProtEmrestoreBase):
    """Not built yet."""
