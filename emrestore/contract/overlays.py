"""Masks, particles and their scores in words and plots, for the engine and Scipion's viewers."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from emrestore.contract.positions import Positions

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("e69f00", "56b4e9", "009e73", "f0e442", "cc79a7", "d55e00", "0072b2")
#: The colours of the thesis's figure 2.9.
MISSED, HIT, FALSE = "#b266ff", "#1fd5c6", "#ff8c1a"


def class_colour(index: int) -> tuple[float, float, float]:
    """Give the colour of the class at this place after the background."""
    red, green, blue = bytes.fromhex(_COLOURS[index % len(_COLOURS)])
    return red / 255, green / 255, blue / 255


def tinted(mask: NDArray[Any], labels: Sequence[int], opacity: float = 0.4) -> NDArray[np.uint8]:
    """Colour a mask's classes, as an image to lay over another."""
    table = np.zeros((256, 4))
    for index, label in enumerate(labels):
        table[label] = (*class_colour(index), opacity)
    return np.asarray((table * 255).astype(np.uint8)[np.asarray(mask, np.uint8)])


def rings(positions: Positions, axis: int, index: int, is_volume: bool) -> NDArray[np.float64]:
    """Give the circles in which a plane cuts the particles, as x and y of one broken line."""
    away = np.abs(positions.points[:, axis] - index)
    cut = away < (positions.radii if is_volume else 0.5)
    radii = np.sqrt(positions.radii[cut] ** 2 - away[cut] ** 2)
    turn = np.append(np.linspace(0, 2 * np.pi, 25), np.nan)
    rows, columns = np.delete(positions.points[cut], axis, axis=1).T
    x, y = (at[:, None] + np.outer(radii, f(turn)) for at, f in ((columns, np.cos), (rows, np.sin)))
    return np.array([x.ravel(), y.ravel()])


def share_text(value: float | None) -> str:
    """Write a figure between 0 and 1, which there may be nothing to count for."""
    return "undefined" if value is None else f"{value:.3f}"


def held_out_text(figures: Mapping[str, Any]) -> str:
    """Say how a model did on the labels that it was not trained on."""
    parts = [
        f"class {label} Dice {share_text(one['dice'])}, recall {share_text(one['recall'])}"
        for label, one in figures["held_out"].items()
    ]
    return f"On held-out labels: {'; '.join(parts)}." if parts else "No labels were held out."


def detection_text(figures: Mapping[str, Any]) -> str:
    """Put the score of one class's detections in one line."""
    text = (
        f"F1 {share_text(figures['f1'])} ({figures['hits']} found, {figures['missed']} missed, "
        f"{figures['false']} false)"
    )
    best = figures["best"]
    if best and best["f1"] > figures["f1"]:
        text += f", best F1 {best['f1']:.3f} at --min-size {best['min_size']}"
    return text


def class_lines(figures: Mapping[str, Any]) -> list[str]:
    """Put the score of a segmentation in a line for each class."""
    lines = []
    for label, one in figures["classes"].items():
        voxels, objects = one.get("voxels"), one["objects"]
        shares = voxels or objects
        parts = [f"{name} {share_text(shares[name])}" for name in ("precision", "recall")]
        if voxels:
            pixels, planes = voxels["mean_hausdorff_pixels"], voxels["planes_without_boundary"]
            distance = "undefined" if pixels is None else f"{pixels:.2f} px"
            distance += f" (without {planes} planes where it is not found)" * bool(planes)
            parts = [f"Dice {share_text(voxels['dice'])}", *parts]
            parts.append(f"mean Hausdorff distance {distance}")
        parts.append("as objects " * bool(voxels) + detection_text(objects))
        lines.append(f"class {label}: {', '.join(parts)}")
    return lines


def plot_precision_recall(axes: Any, figures: Mapping[str, Any]) -> None:
    """Plot each class's curve over the size threshold, with a pentagon at its best F1."""
    for index, (label, one) in enumerate(figures["classes"].items()):
        objects = one["objects"]
        best = objects["best"] or objects
        if best["precision"] is None or best["recall"] is None:
            continue
        name = f"class {label}: F1 {best['f1']:.3f}"
        if objects["curve"]:
            _, precisions, recalls = zip(*objects["curve"])
            axes.plot(recalls, precisions, color=class_colour(index))
            name += f" from {best['min_size']} voxels up"
        point = {"color": class_colour(index), "markersize": 11, "label": name}
        axes.plot(best["recall"], best["precision"], "p", **point)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.set_title("Objects, as the size threshold rises")
    if axes.lines:
        axes.legend(frameon=False, loc="lower left")
