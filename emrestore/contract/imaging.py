"""How a tomogram was imaged, as far as restoring it depends on that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Tuple

from emrestore.contract.errors import UserError

#: The lowest and the highest tilt, in degrees.
TiltRange = Tuple[float, float]
_LEAST_SPAN_DEG = 40


@dataclass(frozen=True)
class Ctf:
    """One round CTF for a whole tomogram. Underfocus is positive."""

    voxel_size_angstrom: float
    defocus_um: float
    voltage_kv: float = 300.0
    spherical_aberration_mm: float = 2.7
    amplitude_contrast: float = 0.07
    phase_shift_deg: float = 0.0
    #: True if the images' phases were corrected before the reconstruction.
    phase_flipped: bool = False
    #: The Wiener-like filter's two settings, as in Warp.
    deconvolution_strength: float = 1.0
    snr_falloff: float = 1.0


@dataclass(frozen=True)
class Imaging:
    """A tilt range asks for the wedge to be filled, and a CTF for its correction."""

    tilt_range_deg: TiltRange | None = None
    ctf: Ctf | None = None
    #: True if the range is not to be checked against the spectrum.
    is_trusted: bool = False


def checked_range(low: float, high: float, source: str) -> TiltRange:
    """Refuse a range that is not a tilt series'."""
    if not (low >= -90 and high <= 90 and high - low >= _LEAST_SPAN_DEG):
        raise UserError(
            f"{source} gives tilts from {low:g}° to {high:g}°. They must go upwards, lie within "
            f"±90° and span at least {_LEAST_SPAN_DEG}°."
        )
    return float(low), float(high)


def range_text(tilt_range_deg: TiltRange) -> str:
    """Write a range as messages show it."""
    return "{}° to {}°".format(*map(round, tilt_range_deg))
