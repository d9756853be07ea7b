"""Every option, written once. The Python API, flags, job files and Scipion forms derive from it."""

from __future__ import annotations

from emrestore.contract.options.base import Options
from emrestore.contract.options.denoising import DenoiseOptions, TrainOptions
from emrestore.contract.options.halves import HalvesOptions
from emrestore.contract.options.images import ConvertOptions
from emrestore.contract.options.scoring import ScoreOptions
from emrestore.contract.options.sem import DeconvolveOptions, PsfOptions
from emrestore.contract.options.simulation import DemoOptions, DoctorOptions, SimulateOptions

COMMANDS: dict[str, type[Options]] = {
    "denoise": DenoiseOptions,
    "train": TrainOptions,
    "halves": HalvesOptions,
    "psf": PsfOptions,
    "deconvolve": DeconvolveOptions,
    "score": ScoreOptions,
    "simulate": SimulateOptions,
    "demo": DemoOptions,
    "doctor": DoctorOptions,
}
#: What a job file may ask for: the commands, and what only Scipion needs.
JOBS: dict[str, type[Options]] = {**COMMANDS, "convert": ConvertOptions}
