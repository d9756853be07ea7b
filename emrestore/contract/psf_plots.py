"""Plots and wording of a PSF file's content, which the report and Scipion's viewer share."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from emrestore.contract.plots import AFTER_COLOUR, BEFORE_COLOUR

AIRY_COLOUR = "#d55e00"
_MODELS = (("gaussian", "Gaussian", AFTER_COLOUR, "-"), ("airy", "Airy", AIRY_COLOUR, "--"))


def blur_text(psf: Mapping[str, Any]) -> str:
    """Give the width in a line."""
    text = f"Gaussian sigma {psf['gaussian_sigma_px']:.3f} ± {psf['uncertainty_px']:.3f} px"
    if psf["gaussian_sigma_nm"]:
        text += f" ({psf['gaussian_sigma_nm']:.4g} nm)"
    ellipse = psf["elliptical"]
    if ellipse:
        text += (
            f", astigmatic: {ellipse['major_sigma_px']:.2f} px at {ellipse['angle_deg']:.0f}° "
            f"and {ellipse['minor_sigma_px']:.2f} px across"
        )
    return f"{text}, from {psf['edges']} edges" + ("" if psf["on_target"] else " (rough)")


def noise_text(noise: Mapping[str, Any]) -> str:
    """Give the noise model in a line."""
    return (
        f"Noise SD {noise['sd']:.4g} at the median level, variance {noise['variance_at_zero']:.4g} "
        f"{'−' if noise['alpha'] < 0 else '+'} {abs(noise['alpha']):.4g} × level, correlation "
        f"{noise['along'][0]:.2f} along the scan line and {noise['across'][0]:.2f} across"
    )


def plot_fits(panels: Any, psf: Mapping[str, Any]) -> None:
    """On four axes, draw the edge, the line spread, the width by direction and the noise."""
    edge, line, direction, noise = panels
    profile = psf["profile"]
    places = np.array(profile["distance_px"])
    middles = (places[1:] + places[:-1]) / 2
    edge.plot(places, profile["edge"], ".", color=BEFORE_COLOUR, label="measured")
    line.plot(middles, profile["line_spread"], ".", color=BEFORE_COLOUR, label="measured")
    for key, label, colour, style in _MODELS:
        edge.plot(places, profile[key], style, color=colour, label=label)
        line.plot(
            middles, np.diff(profile[key]) / np.diff(places), style, color=colour, label=label
        )
    edge.set(title="Mean edge", xlabel="Distance (px)", ylabel="Share of the step")
    line.set(title="Line-spread function", xlabel="Distance (px)", ylabel="Per pixel")
    edge.legend(frameon=False)
    _plot_directions(direction, psf)
    plot_noise(noise, psf["noise"], psf["levels"])


def _plot_directions(axes: Any, psf: Mapping[str, Any]) -> None:
    columns = ("angle_deg", "sigma_px", "uncertainty_px")
    axes.errorbar(
        *([row[key] for row in psf["by_direction"]] for key in columns),
        fmt="o",
        color=BEFORE_COLOUR,
    )
    angles, ellipse = np.arange(181), psf["elliptical"]
    widths = np.full(len(angles), psf["gaussian_sigma_px"])
    if ellipse:
        turn = np.radians(angles - ellipse["angle_deg"])
        major, minor = ellipse["major_sigma_px"], ellipse["minor_sigma_px"]
        widths = np.hypot(major * np.cos(turn), minor * np.sin(turn))
    axes.plot(angles, widths, color=AFTER_COLOUR)
    axes.set(title="Width by direction", xlabel="Degrees from x to y", ylabel="Sigma (px)")
    axes.set(xticks=range(0, 181, 45), ylim=(0, 1.15 * axes.get_ylim()[1]))


def plot_noise(axes: Any, noise: Mapping[str, Any], span: Any) -> None:
    """Plot the noise of one scan over a span of levels."""
    levels = np.linspace(*span)
    variances = (noise["variance_at_zero"] + noise["alpha"] * levels).clip(noise["least_variance"])
    axes.plot(levels, np.sqrt(variances), color=AFTER_COLOUR)
    axes.set(
        title=f"Noise (lag-1 correlation {noise['along'][0]:.2f})", xlabel="Level", ylabel="SD"
    )
    axes.set_ylim(0, 1.15 * np.sqrt(variances.max()))
