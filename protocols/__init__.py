"""Scipion protocols. Projects store their class and field names: never rename one."""

from emrestore_plugin.protocols.care_train import ProtEmrestoreCareTrain
from emrestore_plugin.protocols.cryocare_predict import ProtEmrestoreCryocarePredict
from emrestore_plugin.protocols.cryocare_train import ProtEmrestoreCryocareTrain
from emrestore_plugin.protocols.deconvolve import ProtEmrestoreDeconvolve
from emrestore_plugin.protocols.dewedge_predict import ProtEmrestoreDewedgePredict
from emrestore_plugin.protocols.dewedge_train import ProtEmrestoreDewedgeTrain
from emrestore_plugin.protocols.estimate_psf import ProtEmrestoreEstimatePsf
from emrestore_plugin.protocols.export_imod import ProtEmrestoreExportImod
from emrestore_plugin.protocols.filter import ProtEmrestoreFilter
from emrestore_plugin.protocols.fit_reconstruct import ProtEmrestoreFitReconstruct
from emrestore_plugin.protocols.fit_train import ProtEmrestoreFitTrain
from emrestore_plugin.protocols.fit_upsample import ProtEmrestoreFitUpsample
from emrestore_plugin.protocols.half_tomograms import ProtEmrestoreHalfTomograms
from emrestore_plugin.protocols.image_predict import ProtEmrestoreImagePredict
from emrestore_plugin.protocols.import_etomo import ProtEmrestoreImportEtomo
from emrestore_plugin.protocols.import_halves import ProtEmrestoreImportHalves
from emrestore_plugin.protocols.import_model import ProtEmrestoreImportModel
from emrestore_plugin.protocols.import_sem import ProtEmrestoreImportSem
from emrestore_plugin.protocols.movie_halves import ProtEmrestoreMovieHalves
from emrestore_plugin.protocols.noise2void_train import ProtEmrestoreNoise2voidTrain
from emrestore_plugin.protocols.score import ProtEmrestoreScore
from emrestore_plugin.protocols.segment import ProtEmrestoreSegment
from emrestore_plugin.protocols.segment_train import ProtEmrestoreSegmentTrain
from emrestore_plugin.protocols.tilt_movie_halves import ProtEmrestoreTiltMovieHalves

__all__ = [
    "ProtEmrestoreCareTrain",
    "ProtEmrestoreCryocarePredict",
    "ProtEmrestoreCryocareTrain",
    "ProtEmrestoreDeconvolve",
    "ProtEmrestoreDewedgePredict",
    "ProtEmrestoreDewedgeTrain",
    "ProtEmrestoreEstimatePsf",
    "ProtEmrestoreExportImod",
    "ProtEmrestoreFilter",
    "ProtEmrestoreFitReconstruct",
    "ProtEmrestoreFitTrain",
    "ProtEmrestoreFitUpsample",
    "ProtEmrestoreHalfTomograms",
    "ProtEmrestoreImagePredict",
    "ProtEmrestoreImportEtomo",
    "ProtEmrestoreImportHalves",
    "ProtEmrestoreImportModel",
    "ProtEmrestoreImportSem",
    "ProtEmrestoreMovieHalves",
    "ProtEmrestoreNoise2voidTrain",
    "ProtEmrestoreScore",
    "ProtEmrestoreSegment",
    "ProtEmrestoreSegmentTrain",
    "ProtEmrestoreTiltMovieHalves",
]
