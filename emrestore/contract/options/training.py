"""The options of training."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import (
    Options,
    option,
)
from emrestore.contract.options.images import ImageResultOptions


@dataclass(frozen=True)
class CheckOptions(Options):
    """The checks that a user may overrule."""

    voxel_size_angstrom: Optional[float] = option(
        None,
        "The tomograms' voxel size, if their headers lack it or are wrong. It is stored in a new "
        "model and compared with a given one's. Results keep their input's header.",
        within=(0.01, 1e6),
        unit="Å",
        advanced=True,
    )
    allow_other_voxel_size: bool = option(
        False,
        "Go on although voxel sizes differ by more than 15%, among the tomograms or from the "
        "model's. A model knows the sizes of things in voxels, so it does worse at another scale.",
        advanced=True,
    )
    trust_halves: bool = option(
        False,
        "Go on although the halves, or a scan and its target, seem not to match or to share their "
        "noise.",
        advanced=True,
    )


@dataclass(frozen=True)
class TrainingOptions(Options):
    """How a denoiser is trained."""

    preset: Literal["default", "cryocare", "paper"] = option(
        "default",
        "default is emrestore's own network and recipe. The published ones take far longer: "
        "cryocare and paper both name that of the method in use. Fine-tuning keeps the preset of "
        "the model that it starts from.",
    )
    train_seconds: Optional[float] = option(
        None,
        "Train for this long. With neither a time nor steps, the length follows from the data "
        "and the device.",
        within=(0.1, 1e7),
        unit="s",
        label="Training time",
    )
    steps: Optional[int] = option(
        None,
        "Train for this many steps, which repeats exactly on the CPU. If a time is given too, "
        "training ends with whichever runs out first.",
        within=(1, 1e8),
        advanced=True,
        label="Training steps",
    )
    patch: Optional[int] = option(
        None,
        "Side of a training patch. It shrinks along axes that are thinner.",
        within=(8, 256),
        unit="voxels",
        advanced=True,
        label="Patch size",
    )
    batch: Optional[int] = option(
        None, "Patches in a training step.", within=(1, 256), advanced=True, label="Batch size"
    )
    seed: int = option(
        0, "Seed of the first weights and of the patches.", within=(0, 2**32 - 1), advanced=True
    )


@dataclass(frozen=True)
class StartOptions(Options):
    """Where the default denoiser of half tomograms starts."""

    from_scratch: bool = option(
        False,
        "Start the default denoiser of half tomograms from random weights, and not from those "
        "that were pretrained on simulated cells. It then needs several times as long.",
        advanced=True,
    )


@dataclass(frozen=True)
class MaskingOptions(Options):
    """How Noise2Void hides pixels."""

    masking: Literal["auto", "ups", "g", "gf", "gps", "median"] = option(
        "auto",
        "auto also uses each pixel's own value, through a fitted noise model. The others are plain "
        "Noise2Void, and replace a pixel by a random neighbour (ups), itself plus noise (g), a "
        "draw from a Gaussian fitted around it (gf), a neighbour at a Gaussian distance (gps) or "
        "the median around it. With the paper preset, auto is ups.",
        advanced=True,
    )
    masking_radius: int = option(
        2,
        "Radius of the window of ups, gf and median. For g it is the noise, in standard "
        "deviations of the image.",
        within=(1, 25),
        advanced=True,
    )
    blind_spot: Literal["auto", "pixel", "row", "column", "cross", "box"] = option(
        "auto",
        "What is hidden with each pixel, as in structN2V. auto covers the noise's measured "
        "correlation, but in plain Noise2Void it is the pixel alone.",
        advanced=True,
    )
    blind_radius: int = option(
        2,
        "How far a row, column, cross or box reaches from its centre.",
        within=(1, 7),
        unit="pixels",
        advanced=True,
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.masking_radius != MaskingOptions.masking_radius and self.masking in ("auto", "gps"):
            problems.add("--masking-radius needs --masking ups, g, gf or median.")
        if self.blind_radius != MaskingOptions.blind_radius and self.blind_spot in (
            "auto",
            "pixel",
        ):
            problems.add("--blind-radius needs --blind-spot row, column, cross or box.")


@dataclass(frozen=True)
class ImageMethodOptions(ImageResultOptions, MaskingOptions):
    """The options of Noise2Void and CARE."""

    target: Tuple[Path, ...] = option(
        (),
        "Slow scans of the --input fields, paired with them by name, to train CARE. Repeated "
        "scans of one field are averaged.",
    )
    method: Literal["auto", "noise2void", "neighbours"] = option(
        "auto",
        "How to learn from --input alone. auto is Noise2Void for images and volumes, and "
        "reconstructs a tilt series. noise2void denoises its projections instead, and neighbours "
        "does so by cryoCARE on neighbouring tilts.",
    )
