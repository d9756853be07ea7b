"""The options of `halves`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import (
    DeviceOptions,
    InputOptions,
    Options,
    OutputOptions,
    option,
)
from emrestore.contract.options.batch import BatchOptions
from emrestore.contract.options.tomography import SplitOptions

_CODE = "IMOD's code: 4 is a left-right flip, and each 1 more a quarter turn counter-clockwise."


@dataclass(frozen=True)
class MovieOptions(Options):
    """How a movie's frames are corrected, aligned and summed."""

    gain: Optional[Path] = option(
        None,
        "The gain reference: MRC, TIFF, .gain or DM4. The default is the one that the movie or "
        "its mdoc names, if it lies beside them.",
        label="Gain reference",
    )
    no_gain: bool = option(
        False,
        "Apply no gain, not even one that the movie or its mdoc names. For corrected movies.",
        advanced=True,
        label="Apply no gain",
    )
    defects: Optional[Path] = option(
        None,
        "A SerialEM defect file, with the same default. Hot pixels are found without one.",
        label="Defect file",
    )
    bin: int = option(1, "Bin the sums, in Fourier space.", within=(1, 32), label="Binning")
    gain_rotation_flip: Optional[int] = option(
        None,
        f"How the gain is turned to lie on the frames. By default it is measured. {_CODE}",
        within=(0, 7),
        advanced=True,
        label="Rotation and flip of the gain",
    )
    sum_rotation_flip: int = option(
        0,
        f"Turns the sums, for frames that were saved without the camera's rotation. {_CODE}",
        within=(0, 7),
        advanced=True,
        label="Rotation and flip of the sums",
    )
    align: bool = option(
        True,
        "Whether the frames are aligned before they are summed.",
        advanced=True,
        label="Align frames",
    )
    alignment_band: float = option(
        0.16,
        "The highest frequency that alignment uses. Above it the halves' noise is independent.",
        within=(0.01, 0.25),
        unit="cycles a pixel",
        advanced=True,
    )
    eer_fractions: int = option(
        20,
        "An EER file's frames are summed into so many fractions. None is dropped.",
        within=(2, 1000),
        advanced=True,
        label="EER fractions",
    )
    pixel_size_angstrom: Optional[float] = option(
        None,
        "The frames' pixel size. By default it comes from the mdoc or the movie, if either has it.",
        within=(0.01, 1e4),
        unit="Å",
        advanced=True,
        label="Pixel size",
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.no_gain and self.gain:
            problems.add("--gain and --no-gain contradict each other. Give one.")


@dataclass(frozen=True)
class DoseOptions(Options):
    """How a tilt series of movies is weighted by its dose."""

    dose_weighting: bool = option(
        True, "Whether each tilt is weighted by its dose, which damps its damaged detail."
    )
    dose_per_tilt: Optional[float] = option(
        None, "Use this dose instead of the mdoc's.", within=(1e-3, 1e3), unit="e/Å²"
    )


@dataclass(frozen=True)
class HalvesOptions(
    BatchOptions,
    DeviceOptions,
    SplitOptions,
    DoseOptions,
    MovieOptions,
    OutputOptions,
    InputOptions,
):
    """Make even and odd halves from movies, from mdoc files of movies, or from tilt series."""

    frames: Optional[Path] = option(
        None, "The folder of an mdoc's movies, if they are not beside it or in a folder frames."
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if not self.input:
            problems.add("--input is required.")
        if self.dose_per_tilt and not self.dose_weighting:
            problems.add("--dose-per-tilt and --no-dose-weighting contradict each other. Give one.")
        if self.kind in ("images", "volume"):
            problems.add(f"--kind {self.kind} has no halves. Use movie or tilt-series.")
