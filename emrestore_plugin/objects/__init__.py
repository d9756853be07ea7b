"""The plugin's own data types. Projects store these class and attribute names: never rename one."""

from emrestore_plugin.objects.model import EmrestoreModel
from emrestore_plugin.objects.psf import EmrestorePsf

__all__ = ["EmrestoreModel", "EmrestorePsf"]
