"""The options of `segment` and `filter`."""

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
from emrestore.contract.options.training import TrainingOptions


@dataclass(frozen=True)
class LabelOptions(Options):
    """What labels mean."""

    radius: Optional[float] = option(
        None,
        "The radius of particles that are given as positions. By default it is the size of an "
        "IMOD model's spheres.",
        within=(1, 200),
        unit="voxels",
    )
    zero_background: bool = option(
        False,
        "Masks have 0 for the background, as binary masks do, and nothing is unlabelled.",
        label="0 is the background",
    )
    positions_pixel_angstrom: Optional[float] = option(
        None,
        "The pixel size of a STAR file's rlnCoordinateX, Y and Z, if it is not the input's.",
        within=(0.01, 1e6),
        unit="Å",
        advanced=True,
        label="Pixel size of the positions",
    )


@dataclass(frozen=True)
class HoldOutOptions(Options):
    """How a segmentation model is checked."""

    hold_out: float = option(
        0.15,
        "The share of each class that is not trained on, but checks the model. 0 trains on all.",
        within=(0, 0.5),
        advanced=True,
    )
    allow_other_voxel_size: bool = option(
        False,
        "Go on although voxel sizes differ by more than 15%, among the inputs or from the model's.",
        advanced=True,
    )


@dataclass(frozen=True)
class DetectionOptions(Options):
    """How particles are found in the network's probabilities."""

    min_size: Optional[int] = option(
        None,
        "The smallest component that counts as a particle. By default it is a third of a "
        "particle's core or, if the labels were masks, 27 voxels or 9 pixels.",
        within=(1, 1e12),
        unit="voxels",
        label="Smallest particle",
    )
    threshold: Optional[float] = option(
        None,
        "The probability above which a voxel is part of a particle. By default it is Otsu's, but "
        "at least 0.2.",
        within=(0.01, 0.99),
        advanced=True,
    )


@dataclass(frozen=True)
class SegmentArrayOptions(
    PredictionOptions,
    DeviceOptions,
    HoldOutOptions,
    TrainingOptions,
    DetectionOptions,
    LabelOptions,
):
    """The options of `segment` that do not concern files."""


@dataclass(frozen=True)
class LabelFileOptions(Options):
    """What `segment` learns from."""

    labels: Tuple[Path, ...] = option(
        (),
        "Masks or positions, paired with the inputs by name. A mask has 0 for unlabelled, 1 for "
        "the background, and 2 and up for classes. Positions are STAR files or IMOD models. "
        "Pick every particle of one region, since the box that holds the picks is background.",
    )
    model: Optional[Path] = option(
        None, "Apply this model instead of training. With --labels, fine-tune it first."
    )
    train_only: bool = option(False, "Write only the model.")


@dataclass(frozen=True)
class SegmentOptions(
    BatchOptions, ImageOptions, SegmentArrayOptions, OutputOptions, LabelFileOptions, InputOptions
):
    """Learn from a few labels, and give masks and the positions of particles."""

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if not self.input:
            problems.add("--input is required.")
        if not self.labels and (self.train_only or self.model is None):
            problems.add("Give --labels to learn from, or a --model to apply.")


@dataclass(frozen=True)
class FilterSettings(Options):
    """A classical filter."""

    method: Literal["nad", "gaussian", "median"] = option(
        "nad", "nad is non-linear anisotropic diffusion, which smooths along edges and not across."
    )
    sigma: float = option(
        1.0,
        "The Gaussian's standard deviation. For nad it is that of the smoothing by which edges "
        "are found.",
        within=(0.1, 50),
        unit="voxels",
    )
    size: int = option(3, "The side of the median's window. It is odd.", within=(3, 15))
    iterations: int = option(10, "Steps of nad. More are smoother.", within=(1, 100))
    edge: float = option(
        1.0,
        "The gradient that nad takes for an edge, as a multiple of the input's median gradient. "
        "Less keeps more detail.",
        within=(0.01, 100),
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        for name, methods in FILTER_USERS.items():
            if self.method not in methods and getattr(self, name) != getattr(FilterSettings, name):
                problems.add(f"{flag(name)} is for --method {' or '.join(methods)}.")
        if self.size % 2 == 0:
            problems.add(f"--size must be odd, not {self.size}. An even window shifts the image.")
        if self.method == "nad" and self.sigma > 3:
            problems.add(f"--sigma must be at most 3 for nad, not {self.sigma:g}.")


#: The methods that each setting is for.
FILTER_USERS = {
    "sigma": ("gaussian", "nad"),
    "size": ("median",),
    "iterations": ("nad",),
    "edge": ("nad",),
}


@dataclass(frozen=True)
class FilterArrayOptions(PredictionOptions, DeviceOptions, FilterSettings):
    """The options of `filter` that do not concern files."""


@dataclass(frozen=True)
class FilterOptions(
    BatchOptions, ImageResultOptions, FilterArrayOptions, OutputOptions, InputOptions
):
    """Apply a classical filter: anisotropic diffusion, a Gaussian or a median."""

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if not self.input:
            problems.add("--input is required.")
