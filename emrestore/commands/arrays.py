"""Training and denoising from Python, on `(z, y, x)` arrays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from emrestore.commands import inputs
from emrestore.commands.imaging import ctf_of
from emrestore.commands.restoring import prepare
from emrestore.commands.session import train_model
from emrestore.contract.errors import UserError
from emrestore.contract.imaging import Imaging
from emrestore.contract.options.base import DeviceOptions, PredictionOptions, option
from emrestore.contract.options.training import CheckOptions, StartOptions, TrainingOptions
from emrestore.contract.options.wedge import CtfOptions, WedgeOptions
from emrestore.io.models import write_model
from emrestore.learning.model import Model

Array = NDArray[Any]
ModelSource = Model | str | os.PathLike[str]


@dataclass(frozen=True)
class ArrayOptions(PredictionOptions, CheckOptions, DeviceOptions, StartOptions, TrainingOptions):
    """The options that do not concern files."""


@dataclass(frozen=True)
class _DenoisingOptions(CtfOptions, ArrayOptions):
    pass


@dataclass(frozen=True)
class _FillingOptions(WedgeOptions, _DenoisingOptions):
    preset: Literal["default"] = option("default", "There is only one.")


@dataclass(frozen=True)
class Denoised:
    """A denoised volume, the model that made it, and the figures of a result record."""

    volume: NDArray[np.float32]
    model: Model
    figures: dict[str, Any]

    @property
    def image(self) -> NDArray[np.float32]:
        """`volume`, by the name that suits an image."""
        return self.volume


def train_arrays(
    even: Array | Sequence[Array],
    odd: Array | Sequence[Array],
    *,
    mask: Array | Sequence[Array | None] | None = None,
    model: ModelSource | None = None,
    **options: Any,
) -> Model:
    """Train on one pair of halves or on lists of them. A `model` is fine-tuned."""
    settings = ArrayOptions.from_mapping(options)
    evens, odds, masks = (x if isinstance(x, list | tuple) else [x] for x in (even, odd, mask))
    if mask is None:
        masks = [None] * len(evens)
    if not 0 < len(evens) == len(odds) == len(masks):
        raise UserError(
            f"There are {len(evens)} even halves, {len(odds)} odd and {len(masks)} masks."
        )
    halves = [
        _halves(arrays, f"[{index}]" * (len(evens) > 1), settings)
        for index, arrays in enumerate(zip(evens, odds, masks, strict=True))
    ]
    return train_model(halves, settings, None if model is None else load_model(model), None)[0]


def denoise_arrays(
    even: Array,
    odd: Array,
    *,
    mask: Array | None = None,
    model: ModelSource | None = None,
    fine_tune: bool = False,
    **options: Any,
) -> Denoised:
    """Train on two halves, unless `model` is given and `fine_tune` is not, and denoise them."""
    settings = _DenoisingOptions.from_mapping(options)
    return _restored(_halves((even, odd, mask), "", settings), model, fine_tune, settings)


def dewedge_arrays(
    even: Array,
    odd: Array,
    tilt_range: tuple[float, float],
    *,
    mask: Array | None = None,
    model: ModelSource | None = None,
    fine_tune: bool = False,
    **options: Any,
) -> Denoised:
    """Do as `denoise_arrays`, and fill the wedge outside the lowest and the highest tilt."""
    settings = _FillingOptions.from_mapping(options | {"tilt_range": tilt_range or ()})
    imaging = Imaging(settings.tilt_range, is_trusted=settings.trust_tilt_range)
    halves = replace(_halves((even, odd, mask), "", settings), imaging=imaging)
    return _restored(halves, model, fine_tune, settings)


def _restored(
    halves: inputs.Halves, source: ModelSource | None, fine_tune: bool, options: _DenoisingOptions
) -> Denoised:
    model, taught = None if source is None else load_model(source), halves
    if options.has_defocus:
        ctf = ctf_of(options, options.defocus_file, options.voxel_size_angstrom, "even")
        halves = replace(halves, imaging=replace(halves.imaging, ctf=ctf))
    if model is None or fine_tune:
        model = train_model([halves if options.ctf_is_in_loss else taught], options, model, None)[0]
    predictor, figures = prepare(replace(halves, mask=None), model, options)
    volume = np.empty(halves.shape, np.float32)
    for box, values in predictor.restore():
        volume[box] = values
    return Denoised(volume, model, figures())


def load_model(source: ModelSource) -> Model:
    """Read our `.safetensors` or cryoCARE's `.tar.gz`."""
    return source if isinstance(source, Model) else inputs.load_model(Path(source))


def save_model(model: Model, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write a model as `.safetensors`."""
    if Path(path).suffix != ".safetensors":
        raise UserError(f"A model's file name ends in .safetensors, which {path} does not.")
    if os.path.lexists(path) and not overwrite:
        raise UserError(f"{path} exists. Pass overwrite=True to replace it.")
    write_model(Path(path), model)


def _halves(arrays: Sequence[Any], suffix: str, options: CheckOptions) -> inputs.Halves:
    names = (f"even{suffix}", f"odd{suffix}", f"mask{suffix}")
    even, odd = np.asarray(arrays[0]), np.asarray(arrays[1])
    mask = None if arrays[2] is None else np.asarray(arrays[2])
    for array, name in zip((even, odd, mask), names, strict=True):
        if array is not None and (
            array.ndim != 3 or not array.size or array.dtype.kind not in "biuf"
        ):
            raise UserError(
                f"{name} must be a real (z, y, x) array, not {array.dtype} of shape {array.shape}."
            )
    return inputs.Halves(even, odd, mask, names, options.voxel_size_angstrom)
