"""Not built yet."""

from emrestore_plugin.protocols.base import ProtEmrestoreBase


class ProtEmrestoreTiltMovieHalves(ProtEmrestoreBase):
    """Not built yet."""
