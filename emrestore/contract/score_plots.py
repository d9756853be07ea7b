"""The wording and the plot of a score, which the engine and Scipion's viewer share."""

from __future__ import annotations

from typing import Any, Mapping

from emrestore.contract.plots import AFTER_COLOUR, BEFORE_COLOUR


def psnr_text(figures: Mapping[str, Any]) -> str:
    """Write a PSNR, which equal data do not have."""
    return "infinite" if figures["psnr_db"] is None else f"{figures['psnr_db']:.2f} dB"


def _unit(pixel_size_angstrom: float) -> tuple[str, float]:
    """Give the unit that goes with a pixel size, and its length in Å."""
    if pixel_size_angstrom < 25:
        return "Å", 1
    return ("nm", 10) if pixel_size_angstrom < 5000 else ("µm", 1e4)


def length_text(pixel_size_angstrom: float, pixels: float = 1) -> str:
    """Write the length of so many pixels."""
    unit, angstroms = _unit(pixel_size_angstrom)
    length = float(f"{pixels * pixel_size_angstrom / angstroms:.{4 if pixels == 1 else 3}g}")
    return f"{length:g} {unit}"


def resolution_text(figures: Mapping[str, Any], threshold: str) -> str:
    """Say where the curve falls through a threshold."""
    pixels, size = figures["resolution_pixels"][threshold], figures["pixel_size_angstrom"]
    if pixels is None:
        return "never reached"
    if pixels <= 2:
        return "beyond Nyquist"
    return f"at {length_text(size, pixels)}" if size else f"at {pixels:.3g} px"


def score_text(figures: Mapping[str, Any]) -> str:
    """Put a score in one line."""
    crossings = ", ".join(
        f"{threshold} {resolution_text(figures, threshold)}"
        for threshold in figures["resolution_pixels"]
    )
    inverted = ", after inverting its contrast" * (figures["scale"] < 0)
    return (
        f"PSNR {psnr_text(figures)} (range {figures['data_range']:.5g}), "
        f"SSIM {figures['ssim']:.4f}, {figures['curve']} {crossings}{inverted}"
    )


def plot_correlation(axes: Any, figures: Mapping[str, Any]) -> None:
    """Plot the FRC or FSC with its thresholds."""
    size, curve = figures["pixel_size_angstrom"], figures["fourier_correlation"]
    unit, angstroms = _unit(size) if size else ("pixel", 1)
    step = (size or 1) / angstroms
    axes.plot([f / step for f in figures["cycles_per_pixel"]], curve, color=AFTER_COLOUR)
    for threshold in figures["resolution_pixels"]:
        axes.axhline(float(threshold), color=BEFORE_COLOUR, linewidth=0.8, linestyle="--")
        label = f" {threshold} {resolution_text(figures, threshold)}"
        axes.text(0, float(threshold), label, va="bottom", fontsize=9)
    axes.axhline(0, color="black", linewidth=0.5)
    axes.set(xlabel=f"Frequency (1/{unit})", ylabel=figures["curve"], xlim=(0, 0.5 / step))
    axes.set_ylim(min(0, *curve) - 0.03, 1.03)
