"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreMovieHalves(ProtEmrestoreBase):
    """Not built yet."""
