"""Segmenting and filtering from Python, on `(y, x)` and `(z, y, x)` arrays."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.commands.arrays import Array, ModelSource, load_model
from emrestore.commands.filter import pieces
from emrestore.commands.scenes import named_stack
from emrestore.commands.segment_session import Segmented, segment_stack, train_segmenter
from emrestore.contract.errors import UserError
from emrestore.contract.options.segmentation import FilterArrayOptions, SegmentArrayOptions
from emrestore.contract.positions import Positions
from emrestore.learning.labels import Labelled, Mask, stored_classes, survey_labels


def segment_image(
    image: Array,
    labels: Array | None = None,
    *,
    positions: Array | None = None,
    volume: bool = False,
    model: ModelSource | None = None,
    voxel_size_angstrom: float | None = None,
    **options: Any,
) -> Segmented:
    """Learn from a mask of `labels`, or from `positions` and a `radius`, and segment.

    Positions are rows of indices, in the order of the image's axes. A stack is taken plane by
    plane unless `volume` is set. A `model` alone is applied, and with labels it is fine-tuned.
    """
    settings, stack = SegmentArrayOptions.from_mapping(options), named_stack(image, "image").stack
    ready = None if model is None else load_model(model)
    known = stored_classes(ready.info.classes) if ready else None
    axes = ready.network.axes if ready else 3 if volume and stack.shape[0] > 1 else 2
    if labels is not None and positions is not None:
        raise UserError("Give labels or positions, and not both.")
    training: dict[str, Any] = {}
    if labels is not None or positions is not None:
        given: Mask | Positions
        if positions is None:
            name, given = "labels", Mask(named_stack(labels, "labels").stack, "labels")
        else:
            name, given = "positions", _positions(positions, np.ndim(image), settings.radius)
        inputs = [Labelled(stack, given, "image", name)]
        classes, examples = survey_labels(inputs, axes, settings.zero_background, known)
        sizes = {"image": voxel_size_angstrom}
        ready, training = train_segmenter(examples, classes, axes, sizes, settings, ready, None)
    if ready is None:
        raise UserError("Give labels or positions to learn from, or a model to apply.")
    new_bytes = partial(np.empty, dtype=np.uint8)
    found = segment_stack(stack, "image", voxel_size_angstrom, ready, settings, new_bytes)
    figures = found.figures | {"training": training}
    return replace(found, mask=found.mask.reshape(np.shape(image)), figures=figures)


def _positions(given: Any, axes: int, radius: float | None) -> Positions:
    points = np.asarray(given)
    if points.ndim != 2 or points.shape[1] != axes or points.dtype.kind not in "iuf":
        raise UserError(f"positions must be numbers of shape (n, {axes}), not {points.shape}.")
    return Positions.at(np.pad(points, ((0, 0), (3 - axes, 0))), radii=radius or np.nan)


def filter_image(image: Array, *, volume: bool = False, **options: Any) -> NDArray[np.float32]:
    """Apply a classical filter. A stack is taken plane by plane unless `volume` is set."""
    settings, stack = FilterArrayOptions.from_mapping(options), named_stack(image, "image").stack
    result = np.empty(stack.shape, np.float32)
    for box, values in pieces(stack, "image", 3 if volume and stack.shape[0] > 1 else 2, settings):
        result[box] = values
    return result.reshape(np.shape(image))
