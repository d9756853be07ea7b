"""Reading an eTomo project, or the `_Imod` folder that AreTomo writes."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from emrestore.bindings.imod import settings
from emrestore.bindings.imod.commands import Step, read_commands
from emrestore.bindings.imod.stacks import halves_beside, stack_of
from emrestore.bindings.imod.trimming import with_trimming
from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import UserError
from emrestore.contract.tilt_series import TiltSeries

_TILT_COM = re.compile(r"(?i)tilt([ab]?)\.com")
_TABLES = ("TransformFile", "TILTFILE", "XTILTFILE", "ZFACTORFILE", "LOCALFILE")
# eTomo's steps that replace the aligned stack: the log that each leaves, and its header title.
_LATER_STEPS = {
    "CTF correction": ("ctfcorrection", "ctfphaseflip"),
    "gold erasing": ("golderaser", "ccderaser"),
    "2D filtering or dose weighting": ("mtffilter", "mtffilter"),
}


def tilt_files(folder: Path) -> list[Path]:
    """List a project's tilt.com, or the two of a dual-axis project."""
    return sorted(path for path in folder.glob("*") if _TILT_COM.fullmatch(path.name))


def projects_in(folder: Path) -> list[Path]:
    """List the tilt.com of a folder or, if it has none, those of the folders in it."""
    return tilt_files(folder) or [
        com for one in sorted(folder.glob("*")) for com in tilt_files(one)
    ]


def read_project(tilt_com: Path, thickness: int | None = None) -> TiltSeries:
    """Read the series that a tilt.com and the newst.com beside it describe.

    With a `thickness` of its own, the tomogram is not the project's, and so is not trimmed.
    """
    folder, tilt = tilt_com.parent, settings.read_tilt(tilt_com)
    axis = match[1] if (match := _TILT_COM.fullmatch(tilt_com.name)) else ""
    newst_com, aligned = folder / f"newst{axis}.com", tilt.file("InputProjections")
    newstack = settings.read_newstack(newst_com) if newst_com.is_file() else None
    notes, stack = [], newstack.file("InputFile") if newstack else None
    if thickness and tilt.number("THICKNESS") == 0:
        # AreTomo writes 0 when it only aligns.
        tilt = replace(tilt, entries={**tilt.entries, "THICKNESS": [str(thickness)]})
    from_aretomo = bool(newstack and _is_from_aretomo(tilt, newstack))
    if newstack and from_aretomo:
        tilt, newstack = _mended(tilt, newstack)
        stack = newstack.file("InputFile")
    if newstack and newstack.file("OutputFile").name != aligned.name:
        raise UserError(
            f"{newst_com} writes {newstack.text('OutputFile')} but {tilt_com} reads {aligned.name}."
        )
    if not (stack and stack.is_file()):
        if newstack and not aligned.is_file():
            newstack.existing("InputFile")
        notes.append(f"There is no raw stack with a {newst_com.name}, so {aligned.name} was used.")
        newstack, stack = None, tilt.existing("InputProjections")
    else:
        notes += _steps_left_out(folder, axis, stack, aligned)

    steps = [step for step in (newstack, tilt) if step]
    if names := [name for step in steps for name in settings.left_out(step)]:
        notes.append(f"Not reproduced, though the geometry is: {', '.join(names)}.")
    if not all(step.flag("AdjustOrigin") for step in steps):
        notes.append("The project lacks AdjustOrigin, so its own header may have another origin.")
    if tilt.flag("PARALLEL"):
        notes.append("With PARALLEL, the project's own tomogram is this one's mirror image in z.")
    images = stack_of(stack, from_aretomo)
    tables = [step.file(name) for step in steps for name in _TABLES if name in step.entries]
    series = TiltSeries(
        name=re.sub(r"(_st)?(_ali)?$", "", stack.stem) or stack.stem,
        source=tilt_com,
        full=images,
        reconstruction=settings.reconstruction_of(tilt, stack, len(images)),
        alignment=settings.alignment_of(newstack, stack, len(images)) if newstack else None,
        halves=halves_beside(stack, from_aretomo),
        texts=(*(step.path for step in steps), *tables),
        notes=tuple(notes),
    )
    if series.alignment and series.alignment.binning != series.reconstruction.image_binned:
        mismatch = "BinByFactor and IMAGEBINNED differ. Both are followed, as IMOD would."
        series = replace(series, notes=(*series.notes, mismatch))
    if thickness not in (None, series.reconstruction.thickness):
        return series
    return with_trimming(series, tilt, axis)


def _is_from_aretomo(tilt: Step, newstack: Step) -> bool:
    """AreTomo names the ordinary .xf as the local alignments, which IMOD itself refuses."""
    local, transforms = tilt.entries.get("LOCALFILE"), newstack.entries.get("TransformFile")
    return bool(local and local == transforms) or newstack.text("OutputFile").endswith("_st.ali")


def _mended(tilt: Step, newstack: Step) -> tuple[Step, Step]:
    """Give what AreTomo means. It takes no logarithm, and may leave the stack a folder up."""
    entries = dict(newstack.entries)
    if "FULLIMAGE" in tilt.entries and entries.get("BinByFactor", ["1"]) == ["1"]:
        entries.setdefault("SizeToOutputInXandY", tilt.entries["FULLIMAGE"])
    above = Path("..", newstack.file("InputFile").name)
    if not newstack.file("InputFile").exists() and (newstack.path.parent / above).exists():
        entries["InputFile"] = [str(above)]
    kept = {name: values for name, values in tilt.entries.items() if name != "LOG"}
    if kept.get("LOCALFILE") == entries.get("TransformFile"):
        kept.pop("LOCALFILE", None)
    return replace(tilt, entries=kept), replace(newstack, entries=entries)


def _steps_left_out(folder: Path, axis: str, stack: Path, aligned: Path) -> list[str]:
    titles = read_header(aligned).labels if _is_readable(aligned) else []
    later = " ".join(set(titles) - set(read_header(stack).labels)).lower()
    names = [
        name
        for name, (log, title) in _LATER_STEPS.items()
        if title in later or (folder / f"{log}{axis}.log").exists()
    ]
    programs = {program for program, _, _ in read_commands(folder / f"newst{axis}.com")}
    names += sorted(programs - {"newstack", "setenv", "if", "endif", "set", "echo", "sync"})
    if not names:
        return []
    return [f"The project's own tomogram may have steps that this one lacks: {', '.join(names)}."]


def _is_readable(path: Path) -> bool:
    try:
        read_header(path)
    except UserError:
        return False
    return True
