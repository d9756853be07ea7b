"""Every option, written once. The Python API, flags, job files and Scipion forms derive from it."""

from __future__ import annotations

from emrestore.contract.options import cryocare, fit
from emrestore.contract.options.base import Options
from emrestore.contract.options.denoising import DenoiseOptions, DewedgeOptions, TrainOptions
from emrestore.contract.options.halves import HalvesOptions
from emrestore.contract.options.images import ConvertOptions
from emrestore.contract.options.scoring import ScoreOptions
from emrestore.contract.options.segmentation import FilterOptions, SegmentOptions
from emrestore.contract.options.sem import DeconvolveOptions, PsfOptions
from emrestore.contract.options.simulation import DemoOptions, DoctorOptions, SimulateOptions
from emrestore.contract.options.tomography import ExportOptions, ReconstructOptions

COMMANDS: dict[str, type[Options]] = {
    "denoise": DenoiseOptions,
    "train": TrainOptions,
    "dewedge": DewedgeOptions,
    "halves": HalvesOptions,
    "reconstruct": ReconstructOptions,
    "export": ExportOptions,
    "psf": PsfOptions,
    "deconvolve": DeconvolveOptions,
    "segment": SegmentOptions,
    "filter": FilterOptions,
    "score": ScoreOptions,
    "fit train": fit.FitTrainOptions,
    "fit reconstruct": fit.FitReconstructOptions,
    "fit upsample": fit.FitUpsampleOptions,
    "cryocare extract": cryocare.CryocareExtractOptions,
    "cryocare train": cryocare.CryocareTrainOptions,
    "cryocare predict": cryocare.CryocarePredictOptions,
    "cryocare scripts": cryocare.CryocareScriptsOptions,
    "simulate": SimulateOptions,
    "demo": DemoOptions,
    "doctor": DoctorOptions,
}
#: What a job file may ask for: the commands, and what only Scipion needs.
JOBS: dict[str, type[Options]] = {**COMMANDS, "convert": ConvertOptions}
