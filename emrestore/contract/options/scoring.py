"""The options of `score`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import InputOptions, Options, option
from emrestore.contract.options.batch import BatchOptions
from emrestore.contract.options.images import ImageOptions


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
        (), "Required. One reference for all inputs, or one for each, paired by name."
    )
    output: Optional[Path] = option(
        None, "A folder for the plots and the figures. Without it, the scores are only printed."
    )
    overwrite: bool = option(False, "Replace earlier results. An input is never replaced.")


@dataclass(frozen=True)
class ScoreOptions(BatchOptions, ImageOptions, MeasureOptions, ReferenceOptions, InputOptions):
    """Compare images or volumes with a reference: PSNR, SSIM, and FRC or FSC."""

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        for name in ("input", "reference"):
            if not getattr(self, name):
                problems.add(f"--{name} is required.")
