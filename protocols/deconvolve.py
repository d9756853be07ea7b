"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreDeconvolve(ProtEmrestoreBase):
    """Not built yet."""
