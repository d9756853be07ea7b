"""The options of `train`, `denoise` and `dewedge`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional, Tuple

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
from emrestore.contract.options.training import (
    CheckOptions,
    ImageMethodOptions,
    StartOptions,
    TrainingOptions,
)
from emrestore.contract.options.wedge import CtfOptions, WedgeOptions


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
class LearningOptions(
    ClusterOptions,
    TomogramOptions,
    CheckOptions,
    DeviceOptions,
    StartOptions,
    TrainingOptions,
    OutputOptions,
    InputOptions,
    PairOptions,
):
    """What any training on halves takes."""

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
class TrainOptions(ImageMethodOptions, LearningOptions):
    """Train a denoiser as denoise does, and write only the model."""


@dataclass(frozen=True)
class RestoringOptions(BatchOptions, CtfOptions, PredictionOptions, LearningOptions):
    """Training, unless there is a model, and then applying the model."""

    model: Optional[Path] = option(
        None, "Apply this model instead of training: our .safetensors, or cryoCARE's .tar.gz."
    )
    fine_tune: bool = option(False, "Train --model further on these tomograms first.")

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.fine_tune and self.model is None:
            problems.add("--fine-tune needs a --model to start from.")


@dataclass(frozen=True)
class DenoiseOptions(RestoringOptions, TrainOptions):
    """Denoise half tomograms, tilt series or images. It trains on them, unless given a model."""


@dataclass(frozen=True)
class DewedgeOptions(WedgeOptions, RestoringOptions):
    """Denoise half tomograms or tilt series, and fill their missing wedge."""

    preset: Literal["default"] = option("default", "There is only one.", advanced=True)
    model: Optional[Path] = option(
        None,
        "Apply this model of dewedge's instead of training. With --fine-tune, one of denoise's "
        "will do too.",
    )
    angles: Optional[Path] = option(
        None,
        "The tilt angles, or for tomograms a folder with a NAME.tlt for each. The default is "
        "NAME.tlt or NAME.rawtlt beside the input.",
    )
    withhold_beyond: Optional[float] = option(
        None,
        "Check the filling on a tilt series: leave out the views beyond this tilt, and score how "
        "well the result predicts them.",
        within=(20, 85),
        unit="degrees",
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.withhold_beyond and self.tilt_range:
            problems.add("--withhold-beyond sets the range itself. Leave out --tilt-range.")
        if self.withhold_beyond and self.has_defocus:
            problems.add(
                "--withhold-beyond compares with images that have their CTF. Leave out the defocus."
            )
