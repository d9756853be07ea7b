"""Training a segmentation model and applying it, for files and arrays alike."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.commands.progress import Meter, log
from emrestore.commands.session import SessionFiles, run_training, training_figures
from emrestore.contract.checks import check_voxel_sizes, sizes_agree
from emrestore.contract.errors import UserError
from emrestore.contract.options.segmentation import SegmentArrayOptions
from emrestore.contract.options.training import CheckOptions, TrainingOptions
from emrestore.contract.overlays import held_out_text
from emrestore.contract.positions import Positions, ball_voxels
from emrestore.contract.volumes import Box, Shape, Volume, box_shape
from emrestore.learning.devices import choose_device, describe_device
from emrestore.learning.labels import Classes, Example, choose_cut
from emrestore.learning.methods.segmentation import Segmentation
from emrestore.learning.model import Model
from emrestore.learning.segmenting import CERTAIN, Segmenter, Standardised, otsu_level
from emrestore.quality.components import find_components
from emrestore.quality.overlap import overlap_figures

# Data whose roughness differs by this factor from the training data's were treated otherwise.
_OTHER_ROUGHNESS = 1.3
# Pure noise stays within this skewness, in all but tiny volumes.
_CLEAR_SKEW = 0.08
# A mask has about a particle's volume for each detection, and not this many.
_MOST_ROOM = 4
# Below this, a class is found little more often where it is than where it is not.
_LEAST_LEAD = 0.3


def train_segmenter(
    examples: Sequence[Example],
    classes: Classes,
    axes: int,
    voxel_sizes: Mapping[str, float | None],
    options: SegmentArrayOptions,
    start: Model | None,
    files: SessionFiles | None,
) -> tuple[Model, dict[str, Any]]:
    """Train, and check the model on held-out labels. Gives it, and the figures for its record."""
    device, cut = choose_device(options.device), choose_cut(examples, options.hold_out)
    method = Segmentation(
        examples, classes, axes, cut, options.only(TrainingOptions), device, start
    )
    log.info(
        "Training in %dD on %s, with %s.", axes, describe_device(device), _counts(examples, classes)
    )
    trainer = run_training(method, method.budget(), device, files)
    known = [size for size in voxel_sizes.values() if size]
    model = method.model(trainer.curve, statistics.median(known) if sizes_agree(known) else None)
    held_out, notes = {}, []
    if cut:
        segmenter = Segmenter(model, device, options.tile_memory_gb)
        confusion = segmenter.held_out_confusion(examples, cut)
        for index, number in enumerate(classes.numbers):
            true = confusion[index].sum()
            if index and true:
                held_out[str(number)] = scores = overlap_figures(confusion, index)
                false = confusion[:, index].sum() - confusion[index, index]
                if scores["recall"] - false / (confusion.sum() - true) < _LEAST_LEAD:
                    notes.append(
                        f"The model hardly finds class {number} where it was not trained. Check "
                        "that the labels lie on their objects, or label more, or train longer."
                    )
    elif options.hold_out:
        notes.append("The labels are too few to hold some out, so the model is unchecked.")
    figures = training_figures(model, trainer) | {"images": len(examples), "notes": notes}
    figures["held_out"] = held_out
    figures["summary"] = held_out_text(figures)
    log.info("Trained %d steps in %.0f s. %s", trainer.step, trainer.seconds, figures["summary"])
    for note in notes:
        log.warning("%s", note)
    return model, figures


def _counts(examples: Sequence[Example], classes: Classes) -> str:
    voxels = np.zeros(len(classes.numbers))
    for example in examples:
        for output, spots in example.spots.items():
            voxels[classes.owners[output]] += spots.weights.sum()
    names = ["background", *(f"class {number}" for number in classes.numbers[1:])]
    return "labelled voxels: " + ", ".join(f"{n} {v:,.0f}" for n, v in zip(names, voxels))


@dataclass(frozen=True)
class Segmented:
    """A mask, the particles, and the figures of a result record."""

    mask: Any
    particles: Positions
    #: The particles, and the components that the size filter has left out.
    candidates: Positions
    model: Model
    figures: dict[str, Any]


def segment_stack(
    stack: Volume,
    name: str,
    voxel_size_angstrom: float | None,
    model: Model,
    options: SegmentArrayOptions,
    new_bytes: Callable[[Shape], Any],
) -> Segmented:
    """Segment a stack, and detect its particles. `new_bytes` gives an array to fill."""
    device, shape = choose_device(options.device), tuple(stack.shape)
    segmenter, values = Segmenter(model, device, options.tile_memory_gb), Standardised(stack, name)
    classes, axes = segmenter.classes, segmenter.axes
    if axes == 3 and shape[0] == 1:
        raise UserError(f"--model is for volumes, and {name} is a single image.")
    sizes = {name: voxel_size_angstrom, "the model": model.info.voxel_size_angstrom}
    check_voxel_sizes(sizes, CheckOptions(allow_other_voxel_size=options.allow_other_voxel_size))
    background = 0 if options.zero_background else classes.numbers[0]
    numbers = np.array([background, *classes.numbers[1:]], np.uint8)
    mask, maps = new_bytes(shape), [new_bytes(shape) for _ in numbers[1:]]
    histograms, voxels, done = np.zeros((len(maps), CERTAIN + 1)), np.zeros(len(maps), int), 0
    with Meter(f"Segmenting {name} on {describe_device(device)}") as meter:
        for box, indices, chances in segmenter.pieces(values):
            mask[box] = numbers.take(indices)
            for index, own in enumerate(chances):
                maps[index][box] = own
                histograms[index] += np.bincount(own[own > 0], minlength=CERTAIN + 1)
                voxels[index] += np.count_nonzero(indices == index + 1)
            done += math.prod(box_shape(box))
            meter.update(done / math.prod(shape))
    histograms[:, 0] = math.prod(shape) - histograms.sum(axis=1)

    found, kept, by_class = [], [], dict[str, Any]()
    notes = _differences(values, model.info.classes or {})
    for index, number in enumerate(classes.numbers[1:]):
        level = int((options.threshold or 0) * CERTAIN) or otsu_level(histograms[index])
        own = find_components(partial(_above, maps[index], level), shape, axes, number)
        radii = np.full(len(own), classes.radii[index]) if classes.radii else own.radii
        own = replace(own, radii=radii, scores=own.scores / CERTAIN)
        least = options.min_size or classes.least_voxels(index + 1, axes)
        found.append(own[np.argsort(-own.sizes, kind="stable")])
        kept.append(found[-1][found[-1].sizes >= least])
        by_class[str(number)] = {
            "voxels": int(voxels[index]),
            "threshold": round(level / CERTAIN, 3),
            "min_size": least,
            "candidates": len(own),
            "particles": len(kept[-1]),
            "radius": float(np.median(kept[-1].radii)) if len(kept[-1]) else None,
        }
        room = voxels[index] / ball_voxels(classes.radii[index], axes) if classes.radii else 0
        if room > _MOST_ROOM * (len(kept[-1]) + 1):
            notes.append(
                f"The mask of class {number} has room for {room:.0f} particles, but "
                f"{len(kept[-1])} were detected. Train longer, or lower --min-size."
            )
    for note in notes:
        log.warning("%s: %s", name, note)
    summary = "; ".join(
        f"class {number}: {one['particles']} objects, {one['voxels'] / math.prod(shape):.1%} of it"
        for number, one in by_class.items()
    )
    figures = {"classes": by_class, "summary": summary, "notes": notes, "axes": axes}
    figures["from_positions"] = bool(classes.radii)
    figures |= {"shape": shape, "voxel_size_angstrom": voxel_size_angstrom}
    figures["device"] = describe_device(device)
    return Segmented(mask, Positions.joined(kept), Positions.joined(found), model, figures)


def _differences(values: Standardised, learnt: Mapping[str, Any]) -> list[str]:
    """Say how a stack differs from those that a model was trained on."""
    notes, ratio = [], values.roughness / learnt["roughness"]
    if not 1 / _OTHER_ROUGHNESS < ratio < _OTHER_ROUGHNESS:
        notes.append(
            f"It is {'noisier' if ratio > 1 else 'smoother'} than the data that the model learnt "
            "from, so the result may be poor. Restore both alike, or train on data like it."
        )
    low, high = sorted((values.skew, learnt["skew"]))
    if low < -_CLEAR_SKEW and high > _CLEAR_SKEW:
        notes.append(
            "Its contrast looks inverted, against the data that the model learnt from. If it is, "
            "the result is wrong: invert it, or train on data like it."
        )
    return notes


def _above(chances: Volume, level: int, box: Box) -> NDArray[np.uint8]:
    values = chances[box]
    return np.asarray(values * (values > level))
