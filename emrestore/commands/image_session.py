"""Training on images or single volumes, and applying the model, for files and arrays alike."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from emrestore.commands.progress import Meter, log
from emrestore.commands.scenes import Pairing, Scene
from emrestore.commands.session import SessionFiles, run_training, training_figures
from emrestore.contract.checks import METHODS_FOR_HALVES, check_voxel_sizes, sizes_agree
from emrestore.contract.errors import UserError
from emrestore.contract.options.base import DeviceOptions, Options, PredictionOptions
from emrestore.contract.options.training import CheckOptions, MaskingOptions, TrainingOptions
from emrestore.contract.plots import noise_text
from emrestore.contract.volumes import Box, box_shape
from emrestore.learning import matching
from emrestore.learning.devices import choose_device, describe_device
from emrestore.learning.image_noise import measure_noise
from emrestore.learning.image_prediction import ImagePredictor
from emrestore.learning.methods.care import NoisyPairs, Supervised
from emrestore.learning.methods.images import ImageMethod, Setup, is_paper
from emrestore.learning.methods.noise2void import choose_noise2void
from emrestore.learning.model import Model
from emrestore.learning.planes import LEAST_MEASURED_SIDE, Array, Plane, planes_of
from emrestore.learning.windows import Source, cut_alone, sample_windows

_NOTHING_TO_LEARN = {
    "neighbours": "no two neighbouring tilts of {} register. Give the series in order of angle, "
    "or use --method noise2void.",
    "": "{} is constant, free of noise, or too small.",
}


def train_on_scenes(
    scenes: Sequence[Scene],
    pairing: Pairing,
    options: Options,
    start: Model | None,
    files: SessionFiles | None,
) -> tuple[Model, dict[str, Any]]:
    """Measure the images and train. Gives the model, and the figures for its record."""
    device, checks = choose_device(options.only(DeviceOptions).device), options.only(CheckOptions)
    training, axes = options.only(TrainingOptions), _training_axes(scenes, pairing, start)
    for scene in scenes if start else ():
        _check_model(scene, start, checks)
    paper = is_paper(training, start)
    with Meter("Measuring the images"):
        sources = [s for scene in scenes for s in _sources(scene, pairing, axes, paper, checks)]
        sample = sample_windows(sources, training.seed)
        if sample is None:
            cause = _NOTHING_TO_LEARN.get(pairing, _NOTHING_TO_LEARN[""]).format(scenes[0].name)
            raise UserError(f"There is nothing to train on: {cause}")
        noise = measure_noise([window[0] for window in sample.windows])
    setup, notes = Setup(sample, noise, training, device, start), list[str]()
    method: ImageMethod
    if pairing == "alone":
        method, notes = choose_noise2void(setup, options.only(MaskingOptions), scenes[0].name)
    else:
        method = (
            Supervised(setup) if pairing == "targets" else NoisyPairs(setup, pairing == "halves")
        )
    for note in notes:
        log.warning("%s", note)
    count = len(sources)
    log.info(
        "Training the %s preset on %s, with %d %s%s: %s.",
        *(method.options.preset, describe_device(device), count),
        *("volume" if axes == 3 else "image", "s" * (count > 1), method.description),
    )
    trainer = run_training(method, method.budget(), device, files)
    sizes = [scene.pixel_size_angstrom for scene in scenes if scene.pixel_size_angstrom]
    # A model that has seen several magnifications belongs to none.
    model = method.model(trainer.curve, statistics.median(sizes) if sizes_agree(sizes) else None)
    if pairing == "alone":
        stored = model.info.options | asdict(options.only(MaskingOptions))
        model = Model(model.network, replace(model.info, options=stored))
    figures = training_figures(model, trainer) | {"images": count, "notes": notes}
    log.info("Trained %d steps in %.0f s. %s", trainer.step, trainer.seconds, noise_text(figures))
    return model, figures


def _training_axes(scenes: Sequence[Scene], pairing: Pairing, start: Model | None) -> int:
    volumes = [scene for scene in scenes if scene.is_volume and pairing == "alone"]
    if start:
        if start.network.axes == 3 and pairing != "alone":
            raise UserError("--model is for volumes, and pairs train a model for images.")
        return start.network.axes
    if 0 < len(volumes) < len(scenes):
        other = next(scene for scene in scenes if not scene.is_volume)
        raise UserError(
            f"{volumes[0].name} is a volume but {other.name} is not. Train on them separately, or "
            "take everything plane by plane with --kind images."
        )
    return 3 if volumes else 2


def _sources(
    scene: Scene, pairing: Pairing, axes: int, paper: bool, checks: CheckOptions
) -> list[Source]:
    planes = planes_of(scene.stack, scene.name, axes)
    if scene.odd:
        pair = _checked_pair(scene, checks)
        # The published network sees one half at a time, so a half's noise sets its scale.
        seen = planes if paper else planes_of(pair.mean, scene.name, 2)
        return [Source(plane, partial(pair.cut, z)) for z, plane in enumerate(seen)]
    if pairing == "neighbours":
        ordered = [planes[z] for z in scene.order] if scene.order else planes
        cut = matching.cut_with_neighbour
        return [Source(a, partial(cut, a, b)) for a, b in itertools.pairwise(ordered)]
    if pairing == "targets":
        stacks = [planes_of(target.stack, target.name, 2) for target in scene.targets]
        # A stack of targets for one image holds repeats. Otherwise it goes plane by plane.
        repeats = [[t for stack in stacks for t in stack]] if len(planes) == 1 else zip(*stacks)
        return [
            Source(
                plane, partial(matching.cut_with_targets, plane, targets, trust=checks.trust_halves)
            )
            for plane, targets in zip(planes, repeats)
            if targets
        ]
    return [Source(plane, partial(cut_alone, plane)) for plane in planes]


def _checked_pair(scene: Scene, checks: CheckOptions) -> matching.ImagePair:
    assert scene.odd
    names = scene.name, scene.odd.name
    pair = matching.ImagePair(scene.stack, scene.odd.stack, names, checks.trust_halves)
    pair.check()
    return pair


def _check_model(scene: Scene, model: Model | None, checks: CheckOptions) -> None:
    assert model
    if model.info.method.startswith("fit-"):
        raise UserError("--model is a Fourier Image Transformer. Use it with emrestore fit.")
    if model.info.method == "segment":
        raise UserError("--model is for segmentation. Use it with emrestore segment.")
    if model.info.method in METHODS_FOR_HALVES:
        raise UserError(
            f"--model is for half tomograms, and cannot be used on {scene.name}. Give the halves "
            "as --even and --odd, or leave the model out."
        )
    if model.network.axes == 3 and (scene.odd or not scene.is_volume):
        raise UserError(
            f"--model is for single volumes, and {scene.name} is not taken as one. If it is one, "
            "give it as --input with --kind volume."
        )
    sizes = {scene.name: scene.pixel_size_angstrom, "the model": model.info.voxel_size_angstrom}
    check_voxel_sizes(sizes, checks)


class Restoration:
    """A model at work on one scene. `figures` is complete when `pieces` has run out."""

    def __init__(self, scene: Scene, model: Model, options: Options) -> None:
        checks, device = (
            options.only(CheckOptions),
            choose_device(options.only(DeviceOptions).device),
        )
        _check_model(scene, model, checks)
        self._scene, self._axes = scene, model.network.axes
        self._predictor = ImagePredictor(
            model, device, options.only(PredictionOptions).tile_memory_gb
        )
        self._stacks = [scene.stack]
        self._pair = _checked_pair(scene, checks) if scene.odd else None
        if pair := self._pair:
            apart = model.info.applied_to == "halves"
            self._stacks = [scene.stack, pair.odd] if apart else [pair.mean]
        self.figures: dict[str, Any] = {
            "method": model.info.method,
            "device": describe_device(device),
            "shape": scene.stack.shape,
            "voxel_size_angstrom": scene.pixel_size_angstrom,
            "notes": [],
        }

    def pieces(self) -> Iterator[tuple[Box, Array]]:
        """Yield the result in `(z, y, x)` boxes, plane after plane."""
        scene, done, planes, unknown = self._scene, 0, 0, 0
        views: tuple[Plane, ...]
        with Meter(f"Denoising {scene.name} on {self.figures['device']}") as meter:
            for views in zip(*(planes_of(s, scene.name, self._axes) for s in self._stacks)):
                planes, unknown = planes + 1, unknown + (not self._predictor.knows_noise(views[0]))
                for box, values in self._predictor.restore(views):
                    yield box, values
                    done += math.prod(box_shape(box))
                    meter.update(done / math.prod(scene.stack.shape))
        notes = self._pair.notes() if self._pair else []
        if min(scene.stack.shape[1:]) < LEAST_MEASURED_SIDE:
            notes.append(f"It is under {LEAST_MEASURED_SIDE} pixels a side, and was only copied.")
        if 2 * unknown > planes:
            notes.append(
                "Its noise is correlated otherwise than in the training images, so some may stay "
                "and look like structure. Train on images like it."
            )
        for note in notes:
            log.warning("%s: %s", scene.name, note)
        self.figures["notes"] += notes
