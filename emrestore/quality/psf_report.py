"""A measured PSF as the content of its file, and as a picture."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from emrestore.contract import plots, psf_plots
from emrestore.quality.pictures import png_of
from emrestore.sem.blur import AIRY_SIGMA
from emrestore.sem.edges import Edges
from emrestore.sem.psf import MeasuredPsf, by_direction
from emrestore.sem.registration import Image

_FWHM = math.sqrt(8 * math.log(2))
_FIRST_ZERO = 3.831706
_MOST_MISFIT = 0.015


def describe_psf(psf: MeasuredPsf, pixel_size_nm: float | None) -> dict[str, Any]:
    """Give the fields of a PSF file that concern the blur."""
    gaussian, airy, blur = psf.gaussian, psf.airy, psf.gaussian.blur
    places, levels = psf.profile
    stretch = AIRY_SIGMA / airy.sigma
    ellipse = {
        "major_sigma_px": blur.major,
        "minor_sigma_px": blur.minor,
        "angle_deg": blur.angle_deg,
    }
    return {
        "gaussian_sigma_px": gaussian.sigma,
        "uncertainty_px": gaussian.error,
        "gaussian_sigma_nm": pixel_size_nm and gaussian.sigma * pixel_size_nm,
        "fwhm_nm": pixel_size_nm and _FWHM * gaussian.sigma * pixel_size_nm,
        "elliptical": ellipse if blur.major > blur.minor else None,
        "gaussian_misfit": psf.fitted["gaussian"][1],
        "airy": {
            "stretch_per_px": stretch,
            "uncertainty_per_px": stretch * airy.error / airy.sigma,
            "first_zero_px": _FIRST_ZERO / stretch,
            "fwhm_px": _FWHM * airy.sigma,
            "misfit": psf.fitted["airy"][1],
        },
        "edges": len(psf.edges),
        "edges_dropped": len(psf.dropped),
        "on_target": psf.on_target,
        "notes": _notes(psf),
        "by_direction": [
            dict(zip(("angle_deg", "sigma_px", "uncertainty_px", "edges"), row, strict=True))
            for row in by_direction(psf)
        ],
        "profile": {
            "distance_px": places.tolist(),
            "edge": levels.tolist(),
            # Equation 3 is a running sum, which differences solve.
            "line_spread": (np.diff(levels) / np.diff(places)).tolist(),
            **{name: curve.tolist() for name, (curve, _) in psf.fitted.items()},
        },
    }


def _notes(psf: MeasuredPsf) -> list[str]:
    notes, misfit = [], min(miss for _, miss in psf.fitted.values())
    if not psf.on_target:
        notes.append(
            "The width is rough: these edges are outlines in a specimen, whose own shape counts as "
            "blur. Use it to compare scans of this field, or measure a target with sharp steps."
        )
    if psf.clipped:
        notes.append(
            f"{psf.clipped:.0%} of the pixels on one side of the edges are clipped, so the width "
            "may be too small. Scan with less contrast."
        )
    if misfit > _MOST_MISFIT:
        notes.append(
            f"Neither model follows the edge to within {misfit:.1%} of its height. Bright rims "
            "or sloping walls do that, and make the width less sure than its uncertainty says."
        )
    if psf.gaussian.sigma < 0.6:
        notes.append("The beam is finer than these pixels show. Measure at a higher magnification.")
    if psf.gaussian.directions == 1:
        notes.append("The edges are too few or too alike in direction to show any astigmatism.")
    if psf.gaussian.directions == 2:
        notes.append("The edges run in two directions, and show no astigmatism that lies between.")
    return notes


def psf_png(name: str, image: Image, psf: MeasuredPsf, fields: Mapping[str, Any]) -> bytes:
    """Draw the edges that were used and dropped, and the fits."""
    figure = Figure(figsize=(15, 7.5), dpi=100)
    margins = {"left": 0.02, "right": 0.985, "bottom": 0.08, "top": 0.88, "hspace": 0.35}
    layout: Any = [["image", "edge", "line"], ["image", "direction", "noise"]]
    panels = figure.subplot_mosaic(
        layout,
        width_ratios=(2.2, 1, 1),
        gridspec_kw=margins | {"wspace": 0.2},
    )
    figure.suptitle(f"{name}: {psf_plots.blur_text(fields)}", parse_math=False)
    axes, every = panels.pop("image"), 1 + max(image.shape) // 1200
    shown, (height, width) = image[::every, ::every], image.shape
    low, high = plots.contrast_limits(shown)
    axes.imshow(
        shown, cmap="gray", vmin=low, vmax=high, extent=(-0.5, width - 0.5, height - 0.5, -0.5)
    )
    for edges, label, colour in (
        (psf.edges, "used", "#00b4ff"),
        (psf.dropped, "dropped", "#ff7f0e"),
    ):
        axes.add_collection(
            LineCollection(_ends(edges), color=colour, linewidth=1.5, label=f"{len(edges)} {label}")
        )
    axes.set(title="Edges", xticks=[], yticks=[])
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    psf_plots.plot_fits(panels.values(), fields)
    return png_of(figure)


def _ends(edges: Edges) -> list[Image]:
    """Give each edge as a line of `(x, y)` points."""
    reach = 0.9 * edges.half_lengths[:, None] * edges.normals * (1, -1)
    return list(np.stack([edges.centres[:, ::-1] - reach, edges.centres[:, ::-1] + reach], 1))
