"""What the options of `newstack` and `tilt` mean."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.imod import tables
from emrestore.bindings.imod.commands import Step, read_step
from emrestore.contract.errors import UserError
from emrestore.contract.text import read_text
from emrestore.contract.tilt_series import Alignment, RampFilter, Reconstruction

# Each program's options that are read, that make no difference to our float result, and that
# change values but not places, and are named in a note. All others are refused.
_NEWSTACK = (
    "InputFile OutputFile TransformFile BinByFactor AntialiasFilter SizeToOutputInXandY "
    "OffsetsInXandY TaperAtFill LinearInterpolation NearestNeighbor AdjustOrigin",
    "ImagesAreBinned imagebinned ModeToOutput BytesSignedInOutput FormatOfOutputFile MemoryLimit "
    "StripExtraHeader UseMdocFiles VerboseOutput",
    "FloatDensities MeanAndStandardDeviation ScaleMinAndMax MultiplyAndAdd FillValue "
    "ContrastBlackWhite",
)
_TILT = (
    "InputProjections OutputFile IMAGEBINNED TILTFILE ANGLES XTILTFILE ZFACTORFILE LOCALFILE "
    "LOCALSCALE THICKNESS WIDTH SLICE SHIFT OFFSET FULLIMAGE SUBSETSTART XAXISTILT EXCLUDELIST2 "
    "INCLUDE LOG SCALE RADIAL FalloffIsTrueSigma HammingLikeFilter MultiplyByGaussian "
    "FakeSIRTiterations DENSWEIGHT XTILTINTERP AdjustOrigin PERPENDICULAR PARALLEL RotateBy90",
    "MODE UseGPU ActionIfGPUFails COSINTERP FBPINTERP TITLE DONE DebugOutput",
    "ReferenceSDofScaling SuperSampleFactor ExpandInputLines SIRTIterations ExactFilterSize MASK "
    "WeightFile WeightAngleFile FlatFilterFraction ConstrainSign",
)


def read_newstack(path: Path) -> Step:
    """Read a newst.com."""
    return read_step(path, "newstack", " ".join(_NEWSTACK).split())


def read_tilt(path: Path) -> Step:
    """Read a tilt.com."""
    return read_step(path, "tilt", " ".join(_TILT).split())


def left_out(step: Step) -> list[str]:
    """Name a step's options that are not reproduced."""
    return [name for name in step.entries if name in f"{_NEWSTACK[2]} {_TILT[2]}".split()]


def check_count(path: Path, count: int, stack: Path, views: int) -> None:
    """Refuse a table that does not have a line for each image."""
    if count != views:
        raise UserError(
            f"{path} has {count} entries but {stack} has {views} images. It needs one for each "
            "image in the stack's order, excluded views too."
        )


def alignment_of(step: Step, stack: Path, views: int) -> Alignment:
    """Give the settings of a newst.com whose raw stack has so many views."""
    if any(step.numbers("OffsetsInXandY", (0, 0))):
        raise UserError(f"{step.path}: OffsetsInXandY other than 0,0 is not supported.")
    transforms = np.array([tables.IDENTITY] * views)
    if "TransformFile" in step.entries:
        transforms = tables.read_transforms(step.existing("TransformFile"))
        check_count(step.file("TransformFile"), len(transforms), stack, views)
    (antialias,) = step.integers("AntialiasFilter", (0,))
    taper_px, inside = step.integers("TaperAtFill", (0, 0))
    if antialias > 6 or not 0 <= taper_px <= 127:
        raise UserError(f"{step.path}: AntialiasFilter is at most 6, and TaperAtFill at most 127.")
    size = _positive(step, "SizeToOutputInXandY", 2)
    linear = "bilinear" if step.flag("LinearInterpolation") else "bicubic"
    interpolation: Any = "nearest" if step.flag("NearestNeighbor") else linear
    return Alignment(
        transforms,
        binning=(_positive(step, "BinByFactor", 1) or (1,))[0],
        antialias=6 if antialias < 0 else antialias,
        shape=size and size[::-1],
        interpolation=interpolation,
        taper_px=taper_px,
        taper_inside=bool(inside),
    )


