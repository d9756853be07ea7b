"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreEstimatePsf(ProtEmrestoreBase):
    """Not built yet."""
