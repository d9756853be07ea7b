"""Scipion protocols. Projects store their class and field names: never rename one."""

from emrestore_plugin.protocols.cryocare_predict import ProtEmrestoreCryocarePredict
from emrestore_plugin.protocols.cryocare_train import ProtEmrestoreCryocareTrain
from emrestore_plugin.protocols.import_halves import ProtEmrestoreImportHalves
from emrestore_plugin.protocols.import_model import ProtEmrestoreImportModel

__all__ = [
    "ProtEmrestoreCryocarePredict",
    "ProtEmrestoreCryocareTrain",
    "ProtEmrestoreImportHalves",
    "ProtEmrestoreImportModel",
]
