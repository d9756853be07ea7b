"""The part of its tomogram that a project keeps, and the tomograms that it holds."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.imod.commands import Step, read_commands
from emrestore.bindings.imod.geometry import ROTATED, make_plan
from emrestore.bindings.imod.tables import numbers
from emrestore.bindings.mrc.header import MrcHeader, read_header
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.errors import UserError
from emrestore.contract.text import SMALL_MIB, read_text
from emrestore.contract.tilt_series import Plan, Reference, TiltSeries
from emrestore.contract.volumes import Box, Shape, box_shape, describe, whole

_TRIMVOL_FLAGS = {
    **{f"{axis}startandend": axis for axis in "xyz"},
    **{f"{axis}size": f"n{axis}" for axis in "xyz"},
    **{"flippedcoordinates": "f", "flipyz": "yz", "indexcoordinates": "i"},
}
_MIRRORED = "The project swaps y and z, so its trimmed tomogram is this one's mirror image in z."


def with_trimming(series: TiltSeries, tilt: Step, axis: str) -> TiltSeries:
    """Add the trimming, and the project's own tomogram if it has one of the right size.

    A trimmed tomogram's header says best what was done, since settings outlive their results.
    """
    plan, output = make_plan(series), tilt.file("OutputFile")
    shape, notes, texts = plan.geometry.shape, list(series.notes), list(series.texts)
    trimmed = output.with_name(re.sub(r"_full(_rec\.|\.rec$)", r"\1", output.name))
    rotated = _header(trimmed) if trimmed != output else None
    box = rotated and _box_of(rotated, plan)
    texts += [trimmed] * bool(rotated)
    source = trimmed
    if box in (None, whole(shape)):
        for path in (tilt.path.with_name(f"trimvol{axis}.com"), *tilt.path.parent.glob("*.edf")):
            # The trimming in a dual-axis project's .edf is that of the combined tomogram.
            flags = _flags(path) if path.is_file() and not (axis and path.suffix == ".edf") else {}
            if flags:
                box, source = _box_asked(path, flags, shape), path
                notes += [_MIRRORED] * ("yz" in flags)
                texts.append(path)
                break
    box, own, reference = box or whole(shape), _header(output), None
    is_turned = tilt.flag("PARALLEL") or tilt.flag("RotateBy90")
    if own and own.shape == (shape if is_turned else (shape[1], shape[0], shape[2])):
        reference = Reference(output, whole(shape), not is_turned, not tilt.flag("RotateBy90"))
    elif own:
        notes.append(
            f"{output.name} is {describe(own.shape)}, which is not what {tilt.path.name} now makes."
        )
    elif rotated and rotated.shape == box_shape(box):
        reference = Reference(trimmed, box, False, _MIRRORED in notes)
    trimming = None if box == whole(shape) else box
    notes += [f"It is trimmed to {describe(box_shape(box))}, as {source.name} says."] * bool(
        trimming
    )
    return replace(
        series, trimming=trimming, reference=reference, notes=tuple(notes), texts=tuple(texts)
    )


def read_reference(series: TiltSeries, plan: Plan, box: Box) -> NDArray[np.float32]:
    """Read the part of the project's own tomogram that a box of `plan` covers, as `(z, y, x)`."""
    assert series.reference is not None
    path, held, is_on_side, is_mirrored, coarseness = series.reference
    factor = plan.binning / (series.alignment.binning if series.alignment else 1) / coarseness
    sides = []
    for side, trimmed, part in zip(box, plan.trimmed, held):
        start, stop = (
            round((end + trimmed) * factor) - part.start for end in (side.start, side.stop)
        )
        start = min(max(start, 0), part.stop - part.start - 1)
        sides.append(slice(start, min(max(stop, start + 1), part.stop - part.start)))
    z, y, x = sides
    if is_mirrored:
        planes = box_shape(held)[0]
        z = slice(planes - z.stop, planes - z.start)
    volume = MrcVolume(path)
    values = volume[y, z, x].swapaxes(0, 1) if is_on_side else volume[z, y, x]
    return np.array(values[::-1] if is_mirrored else values, np.float32, order="C")


def _header(path: Path) -> MrcHeader | None:
    with contextlib.suppress(UserError):
        return read_header(path)
    return None


def _box_of(header: MrcHeader, plan: Plan) -> Box | None:
    """Find where a rotated tomogram lies in the whole one, if it lies on its voxels."""
    size = header.voxel_size_angstrom or 1.0
    first = (np.array(plan.origin) - header.imod_origin)[::-1] / size
    starts = first.round().astype(int)
    stops = starts + header.shape
    on_grid = abs(size / plan.voxel_size_angstrom - 1) < 1e-3 and abs(first - starts).max() < 0.1
    inside = starts.min() >= 0 and (stops <= plan.geometry.shape).all()
    if not (on_grid and inside and np.allclose(header.imod_angles, ROTATED)):
        return None
    return tuple(map(slice, starts.tolist(), stops.tolist()))


def _flags(path: Path) -> dict[str, str]:
    """Give the flags of `trimvol`, from a .com file or from eTomo's settings."""
    if path.suffix == ".com":
        runs = [run for run in read_commands(path) if run[0] == "trimvol"]
        text = " -".join(line for _, arguments, lines in runs for line in (arguments, *lines))
        found = re.findall(r"(?<!\S)-+([A-Za-z]+)((?:[\s,=]+-?\d+(?![^\s,]))*)", text)
        return {_TRIMVOL_FLAGS.get(key.lower(), key): value.strip(" =") for key, value in found}
    kept = dict(re.findall(r"(?m)^\S*\.Post\.Trimvol\.(\w+)=(\S+)", read_text(path, SMALL_MIB)))
    flags = {
        axis.lower(): f"{kept[axis + 'Min']},{kept[axis + 'Max']}"
        for axis in "XYZ"
        if {axis + "Min", axis + "Max"} <= set(kept)
    }
    swapped = {"yz": ""} if kept.get("SwapYZ") == "true" else {}
    return {"f": "", **flags, **swapped} if flags else {}


def _box_asked(path: Path, flags: dict[str, str], shape: Shape) -> Box:
    # With -f the axes are the rotated tomogram's. Without it, y is the thickness, from the top.
    box: list[slice] = []
    for axis, size in zip("zyx" if "f" in flags else "yzx", shape):
        start, stop = 0, size
        if ends := numbers(flags.get(axis, ""), str(path)):
            start, stop = int(ends[0]) - ("i" not in flags), int(ends[-1]) + ("i" in flags)
        elif length := numbers(flags.get("n" + axis, ""), str(path)):
            # trimvol has a way of its own for each axis to share out an odd margin.
            kept = int(length[0])
            starts = (size + 1) // 2 - (kept + 1) // 2, (size - kept) // 2, size // 2 - kept // 2
            start, stop = starts[len(box)], starts[len(box)] + kept
        if ends and not box and "f" not in flags:
            start, stop = size - stop, size - start
        if not 0 <= start < stop <= size:
            raise UserError(
                f"{path} trims {axis} to {start + 1}-{stop}, but the tomogram is "
                f"{describe(shape)}. Trim it again in eTomo, or remove that setting."
            )
        box.append(slice(start, stop))
    return tuple(box)
