"""The options of `psf` and `deconvolve`, and of the simulator's SEM scenes."""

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
from emrestore.contract.options.batch import BatchOptions
from emrestore.contract.options.images import ImageOptions, ImageResultOptions

MAX_SIGMA_PX = 32
MAX_SCANS = 64
#: Two of the blocks in which noise is measured.
LEAST_SIDE = 24


@dataclass(frozen=True)
class PsfOptions(ImageOptions, OutputOptions, InputOptions):
    """Measure the blur and the noise of an SEM, on one or more scans of sharp edges."""

    input: Tuple[Path, ...] = option(
        (), "Required. Scans of one field: files, folders or patterns. Each page is a scan."
    )
    noise_only: bool = option(False, "Measure only the noise, which needs no edges.")

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if not self.input:
            problems.add("--input is required.")


@dataclass(frozen=True)
class RestorationOptions(Options):
    """How a scan is restored."""

    method: Literal["nlms-scd", "nlms-sc"] = option(
        "nlms-scd", "nlms-scd removes blur and noise. nlms-sc removes only noise, and needs no PSF."
    )
    sigma: Optional[float] = option(
        None,
        "The standard deviation of a Gaussian blur, in place of a measured PSF.",
        within=(0.1, MAX_SIGMA_PX),
        unit="pixels",
    )
    smoothing: float = option(
        1.0,
        "A factor on the smoothing that the noise calls for. Less is sharper and noisier.",
        within=(0.01, 100),
        advanced=True,
    )
    patch: int = option(
        5,
        "Side of the patches that NLMS-SC compares.",
        within=(3, 15),
        unit="pixels",
        advanced=True,
    )
    search: int = option(
        11,
        "Side of the window that NLMS-SC averages.",
        within=(3, 31),
        unit="pixels",
        advanced=True,
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        for name in ("patch", "search"):
            if getattr(self, name) % 2 == 0:
                problems.add(f"{flag(name)} must be odd, not {getattr(self, name)}.")


@dataclass(frozen=True)
class BlurOptions(RestorationOptions):
    """`RestorationOptions`, with the files that `psf` wrote."""

    psf: Optional[Path] = option(None, "A file from emrestore psf.")
    noise: Optional[Path] = option(
        None,
        "Take the noise from this file of emrestore psf, which was measured with the very same "
        "settings of the microscope. By default it is measured on each image.",
        advanced=True,
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        given = (self.psf is not None) + (self.sigma is not None)
        if self.method == "nlms-scd" and given != 1:
            problems.add("Give either --psf or --sigma, unless --method is nlms-sc.")
        if self.method == "nlms-sc" and given:
            problems.add("--method nlms-sc leaves the blur, so it takes no --psf or --sigma.")


@dataclass(frozen=True)
class DeconvolveOptions(
    BatchOptions,
    PredictionOptions,
    DeviceOptions,
    ImageResultOptions,
    BlurOptions,
    OutputOptions,
    InputOptions,
):
    """Remove the blur and the noise of SEM images and stacks."""

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if not self.input:
            problems.add("--input is required.")


@dataclass(frozen=True)
class SemSceneOptions(ImageResultOptions):
    """A simulated SEM."""

    cross: bool = option(False, "SEM: scan a target of milled crosses, in place of a cell.")
    input: Tuple[Path, ...] = option((), "SEM: scan these clean images, in place of a cell.")
    sigma: float = option(
        1.5,
        "SEM: the blur, the pixel's aperture included.",
        within=(0, MAX_SIGMA_PX),
        unit="pixels",
    )
    airy: bool = option(False, "SEM: blur by an Airy disk that is as wide at half its height.")
    astigmatism: float = option(1.0, "SEM: the blur's long axis over its short.", within=(1, 4))
    astigmatism_deg: float = option(0.0, "SEM: the long axis, from x to y.", within=(-180, 180))
    noise_sigma: float = option(5.0, "SEM: the noise at a level of zero.", within=(0, 1e9))
    noise_alpha: float = option(0.5, "SEM: the variance that each level adds.", within=(0, 1e9))
    noise_correlation: float = option(
        0.3, "SEM: the correlation of neighbours along the scan line.", within=(-0.9, 0.9)
    )
    size: Tuple[int, int] = option(
        (512, 512), "With --cross: size in y and x.", within=(64, 2048), unit="pixels"
    )
    angles_deg: Tuple[float, ...] = option(
        (10.0, 40.0, 70.0),
        "With --cross: rotations, which the crosses take in turn.",
        within=(-360, 360),
    )
    texture: float = option(
        0.1, "With --cross: roughness of a third of the sample, over the contrast.", within=(0, 1)
    )
    scans: int = option(
        1, "With --cross: repeated scans, which drift by a few pixels.", within=(1, MAX_SCANS)
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.cross and self.input:
            problems.add("Give either --cross or --input.")
        if not self.angles_deg:
            problems.add("--angles-deg needs at least one angle.")
        if self.cross and self.sigma < 0.3:
            problems.add("With --cross, --sigma is at least 0.3: the pixel's own aperture.")
        if not (self.cross or self.input):
            for name in SemSceneOptions.types():
                if getattr(self, name) != getattr(SemSceneOptions, name):
                    problems.add(f"{flag(name)} is for SEM scenes. Add --cross or --input.")
