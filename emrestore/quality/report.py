"""The report picture of one restored tomogram."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from emrestore.contract import plots
from emrestore.contract.volumes import Box, Volume, centred
from emrestore.quality.pictures import png_of

_PANEL_INCHES, _MAX_PIXELS = 5.6, 1200
_SPECTRUM_BOX = (256, 32, 256)
_CAUTION = (
    "Nothing was measured above and below the dashed lines.\n"
    "What the result shows there is inferred.\n"
    "Use it for viewing, picking and segmenting, never for averaging."
)


def report_png(
    name: str,
    halves: tuple[Volume, Volume],
    result: Volume,
    figures: Mapping[str, Any],
    curve: Sequence[Sequence[Any]],
) -> bytes:
    """Draw central slices before and after, the loss curve, and the SNR or the wedge's evidence."""
    depth, height, width = result.shape
    z, y, x = (size // 2 for size in result.shape)
    every, tilts = (
        slice(None, None, -(-max(result.shape) // _MAX_PIXELS)),
        figures.get("tilt_range_deg"),
    )
    cuts = {
        f"XY at z = {z}": ((slice(z, z + 1), every, every), height / width),
        f"XZ at y = {y}": ((every, slice(y, y + 1), every), depth / width),
    }
    if tilts:
        cuts[f"YZ at x = {x}"] = ((every, every, slice(x, x + 1)), depth / height)
    inches = [_PANEL_INCHES * min(1.2, max(0.15, aspect)) for _, aspect in cuts.values()]
    inches += [3.2] * bool(tilts) + [2.4]
    total = sum(inches) + 0.45 * len(inches) + 0.85
    figure = Figure(figsize=(2 * _PANEL_INCHES + 1.2, total), dpi=100)
    spacing = {"height_ratios": inches, "hspace": 0.45 / np.mean(inches), "wspace": 0.15}
    margins = {"left": 0.06, "right": 0.975, "bottom": 0.55 / total, "top": 1 - 0.75 / total}
    grid = figure.subplots(len(inches), 2, gridspec_kw=spacing | margins)
    summary = figures.get("summary") or plots.snr_text(figures)
    # A dollar sign in a name would start matplotlib's formula syntax.
    title = textwrap.fill(f"{name}: {summary}", 130)
    figure.suptitle(title, y=1 - 0.1 / total, parse_math=False)
    for row, (cut, (box, _)) in zip(grid, cuts.items(), strict=False):
        for axes, (label, values) in zip(row, _both(halves, result, box).items(), strict=True):
            image = values.squeeze(values.shape.index(1))
            low, high = plots.contrast_limits(image)
            axes.imshow(image, cmap="gray", vmin=low, vmax=high, origin="lower")
            axes.set(title=f"{label}, {cut}", xticks=[], yticks=[])
    plots.plot_curve(grid[-1, 0], curve)
    if tilts:
        _draw_spectra(grid[-2], halves, result, tilts)
    if "withheld" in figures:
        plots.plot_withheld(grid[-1, 1], figures["withheld"])
    elif tilts:
        grid[-1, 1].axis("off")
        grid[-1, 1].text(0.05, 0.5, _CAUTION, va="center", fontsize=11, linespacing=1.6)
    else:
        plots.plot_shells(grid[-1, 1], figures)
    return png_of(figure)


def _both(halves: tuple[Volume, Volume], result: Volume, box: Box) -> dict[str, NDArray[Any]]:
    before = np.mean([half[box] for half in halves], axis=0, dtype=np.float32)
    return {"Before": before, "After": result[box]}


def _draw_spectra(
    panels: Sequence[Any], halves: tuple[Volume, Volume], result: Volume, tilts: Sequence[float]
) -> None:
    """Show the mean spectrum of the central XZ slices, with the last views' planes."""
    box = centred(result.shape, _SPECTRUM_BOX)
    for axes, (label, values) in zip(panels, _both(halves, result, box).items(), strict=True):
        logs = plots.log_spectrum(values.swapaxes(0, 1))
        shown = axes.imshow(logs, cmap="gray", origin="lower", extent=(-0.5, 0.5) * 2)
        shown.set_clim(*np.percentile(logs, (10, 99.9)))
        for angle in np.deg2rad(tilts):
            style = {"color": "#e69f00", "linewidth": 0.6, "linestyle": "--"}
            axes.axline((0, 0), (0.1 * np.cos(angle), 0.1 * np.sin(angle)), **style)
        axes.set(title=f"{label}, log power in XZ", ylabel="Cycles a voxel", xticks=[])
