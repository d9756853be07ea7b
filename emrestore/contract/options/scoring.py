"""The options of `score`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import InputOptions, Options, option
from emrestore.contract.options.batch import BatchOptions
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.options.segmentation import LabelOptions


@dataclass(frozen=True)
class MeasureOptions(Options):
    """How PSNR and SSIM are taken."""

    match_intensity: bool = option(
        False,
        "First fit the input's brightness and contrast to the reference, by least squares. "
        "FRC and FSC do not depend on either.",
        label="Match brightness and contrast",
    )
    data_range: Optional[float] = option(
        None,
        "The peak in PSNR and SSIM. By default it is 255 for an 8-bit reference, and otherwise "
        "the reference's greatest value less its least.",
        within=(1e-30, 1e30),
        advanced=True,
    )


@dataclass(frozen=True)
class ReferenceOptions(Options):
    """What is scored against, and where the scores go."""

    reference: Tuple[Path, ...] = option(
        (), "For images. One reference for all inputs, or one for each, paired by name."
    )
    output: Optional[Path] = option(
        None, "A folder for the plots and the figures. Without it, the scores are only printed."
    )
    overwrite: bool = option(False, "Replace earlier results. An input is never replaced.")


@dataclass(frozen=True)
class TruthOptions(LabelOptions):
    """How masks and particles are scored."""

    rows: Optional[Tuple[int, int]] = option(
        None,
        "Score only from the first of these rows of y, counted from 0, to just before the second. "
        "Leave out the rows that were trained on, and those that are not fully picked.",
        within=(0, 2**31),
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.rows and self.rows[0] >= self.rows[1]:
            problems.add("--rows takes the first row, and then a later one.")


@dataclass(frozen=True)
class TruthFileOptions(Options):
    """What masks and particles are scored against."""

    labels: Tuple[Path, ...] = option(
        (), "For masks and particles. The true masks or positions, as segment takes them."
    )
    image: Tuple[Path, ...] = option(
        (), "What was segmented. It is shown in the plot, and gives positions their grid."
    )


@dataclass(frozen=True)
class ScoreOptions(
    BatchOptions,
    ImageOptions,
    TruthOptions,
    TruthFileOptions,
    MeasureOptions,
    ReferenceOptions,
    InputOptions,
):
    """Compare images with a reference (PSNR, SSIM, FSC), or masks and particles with labels."""

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if not self.input:
            problems.add("--input is required.")
        if bool(self.reference) == bool(self.labels):
            problems.add("Give a --reference for images, or --labels for masks and particles.")
        elif self.labels and self.only(MeasureOptions) != MeasureOptions():
            problems.add("--match-intensity and --data-range go with --reference.")
        elif self.reference and (self.image or self.only(TruthOptions) != TruthOptions()):
            problems.add("--image, --rows, --radius and --zero-background go with --labels.")
