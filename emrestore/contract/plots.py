"""Plots and wording that the engine's report and Scipion's viewers share.

They take the figures of a result record, and draw on matplotlib axes that the caller made.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from emrestore.contract.imaging import range_text

BEFORE_COLOUR, AFTER_COLOUR = "#777777", "#0072b2"


def decibels_text(estimate: Mapping[str, float]) -> str:
    """Write an estimate with its standard error."""
    return f"{estimate['db']:.1f} ± {estimate['standard_error']:.1f} dB"


def snr_text(figures: Mapping[str, Any]) -> str:
    """Say what the SNR was before and after, or why there is no figure."""
    snr = figures.get("snr")
    if not snr:
        return f"No SNR figure: {figures.get('no_snr_because', 'it was not measured')}"
    before, after, gain = (decibels_text(snr[name]) for name in ("before", "after", "gain"))
    return f"SNR {before} before, {after} after (gain {gain})"


def wedge_text(figures: Mapping[str, Any]) -> str:
    """Say what was inferred and, if views were withheld, how well it predicts them."""
    text = f"The wedge outside {range_text(figures['tilt_range_deg'])} is inferred"
    if "withheld" not in figures:
        return text
    filled, plain = (
        "{:.3f} ({:.3f} in detail)".format(np.mean(fits["whole"]), np.mean(fits["detail"]))
        for fits in (figures["withheld"][key] for key in ("filled", "back_projection"))
    )
    return (
        f"{text}. It correlates with the withheld views at {filled}, and back-projection at "
        f"its best low-pass at {plain}"
    )


def plot_withheld(axes: Any, withheld: Mapping[str, Any]) -> None:
    """Plot how well each withheld view is predicted."""
    axes.set(
        title="Withheld views: whole (o), and detail (+)",
        xlabel="Tilt (degrees)",
        ylabel="Correlation",
    )
    for key, label, colour in (
        ("back_projection", "back-projection, best low-pass", BEFORE_COLOUR),
        ("filled", "filled", AFTER_COLOUR),
    ):
        axes.plot(withheld["angles_deg"], withheld[key]["whole"], "o", color=colour, label=label)
        axes.plot(withheld["angles_deg"], withheld[key]["detail"], "+", color=colour)
    axes.legend(frameon=False, loc="center")


def log_spectrum(slices: Any) -> Any:
    """Give the log of the mean power of `(slice, row, column)` images, with 0 in the middle."""
    window = np.outer(*(np.hanning(side + 2)[1:-1] for side in slices.shape[1:]))
    spectra = np.fft.fft2((slices - slices.mean()) * window)
    power = np.fft.fftshift(np.mean(np.abs(spectra) ** 2, axis=0))
    return np.log(power + 1e-12 * power.max() + 1e-30)


def noise_text(figures: Mapping[str, Any]) -> str:
    """Say what a model for images found of the noise, and how it was trained."""
    noise = figures["noise"]
    lags = ", ".join(f"{one[0]:.2f} along {axis}" for axis, one in noise["correlation"].items())
    found = f"Noise of {noise['sd']:.3g} grey levels, correlated {lags}."
    return f"{found} Trained by {noise['training']}."


def plot_correlation(axes: Any, figures: Mapping[str, Any]) -> None:
    """Plot the training images' noise correlation along each axis."""
    axes.set_title("Correlation of the noise")
    for axis, lags in figures["noise"]["correlation"].items():
        axes.plot([1, *lags], ".-", label=f"along {axis}")
    axes.set(xlabel="Distance (pixels)", ylabel="Correlation")
    axes.legend(frameon=False)


def contrast_limits(image: Any) -> tuple[float, float]:
    """Span most of an image's values, leaving out those of its padding."""
    varying = image[:, 1:][image[:, 1:] != image[:, :-1]]
    low, high = np.percentile(varying if varying.size else image, (0.5, 99.5))
    return low, high


def plot_curve(axes: Any, curve: Sequence[Sequence[Any]]) -> None:
    """Plot rows of step, training loss and validation loss."""
    axes.set_title("Training")
    if not curve:
        _say(axes, "No loss curve")
        return
    steps, training, validation = zip(*curve)
    axes.plot(steps, training, ".-", color=BEFORE_COLOUR, label="training")
    if validation[0] is not None:
        axes.plot(steps, validation, ".-", color=AFTER_COLOUR, label="held out")
    axes.set(xlabel="Step", ylabel="Loss")
    axes.legend(frameon=False)


def plot_shells(axes: Any, figures: Mapping[str, Any]) -> None:
    """Plot the SNR in each shell where it could be measured, with its standard error."""
    axes.set_title("SNR per shell, on held-out voxels")
    if not figures.get("snr"):
        _say(axes, "No SNR figure")
        return
    size = figures.get("voxel_size_angstrom")
    for name, colour in (("before", BEFORE_COLOUR), ("after", AFTER_COLOUR)):
        shells = [shell for shell in figures["snr"]["shells"] if shell[name]]
        axes.errorbar(
            [shell["cycles_per_voxel"] / (size or 1) for shell in shells],
            [shell[name]["db"] for shell in shells],
            [shell[name]["standard_error"] for shell in shells],
            color=colour,
            marker=".",
            label=name,
        )
    axes.axhline(0, color="black", linewidth=0.5)
    unit = "1/Å" if size else "cycles a voxel"
    axes.set(xlabel=f"Frequency ({unit})", ylabel="SNR (dB)", xlim=(0, 0.5 / (size or 1)))
    axes.legend(frameon=False)


def _say(axes: Any, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])
