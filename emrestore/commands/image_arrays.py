"""Noise2Void, CARE and cryoCARE from Python, on images, stacks and single volumes as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emrestore.commands.arrays import Array, ArrayOptions, Denoised, ModelSource, load_model
from emrestore.commands.image_session import Restoration, train_on_scenes
from emrestore.commands.scenes import Pairing, Scene, named_stack
from emrestore.contract.errors import UserError
from emrestore.contract.options.training import MaskingOptions
from emrestore.learning.model import Model

Arrays = Array | Sequence[Array]


@dataclass(frozen=True)
class _Options(MaskingOptions, ArrayOptions):
    """The options that do not concern files."""


def train_images(
    images: Arrays,
    *,
    target: Arrays | None = None,
    odd: Arrays | None = None,
    neighbours: bool = False,
    volume: bool = False,
    model: ModelSource | None = None,
    **options: Any,
) -> Model:
    """Train on a `(y, x)` image, a `(z, y, x)` stack, or a list of them.

    Alone they train Noise2Void, in 3D if `volume` is set. A `target` for each trains CARE, and a
    stack of targets for one image holds repeated scans. `odd` halves, or `neighbours` in stacks
    that are in order of tilt, train cryoCARE.
    """
    settings = _Options.from_mapping(options)
    asked: dict[Pairing, bool] = {
        "targets": target is not None,
        "halves": odd is not None,
        "neighbours": neighbours,
    }
    pairings = [pairing for pairing, given in asked.items() if given]
    if len(pairings) + (volume or settings.only(MaskingOptions) != MaskingOptions()) > 1:
        raise UserError("Give only one of target, odd, neighbours and Noise2Void's options.")
    firsts, targets, odds = (
        x if isinstance(x, list | tuple) else [x] for x in (images, target, odd)
    )
    for name, given, partners in (("target", target, targets), ("odd", odd, odds)):
        if not firsts or (given is not None and len(partners) != len(firsts)):
            raise UserError(f"There are {len(firsts)} images, and {len(partners)} in {name}.")
    scenes = [
        _scene(
            image,
            None if target is None else targets[index],
            None if odd is None else odds[index],
            f"[{index}]" * (len(firsts) > 1),
            volume,
            settings,
        )
        for index, image in enumerate(firsts)
    ]
    start = None if model is None else load_model(model)
    return train_on_scenes(scenes, pairings[0] if pairings else "alone", settings, start, None)[0]


def denoise_image(
    image: Array,
    *,
    target: Array | None = None,
    odd: Array | None = None,
    neighbours: bool = False,
    volume: bool = False,
    model: ModelSource | None = None,
    fine_tune: bool = False,
    **options: Any,
) -> Denoised:
    """Train as `train_images` does, unless `model` is given and `fine_tune` is not, and denoise."""
    settings, image = _Options.from_mapping(options), np.asarray(image)
    if model is None or fine_tune:
        model = train_images(
            image,
            target=target,
            odd=odd,
            neighbours=neighbours,
            volume=volume,
            model=model,
            **options,
        )
    model = load_model(model)
    scene = _scene(image, None, odd, "", model.network.axes == 3, settings)
    restoration, result = (
        Restoration(scene, model, settings),
        np.empty(scene.stack.shape, np.float32),
    )
    for box, values in restoration.pieces():
        result[box] = values
    return Denoised(result.reshape(image.shape), model, restoration.figures)


def _scene(
    image: Any, target: Any, odd: Any, suffix: str, volume: bool, options: _Options
) -> Scene:
    first = named_stack(image, f"image{suffix}")
    return Scene(
        first.stack,
        first.name,
        is_volume=volume and first.stack.shape[0] > 1,
        pixel_size_angstrom=options.voxel_size_angstrom,
        odd=None if odd is None else named_stack(odd, f"odd{suffix}"),
        targets=() if target is None else (named_stack(target, f"target{suffix}"),),
    )
