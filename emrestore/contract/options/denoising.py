"""The options of `train` and `denoise`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import (
    DeviceOptions,
    InputOptions,
    Options,
    OutputOptions,
    PredictionOptions,
    flag,
    option,
)
from emrestore.contract.options.batch import BatchOptions, ClusterOptions
from emrestore.contract.options.tomography import TomogramOptions
from emrestore.contract.options.training import CheckOptions, ImageMethodOptions, TrainingOptions


@dataclass(frozen=True)
class PairOptions(Options):
    """Half tomograms on disk."""

    even: Tuple[Path, ...] = option(
        (), "Even halves (tomograms, tilt series or images): files, folders, patterns."
    )
    odd: Tuple[Path, ...] = option((), "Odd halves, paired with the even ones by name.")
    mask: Tuple[Path, ...] = option(
        (), "Volumes that are above zero where training should look, paired by name."
    )


@dataclass(frozen=True)
class TrainOptions(
    ClusterOptions,
    TomogramOptions,
    CheckOptions,
    DeviceOptions,
    ImageMethodOptions,
    TrainingOptions,
    OutputOptions,
    InputOptions,
    PairOptions,
):
    """Train a denoiser as denoise does, and write only the model."""

    model: Optional[Path] = option(
        None, "Fine-tune this model: our .safetensors, or cryoCARE's .tar.gz."
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.input and (self.even or self.odd):
            problems.add("Give either --input, or --even and --odd.")
        elif not self.input:
            for name in ("even", "odd"):
                if not getattr(self, name):
                    problems.add(f"{flag(name)} is required, unless there is an --input.")


@dataclass(frozen=True)
class DenoiseOptions(BatchOptions, PredictionOptions, TrainOptions):
    """Denoise half tomograms, tilt series or images. It trains on them, unless given a model."""

    model: Optional[Path] = option(
        None, "Apply this model instead of training: our .safetensors, or cryoCARE's .tar.gz."
    )
    fine_tune: bool = option(False, "Train --model further on these tomograms first.")

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.fine_tune and self.model is None:
            problems.add("--fine-tune needs a --model to start from.")
