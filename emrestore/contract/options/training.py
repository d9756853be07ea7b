"""The options of training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Optional

from emrestore.contract.options.base import (
    Options,
    option,
)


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
        "Go on although the halves seem to show different specimens, or to share their noise.",
        advanced=True,
    )


@dataclass(frozen=True)
class TrainingOptions(Options):
    """How a denoiser is trained."""

    preset: Literal["default", "cryocare"] = option(
        "default",
        "default is emrestore's own network and recipe. cryocare is the published one, which "
        "takes far longer. Fine-tuning keeps the preset of the model that it starts from.",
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
class ImageMethodOptions(Options):
    """The options of Noise2Void and CARE."""
