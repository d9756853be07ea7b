"""AreTomo's .aln file."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.imod import stacks
from emrestore.bindings.imod.tables import IDENTITY, numbers
from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import UserError
from emrestore.contract.text import SMALL_MIB, read_text
from emrestore.contract.tilt_series import TiltSeries
from emrestore.contract.volumes import Shape, describe

_SECTION, _ROTATION, _MAGNIFICATION, _SHIFT, _TILT, _COLUMNS = 0, 1, 2, slice(3, 5), 9, 10


@dataclass(frozen=True, eq=False)
class Aln:
    """The content of an .aln file."""

    #: A line for each view that is not dark.
    table: NDArray[np.float64]
    #: Of each dark view: its place by angle from 0, its section, and its angle.
    dark: list[list[float]]
    raw_shape: Shape | None
    #: AreTomo's estimate of the specimen's thickness, in raw pixels.
    thickness: int | None
    has_local_alignments: bool


def read_aln(path: Path) -> Aln:
    """Read the global alignment."""
    text, *local = re.split(
        r"(?im)^[^\w\n]*local alignment.*$", read_text(path, SMALL_MIB), maxsplit=1
    )
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if re.match(r"\s*\d", line):
            rows.append(numbers(line.partition("#")[0], f"{path}, line {number}"))
            if len(rows[-1]) != _COLUMNS:
                raise UserError(f"{path}, line {number}, has {len(rows[-1])} values and not 10.")
    if not rows:
        raise UserError(f"{path} holds no alignment.")

    def entries(key: str, count: int) -> list[list[float]]:
        found = re.findall(rf"(?im)^[ \t]*#[ \t]*{key}[ \t]*=(.*)$", text)
        values = [numbers(value, f"{path}, {key}") for value in found]
        if any(len(value) != count for value in values):
            raise UserError(f"{path}: {key} takes {count} value(s).")
        return values

    size = [int(value) for entry in entries("RawSize", 3)[:1] for value in entry]
    thickness = int((entries("Thickness", 1) or [[0]])[0][0])
    has_local = bool(local and re.search(r"\d", local[0]))
    dark = entries("DarkFrame", 3)
    return Aln(np.array(rows), dark, tuple(size[::-1]) or None, thickness or None, has_local)


def read_series(path: Path, binning: int, global_only: bool) -> TiltSeries:
    """Read an .aln file with the stack of the same name beside it."""
    aln = read_aln(path)
    if aln.has_local_alignments and not global_only:
        raise UserError(
            f"{path} has AreTomo's Local Alignment, which is not supported. "
            "Add --global-only to go without it, as AreTomo's own _Imod folder does."
        )
    if np.abs(aln.table[:, _MAGNIFICATION] - 1).max() > 1e-4:
        raise UserError(f"{path} has a GMAG other than 1, which is not supported.")
    stack = stacks.beside(path, [path.stem], ("", *stacks.STACK_ENDINGS[:3]))
    if stack is None:
        raise UserError(f"{path} needs its raw stack, {path.stem}.mrc, beside it.")
    images, shape = stacks.stack_of(stack, as_stored=True), read_header(stack).shape
    if aln.raw_shape not in (None, shape) or len(aln.table) + len(aln.dark) != len(images):
        size = f" of a stack of {describe(aln.raw_shape)}" if aln.raw_shape else ""
        raise UserError(
            f"{path} has {len(aln.table)} aligned and {len(aln.dark)} dark views{size}, "
            f"but {stack} is {describe(shape)}."
        )
    sections = _sections(path, aln)
    dark = sorted(set(range(len(images))) - set(sections))
    turn = np.deg2rad(-aln.table[:, _ROTATION])
    matrices = np.stack([np.cos(turn), -np.sin(turn), np.sin(turn), np.cos(turn)], axis=1)
    shifts = matrices.reshape(-1, 2, 2) @ -aln.table[:, _SHIFT, None]
    angles, transforms = np.zeros(len(images)), np.array([IDENTITY] * len(images))
    angles[sections], angles[dark] = aln.table[:, _TILT], [entry[2] for entry in aln.dark]
    transforms[sections] = np.concatenate([matrices, shifts[..., 0]], axis=1)
    settings, alignment = stacks.plain_settings(images, angles, transforms, binning)
    settings = replace(settings, excluded=frozenset(dark), thickness=aln.thickness)
    halves = stacks.halves_beside(stack, as_stored=True)
    return TiltSeries(stack.stem, path, images, settings, alignment, halves, texts=(path,))


def _sections(path: Path, aln: Aln) -> list[int]:
    """Give each line's image. Versions count from 0 or 1, and some do not count dark views."""
    listed = aln.table[:, _SECTION].astype(int)
    every = list(range(len(listed) + len(aln.dark)))
    by_angle, by_section = ([int(entry[column]) for entry in aln.dark] for column in (0, 1))
    for first, dark in ((1, by_section), (0, by_section), (0, by_angle)):
        if sorted(number - first for number in [*listed.tolist(), *dark]) == every:
            return list((listed - first).tolist())
    bright = sorted(set(every) - set(by_angle))
    if listed.tolist() == every[: len(listed)] and len(bright) == len(listed):
        return bright
    raise UserError(
        f"The SEC column and the DarkFrame lines of {path} do not name each image once."
    )
