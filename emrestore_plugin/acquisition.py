"""The form fields in which an import is told what its files do not say."""

from __future__ import annotations

from typing import Any, Optional, Sequence, Tuple

from pyworkflow.protocol import LEVEL_ADVANCED, LEVEL_NORMAL, params
from tomo.objects import TomoAcquisition

#: Its name, label and default, and the argument of TomoAcquisition.
Field = Tuple[str, str, Optional[float], str]
TILTS: Sequence[Field] = (
    ("tilt_min_deg", "Lowest tilt (degrees)", -60.0, "angleMin"),
    ("tilt_max_deg", "Highest tilt (degrees)", 60.0, "angleMax"),
    ("tilt_step_deg", "Tilt step (degrees)", None, "step"),
    ("tilt_axis_deg", "Tilt axis angle (degrees)", None, "tiltAxisAngle"),
)
MICROSCOPE: Sequence[Field] = (
    ("voltage_kv", "Voltage (kV)", 300.0, "voltage"),
    ("spherical_aberration_mm", "Spherical aberration (mm)", 2.7, "sphericalAberration"),
    ("amplitude_contrast", "Amplitude contrast", 0.1, "amplitudeContrast"),
)


def add_acquisition(form: Any, fields: Sequence[Field], condition: str | None = None) -> None:
    """Add the fields. Only the tilt range is in the normal view."""
    for field in fields:
        name, label, default, _ = field
        form.addParam(
            name,
            params.FloatParam,
            default=default,
            allowsNull=default is None,
            condition=condition,
            label=label,
            help="Stored for later protocols, such as dewedge and CTF correction.",
            expertLevel=LEVEL_NORMAL if field in TILTS[:2] else LEVEL_ADVANCED,
        )


def read_acquisition(protocol: Any, fields: Sequence[Field], **known: float) -> Any:
    """Give the acquisition that the fields and some further values describe."""
    values = {argument: getattr(protocol, name).get() for name, _, _, argument in fields}
    return TomoAcquisition(**values, **known)
