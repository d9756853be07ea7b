"""The text files of an IMOD project."""

from __future__ import annotations

import re
from typing import Any, Mapping

import numpy as np

from emrestore.bindings.imod.geometry import local_scale
from emrestore.bindings.imod.tables import IDENTITY, table_text, view_list_text
from emrestore.contract.text import read_text
from emrestore.contract.tilt_series import Alignment, RampFilter, TiltSeries

# submfg turns a .com file into a program, in which most other characters have a meaning.
_UNSAFE = r"[^A-Za-z0-9_.+/-]"


def safe_name(name: str) -> str:
    """Give a name that is only a name in a .com file."""
    return re.sub(rf"{_UNSAFE}|/|^[-.]", "_", name)


def project_texts(series: TiltSeries, name: str, python: str) -> dict[str, str]:
    """Give each file's content by its name. `python` is the one that is to run emrestore."""
    settings = series.reconstruction
    alignment = series.alignment or Alignment(
        np.array([IDENTITY] * len(settings.angles_deg)), taper_px=0
    )
    program = "emrestore" if re.search(_UNSAFE, python) else f"{python} -I -m emrestore"
    trimming = "".join(
        f" -{axis} {side.start + 1},{side.stop}" for axis, side in zip("zyx", series.trimming or ())
    )
    texts = {
        f"{name}.tlt": table_text(settings.angles_deg),
        f"{name}.xf": table_text(alignment.transforms),
        "newst.com": _step("newstack", _newstack_options(alignment, name)),
        "tilt.com": _step("tilt", _tilt_options(series, name)),
        "trimvol.com": f"$trimvol -f -rx{trimming} {name}_full_rec.mrc {name}_rec.mrc\n",
        "emrestore.com": "# Denoises this project. Run it with: submfg emrestore.com\n"
        f"${program} denoise --input . --output emrestore\n",
    }
    if settings.imod_version == 5:
        texts["tilt.com"] = "####CreatedVersion####5.0\n" + texts["tilt.com"]
    for ending, table in ((".xtilt", settings.x_tilts_deg), (".zfac", settings.z_factors)):
        if table is not None:
            texts[name + ending] = table_text(table)
    if settings.local:
        texts[f"{name}local.xf"] = read_text(settings.local.path)
    return texts


def _step(program: str, options: Mapping[str, Any]) -> str:
    """Write a program's options. None and False leave one out, and True is a bare switch."""
    lines = [f"${program} -StandardInput"]
    for name, value in options.items():
        if value is not None and value is not False:
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            lines.append(" ".join([name, *map(str, values)]))
    return "\n".join(lines) + "\n"


def _newstack_options(alignment: Alignment, name: str) -> dict[str, Any]:
    return {
        "InputFile": f"{name}.mrc",
        "OutputFile": f"{name}_ali.mrc",
        "TransformFile": f"{name}.xf",
        "BinByFactor": alignment.binning,
        "AntialiasFilter": (alignment.binning > 1 and alignment.antialias) or None,
        "SizeToOutputInXandY": alignment.shape and alignment.shape[::-1],
        "TaperAtFill": (alignment.taper_px, int(alignment.taper_inside))
        if alignment.taper_px
        else None,
        "LinearInterpolation": alignment.interpolation == "bilinear",
        "NearestNeighbor": alignment.interpolation == "nearest",
        "AdjustOrigin": True,
    }


def _tilt_options(series: TiltSeries, name: str) -> dict[str, Any]:
    settings, local = series.reconstruction, series.reconstruction.local
    return {
        "InputProjections": f"{name}_ali.mrc",
        "OutputFile": f"{name}_full_rec.mrc",
        "IMAGEBINNED": settings.image_binned,
        "TILTFILE": f"{name}.tlt",
        "XTILTFILE": settings.x_tilts_deg is not None and f"{name}.xtilt",
        "ZFACTORFILE": settings.z_factors is not None and f"{name}.zfac",
        "LOCALFILE": local and f"{name}local.xf",
        "LOCALSCALE": local and local_scale(series),
        "THICKNESS": settings.thickness,
        "WIDTH": settings.width,
        "SLICE": settings.rows,
        "FULLIMAGE": settings.full_image,
        "SUBSETSTART": settings.subset_start,
        "SHIFT": settings.shift,
        "OFFSET": (settings.angle_offset_deg, settings.axis_offset),
        "XAXISTILT": settings.x_axis_tilt_deg,
        "XTILTINTERP": 0 if settings.exact else None,
        "EXCLUDELIST": view_list_text(settings.excluded) or None,
        **_filter_options(settings.filter),
        "DENSWEIGHT": None if settings.weighs_views else 0,
        "LOG": settings.log_offset,
        "SCALE": settings.scale,
        "MODE": 2,
        "PERPENDICULAR": True,
        "AdjustOrigin": True,
    }


def _filter_options(ramp: RampFilter) -> dict[str, Any]:
    return {
        "RADIAL": ramp.cutoff and (ramp.cutoff, ramp.falloff),
        "FalloffIsTrueSigma": int(ramp.true_sigma) or None,
        "MultiplyByGaussian": ramp.keeps_rising,
        "HammingLikeFilter": ramp.hamming_start,
        "FakeSIRTiterations": ramp.sirt_iterations or None,
    }
