"""The pictures that go with a segmentation and with its score."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from emrestore.contract import overlays
from emrestore.contract.plots import contrast_limits, plot_curve
from emrestore.contract.positions import Positions
from emrestore.contract.volumes import Box, Shape, Volume
from emrestore.quality.pictures import png_of

_MOST_SIDE = 1024
_VERDICTS = {"missed": overlays.MISSED, "found": overlays.HIT, "false": overlays.FALSE}


def segmentation_png(
    name: str,
    stack: Volume,
    mask: Volume,
    particles: Positions,
    figures: Mapping[str, Any],
    curve: Sequence[Any],
    origin: str,
) -> bytes:
    """Draw a plane with its mask and its particles, and the loss curve."""
    figure = Figure(figsize=(11, 6))
    figure.suptitle(f"{name}\n{figures['summary']}", fontsize=11, parse_math=False)
    picture, loss = (
        figure.add_axes((0.02, 0.03, 0.6, 0.82)),
        figure.add_axes((0.7, 0.25, 0.28, 0.45)),
    )
    box = _show(picture, stack, stack.shape, particles, origin)
    labels = list(map(int, figures["classes"]))
    _lay(picture, overlays.tinted(mask[box][0], labels), stack.shape, origin)
    for index, label in enumerate(labels):
        own = particles[particles.labels == label]
        ring = overlays.rings(own, 0, box[0].start, figures["axes"] == 3)
        picture.plot(*ring, color=overlays.class_colour(index), linewidth=0.8)
    plot_curve(loss, curve)
    return png_of(figure, dpi=110)


def comparison_png(
    name: str,
    figures: Mapping[str, Any],
    stack: Volume | None,
    verdicts: Mapping[str, Positions],
    masks: tuple[Volume, Volume] | None,
    origin: str,
) -> bytes:
    """Draw the thesis's figure 2.9: what was found, missed and false, and the curves.

    `masks` are the true one and the found one. Without them the particles are drawn.
    """
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    lines = [line.replace(", as objects", "\nas objects") for line in overlays.class_lines(figures)]
    figure.suptitle("\n".join([name, *lines[:4]]), fontsize=10, parse_math=False)
    picture, curves = figure.subplots(1, 2, width_ratios=(3, 2))
    everything = Positions.joined(list(verdicts.values()))
    shape = figures["shape"] or tuple(everything.points.max(axis=0, initial=1).astype(int) + 2)
    box = _show(picture, stack, shape, everything, origin)
    if masks:
        true, found = (mask[box][0] for mask in masks)
        labels, colours = list(map(int, figures["classes"])), np.zeros((*true.shape, 4))
        is_known = (true != 0) | figures["zero_background"]
        colours[np.isin(found, labels) & is_known] = to_rgba(overlays.FALSE, 0.6)
        colours[np.isin(true, labels)] = to_rgba(overlays.MISSED, 0.6)
        colours[np.isin(true, labels) & (true == found)] = to_rgba(overlays.HIT, 0.6)
        _lay(picture, colours, shape, origin)
    for verdict, points in {} if masks else verdicts.items():
        ring = overlays.rings(points, 0, box[0].start, figures["axes"] == 3)
        picture.plot(*ring, color=_VERDICTS[verdict], linewidth=1.4)
    keys = [Patch(color=colour, label=verdict) for verdict, colour in _VERDICTS.items()]
    picture.legend(
        handles=keys, ncols=3, frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0)
    )
    overlays.plot_precision_recall(curves, figures)
    return png_of(figure, dpi=110)


def _show(axes: Any, stack: Volume | None, shape: Shape, points: Positions, origin: str) -> Box:
    """Show the plane that cuts the middle one of some points."""
    depths = np.sort(points.points[:, 0])
    z = (
        int(np.clip(round(depths[len(depths) // 2]), 0, shape[0] - 1))
        if len(points)
        else shape[0] // 2
    )
    step = -(-max(shape[1:]) // _MOST_SIDE)
    box = (slice(z, z + 1), *(slice(0, size, step) for size in shape[1:]))
    if stack is not None:
        plane = np.asarray(stack[box][0], np.float32)
        _lay(axes, plane, shape, origin, cmap="gray", clim=contrast_limits(plane))
    rows = (-0.5, shape[1] - 0.5)[:: 1 if origin == "lower" else -1]
    axes.set(xlim=(-0.5, shape[2] - 0.5), ylim=rows, xticks=[], yticks=[], aspect="equal")
    axes.set_title(f"z = {z}" * (shape[0] > 1), fontsize=10)
    return box


def _lay(axes: Any, image: Any, shape: Shape, origin: str, **style: Any) -> None:
    rows = (-0.5, shape[1] - 0.5)[:: 1 if origin == "lower" else -1]
    axes.imshow(image, origin=origin, extent=(-0.5, shape[2] - 0.5, *rows), **style)
