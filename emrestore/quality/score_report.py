"""The picture that goes with a score."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from emrestore.contract.plots import contrast_limits
from emrestore.contract.score_plots import plot_correlation, score_text
from emrestore.contract.volumes import centred
from emrestore.quality.pictures import png_of
from emrestore.quality.scores import Comparison

_MOST_SIDE = 768


def score_png(name: str, pair: Comparison, figures: Mapping[str, Any], origin: str) -> bytes:
    """Draw the middle of the input, the reference and their difference, and the curve."""
    box = centred(pair.shape, (1, _MOST_SIDE, _MOST_SIDE))
    values, reference = (block[0] for block in pair.read(box))
    values = values * figures["scale"] + figures["offset"]
    low, high = contrast_limits(reference)
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    figure.suptitle(f"{name}\n{score_text(figures)}", fontsize=11, parse_math=False)
    panels = figure.subplot_mosaic([["Input", "Reference", "Difference"], ["curve"] * 3])
    shown = {"Input": values, "Reference": reference}
    shown["Difference"] = values - reference + (low + high) / 2
    for title, image in shown.items():
        style: dict[str, Any] = {"cmap": "gray", "vmin": low, "vmax": high, "origin": origin}
        panels[title].imshow(image, **style)
        panels[title].set(title=title, xticks=[], yticks=[])
    plot_correlation(panels["curve"], figures)
    return png_of(figure, dpi=110)
