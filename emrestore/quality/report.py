"""The report picture of one denoised tomogram."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from emrestore.contract import plots
from emrestore.contract.volumes import Volume

_PANEL_INCHES, _MAX_PIXELS = 5.6, 1200


def report_png(
    name: str,
    halves: tuple[Volume, Volume],
    result: Volume,
    figures: Mapping[str, Any],
    curve: Sequence[Sequence[Any]],
) -> bytes:
    """Draw the central XY and XZ slices before and after, the loss curve and the SNR per shell."""
    depth, height, width = result.shape
    z, y, every = depth // 2, height // 2, slice(None, None, -(-max(result.shape) // _MAX_PIXELS))
    cuts = {
        f"XY at z = {z}": (slice(z, z + 1), every, every),
        f"XZ at y = {y}": (every, slice(y, y + 1), every),
    }
    inches = [_PANEL_INCHES * min(1.2, max(0.15, size / width)) for size in (height, depth)] + [2.4]
    total = sum(inches) + 2.2
    figure = Figure(figsize=(2 * _PANEL_INCHES + 1.2, total), dpi=100)
    spacing = {"height_ratios": inches, "hspace": 0.45 / np.mean(inches), "wspace": 0.11}
    margins = {"left": 0.06, "right": 0.975, "bottom": 0.55 / total, "top": 1 - 0.75 / total}
    grid = figure.subplots(3, 2, gridspec_kw=spacing | margins)
    # A dollar sign in a name would start matplotlib's formula syntax.
    figure.suptitle(f"{name}: {plots.snr_text(figures)}", y=1 - 0.15 / total, parse_math=False)
    for row, (title, box) in zip(grid, cuts.items(), strict=False):
        before = np.mean([half[box] for half in halves], axis=0, dtype=np.float32)
        for axes, label, image in zip(row, ("Before", "After"), (before, result[box]), strict=True):
            image = image.reshape(-1, image.shape[-1])
            low, high = plots.contrast_limits(image)
            axes.imshow(image, cmap="gray", vmin=low, vmax=high, origin="lower")
            axes.set(title=f"{label}, {title}", xticks=[], yticks=[])
    plots.plot_curve(grid[2, 0], curve)
    plots.plot_shells(grid[2, 1], figures)
    png = io.BytesIO()
    figure.savefig(png, format="png", pil_kwargs={"compress_level": 1})
    return png.getvalue()
