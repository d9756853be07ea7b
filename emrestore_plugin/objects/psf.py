"""A measured PSF as a Scipion object."""

from pwem.objects import EMFile


class EmrestorePsf(EMFile):
    """The blur and the noise of an SEM."""
