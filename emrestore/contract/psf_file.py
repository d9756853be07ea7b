"""Reading the file that `emrestore psf` writes."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Mapping

from emrestore.contract.errors import UserError
from emrestore.contract.options.sem import MAX_SIGMA_PX
from emrestore.contract.text import SMALL_MIB, read_text

FORMAT_VERSION = 1
_ANY, _POSITIVE, _WIDTH = (-1e60, 1e60), (1e-60, 1e60), (0.1, 4 * MAX_SIGMA_PX)
_BLUR = {"gaussian_sigma_px": (0.1, MAX_SIGMA_PX)}
_ELLIPSE = {"major_sigma_px": _WIDTH, "minor_sigma_px": _WIDTH, "angle_deg": (-360, 360)}
_NOISE = {"sd": _POSITIVE, "variance_at_zero": _ANY, "alpha": _ANY, "least_variance": _POSITIVE}


def read_psf(path: Path) -> dict[str, Any]:
    """Read a PSF file, and check what deconvolution takes from it."""
    data = _read(path)
    if "gaussian_sigma_px" not in data and "noise" in data:
        raise UserError(f"{path} holds only the noise. Give it as --noise, and add a --sigma.")
    _check_numbers(path, data, _BLUR)
    if data.get("pixel_size_nm") is not None:
        _check_numbers(path, data, {"pixel_size_nm": (1e-3, 1e6)})
    if data.get("elliptical") is not None:
        _check_numbers(path, data["elliptical"], _ELLIPSE)
    return data


def read_noise(path: Path) -> dict[str, Any]:
    """Give the fields of the noise model in a PSF file."""
    noise = _read(path).get("noise")
    if not isinstance(noise, dict):
        raise UserError(f'{path} has no "noise". Measure it with emrestore psf.')
    _check_numbers(path, noise, _NOISE)
    lags = {}
    for name in ("along", "across"):
        values = noise.get(name)
        if not (isinstance(values, list) and 0 < len(values) <= 32):
            raise UserError(f'"{name}" in {path} must be a list of 1 to 32 correlations.')
        for value in values:
            _check_numbers(path, {name: value}, {name: (-1, 1)})
        lags[name] = tuple(values)
    return {**{name: noise[name] for name in _NOISE}, **lags}


def _read(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, SMALL_MIB))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a PSF file, which is JSON: {error}.") from error
    if not isinstance(data, dict):
        raise UserError(f"{path} is not a PSF file: it must hold a JSON object, in braces.")
    if data.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(
            f"{path} has the format version {data['format_version']!r}, and this emrestore reads "
            f"{FORMAT_VERSION}. Upgrade emrestore, or measure the PSF again."
        )
    return data


def _check_numbers(path: Path, data: Any, ranges: Mapping[str, tuple[float, float]]) -> None:
    for name, (least, most) in ranges.items():
        if not isinstance(data, dict) or name not in data:
            raise UserError(f'{path} lacks "{name}". Give the file that emrestore psf wrote.')
        value = data[name]
        if not least <= (value if type(value) in (int, float) else math.nan) <= most:
            raise UserError(
                f'"{name}" in {path} must be a number from {least:g} to {most:g}, '
                f"not {value!r:.40}."
            )
