"""The options of `fit train`, `fit reconstruct` and `fit upsample`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import DeviceOptions, Options, OutputOptions, option
from emrestore.contract.options.batch import BatchOptions, ClusterOptions
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.options.tomography import GeometryOptions, SeriesOptions
from emrestore.contract.options.training import TrainingOptions


@dataclass(frozen=True)
class FitSettings(TrainingOptions):
    """How a Fourier Image Transformer is trained."""

    preset: Literal["default", "paper"] = option(
        "default", "default is emrestore's own network. paper is the thesis's, which needs a GPU."
    )
    super_resolution: bool = option(
        False, "Learn to add fine detail to images (FIT: SRes), instead of to reconstruct."
    )
    specimen: Literal["auto", "object", "slab"] = option(
        "auto",
        "An object lies wholly in view, on a background of 0, as in CT. A slab goes on beyond the "
        "images, as in electron tomography. auto takes images for objects and volumes for slabs.",
    )
    noise: Optional[float] = option(
        None,
        "The most noise that is added to the projections, as a share of their standard deviation. "
        "The default is none for objects, and 1.5 for slabs.",
        within=(0, 100),
    )
    variant: Literal["trec-fbp", "trec", "only-fbp", "only-conv"] = option(
        "trec-fbp",
        "trec-fbp encodes the sinogram and corrects the back-projection. trec is not given the "
        "back-projection, only-fbp has no encoder, and only-conv has no transformer.",
        advanced=True,
    )
    coarse_to_fine: Literal["auto", "yes", "no"] = option(
        "auto",
        "Begin training on the inner rings. auto does so for the paper preset.",
        advanced=True,
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        for_tomograms = (
            self.noise is not None or self.specimen != "auto" or self.variant != "trec-fbp"
        )
        if self.super_resolution and for_tomograms:
            problems.add("--noise, --specimen and --variant are not for --super-resolution.")


@dataclass(frozen=True)
class ReferenceOptions(Options):
    """What FIT learns from."""

    input: Tuple[Path, ...] = option(
        (),
        "Reference images, stacks or volumes: files, folders or patterns. Without any, the "
        "references are simulated cells.",
    )
    kind: Literal["auto", "images", "volume"] = option(
        "auto",
        "Whether a 3D file is a stack of images, or a volume whose slices across y are taken. auto "
        "takes an MRC file for a volume unless its header marks a stack.",
    )
    angles: Optional[Path] = option(None, "The tilt angles to learn for, as a .tlt file.")


@dataclass(frozen=True)
class FitTrainOptions(
    ClusterOptions, DeviceOptions, ImageOptions, FitSettings, OutputOptions, ReferenceOptions
):
    """Train a Fourier Image Transformer, to reconstruct or to add fine detail."""

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.super_resolution and (self.angles or not self.input):
            problems.add("--super-resolution needs reference images as --input, and no --angles.")
        if not (self.super_resolution or self.angles):
            problems.add("--angles is required, unless there is --super-resolution.")


@dataclass(frozen=True)
class FitModelOptions(Options):
    """A trained Fourier Image Transformer."""

    model: Optional[Path] = option(None, "Required. A model from fit train.")
    allow_other_voxel_size: bool = option(
        False, "Go on although the result's voxel size is over 15% from the model's.", advanced=True
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.model is None:
            problems.add("--model is required.")


@dataclass(frozen=True)
class FitReconstructOptions(
    BatchOptions, DeviceOptions, GeometryOptions, FitModelOptions, OutputOptions, SeriesOptions
):
    """Reconstruct tomograms with a Fourier Image Transformer."""


@dataclass(frozen=True)
class UpsamplingOptions(Options):
    """How much detail is added."""

    factor: int = option(3, "How many times finer the result's pixels are.", within=(1, 5))
    rings: Optional[int] = option(
        None,
        "Keep only so many Fourier rings of each window, and infer the rest. The default keeps all "
        "that the input has.",
        within=(3, 200),
        advanced=True,
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.factor == 1 and self.rings is None:
            problems.add("With --factor 1, give the --rings to keep.")


@dataclass(frozen=True)
class FitUpsampleOptions(
    BatchOptions, DeviceOptions, ImageOptions, UpsamplingOptions, FitModelOptions, OutputOptions
):
    """Enlarge images, with fine detail that a Fourier Image Transformer infers."""

    input: Tuple[Path, ...] = option((), "Required. Images or stacks: files, folders or patterns.")

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if not self.input:
            problems.add("--input is required.")