def reconstruction_of(step: Step, stack: Path, views: int) -> Reconstruction:
    """Give the settings of a tilt.com whose stack has so many views."""

    def per_view(name: str, columns: int) -> NDArray[np.float64] | None:
        if name not in step.entries:
            return None
        path = step.existing(name)
        if columns == 1:
            table = tables.read_angles(path)
        else:
            table = tables.read_table(path, columns, f"a {name} has {columns}")
        check_count(path, len(table), stack, views)
        return table

    angles = per_view("TILTFILE", 1)
    if angles is None:
        listed = " ".join(step.entries.get("ANGLES") or [step.text("TILTFILE")])
        angles = np.array(tables.numbers(listed, f"{step.path}, ANGLES"))
        check_count(step.path, len(angles), stack, views)
    first, last, interval = step.integers("SLICE", (0, 0, 1), fewest=2)
    weighing = step.integers("DENSWEIGHT", (2,))[0]
    if interval != 1 or not 0 <= first <= last or weighing not in (0, 2):
        raise UserError(
            f"{step.path}: SLICE is supported as a first and a last row, and DENSWEIGHT as 0 or 2."
        )
    local = None
    if "LOCALFILE" in step.entries:
        local = tables.read_local(step.existing("LOCALFILE"), views, step.number("LOCALSCALE"))
    step.text("THICKNESS")
    angle_offset, axis_offset = step.numbers("OFFSET", (0, 0), fewest=1)
    pair: Any = tuple
    return Reconstruction(
        angles,
        thickness=(_positive(step, "THICKNESS", 1) or (None,))[0],
        image_binned=(_positive(step, "IMAGEBINNED", 1) or (1,))[0],
        width=(_positive(step, "WIDTH", 1) or (None,))[0],
        rows=(first, last) if "SLICE" in step.entries else None,
        shift=pair(step.numbers("SHIFT", (0, 0), fewest=1)),
        angle_offset_deg=angle_offset,
        axis_offset=axis_offset,
        full_image=pair(_positive(step, "FULLIMAGE", 2) or ()) or None,
        subset_start=pair(step.integers("SUBSETSTART", (0, 0))),
        x_axis_tilt_deg=step.number("XAXISTILT") or 0.0,
        x_tilts_deg=per_view("XTILTFILE", 1),
        z_factors=per_view("ZFACTORFILE", 2),
        local=local,
        excluded=_excluded(step, views),
        log_offset=step.number("LOG"),
        scale=pair(step.numbers("SCALE", (0, 1))),
        filter=_filter(step),
        weighs_views=bool(weighing),
        exact=step.number("XTILTINTERP") == 0,
        imod_version=5 if re.search(r"CreatedVersion#+[5-9]\.", read_text(step.path)) else 4,
    )


def _positive(step: Step, name: str, count: int) -> tuple[int, ...] | None:
    if name not in step.entries:
        return None
    values = step.integers(name, (0,) * count)
    if min(values) < 1:
        raise UserError(f"{step.path}: {name} must be 1 or more, not {step.text(name)}.")
    return values


def _excluded(step: Step, views: int) -> frozenset[int]:
    excluded, included = (
        tables.view_list(",".join(step.entries.get(name, [])), views, f"{step.path}, {name}")
        for name in ("EXCLUDELIST2", "INCLUDE")
    )
    if included and excluded:
        raise UserError(f"{step.path} has both INCLUDE and EXCLUDELIST. Keep one.")
    return frozenset(range(views)) - included if included else excluded


def _filter(step: Step) -> RampFilter:
    cutoff, falloff = step.numbers("RADIAL", (0, 0))
    hamming, (iterations,) = (
        step.number("HammingLikeFilter"),
        step.integers("FakeSIRTiterations", (0,)),
    )
    if min(cutoff, falloff, hamming or 0, iterations) < 0:
        raise UserError(
            f"{step.path}: RADIAL, HammingLikeFilter and FakeSIRTiterations cannot be negative."
        )
    return RampFilter(
        cutoff=cutoff or None,
        falloff=falloff,
        true_sigma=step.flag("FalloffIsTrueSigma"),
        keeps_rising=step.flag("MultiplyByGaussian"),
        hamming_start=hamming,
        sirt_iterations=iterations,
    )
