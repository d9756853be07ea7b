"""IMOD's defocus files, as `ctfplotter` writes them and `ctfphaseflip` reads them."""

from __future__ import annotations

import math
import statistics
from pathlib import Path
from typing import NamedTuple

from emrestore.bindings.imod.tables import read_rows
from emrestore.contract.errors import UserError

# What the first number of a version 3 file is a sum of.
_ASTIGMATISM, _PHASE_SHIFT, _PHASE_IN_RADIANS, _CUT_ON = 1, 4, 8, 32
_USUAL_UM = (0.02, 50)


class Defocus(NamedTuple):
    """The median over a series' views. `phase_shift_deg` is None if the file has none."""

    defocus_um: float
    phase_shift_deg: float | None


def read_defocus(path: Path) -> Defocus:
    """Read lines of two views, two angles and nanometres. The first may end in a version."""
    rows, flags = read_rows(path), 0
    first = next(iter(rows))
    if len(rows[first]) == 6 and rows[first][5] == 3:
        flags = int(rows.pop(first)[0])
    elif len(rows[first]) == 6 and rows[first][5] in (1, 2):
        rows[first].pop()
    phase_column = 7 if flags & _ASTIGMATISM else 5
    columns = phase_column + bool(flags & _PHASE_SHIFT) + bool(flags & _CUT_ON)
    if not rows:
        raise UserError(f"{path} has a first line, but no defocus.")
    for number, row in rows.items():
        if len(row) != columns or row[0] % 1 or row[1] % 1:
            raise UserError(
                f"{path}, line {number}, is not a line of an IMOD defocus file. That would have "
                f"{columns} values here: two views, two angles, and the defocus in nanometres."
            )
    # A view without astigmatism has 0 for its second defocus.
    defocus_um = statistics.median(
        (row[4] + row[5]) / 2000 if flags & _ASTIGMATISM and row[5] else row[4] / 1000
        for row in rows.values()
    )
    if not (0 if flags & _PHASE_SHIFT else _USUAL_UM[0]) <= defocus_um <= _USUAL_UM[1]:
        raise UserError(
            f"{path} gives a defocus of {defocus_um:g} µm. It should hold nanometres, with "
            "underfocus positive."
        )
    if not flags & _PHASE_SHIFT:
        return Defocus(defocus_um, None)
    phase = statistics.median(row[phase_column] for row in rows.values())
    return Defocus(defocus_um, math.degrees(phase) if flags & _PHASE_IN_RADIANS else phase)


def defocus_text(defocus_um: float, phase_shift_deg: float) -> str:
    """Write a file with one defocus for all views."""
    return f"{_PHASE_SHIFT} 0 0. 0. 0 3\n1 1 0. 0. {1000 * defocus_um:.1f} {phase_shift_deg:.2f}\n"
