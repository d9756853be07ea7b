"""IMOD's files of numbers: angles, transforms, Z factors and local alignments."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from emrestore.contract.errors import UserError
from emrestore.contract.text import SMALL_MIB, read_text
from emrestore.contract.tilt_series import LocalAlignments

MAX_VIEWS = 1000
# Enough for 30 by 30 patches of 121 views.
_LOCAL_MIB = 16
IDENTITY = (1.0, 0.0, 0.0, 1.0, 0.0, 0.0)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_VIEW_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def check_views(path: Path, views: int) -> None:
    """Refuse a tilt series that is over the limit."""
    if views > MAX_VIEWS:
        raise UserError(f"{path} has {views:,} views, over the limit of {MAX_VIEWS:,}.")


def words(text: str) -> list[str]:
    """Split values at spaces, commas and semicolons."""
    return re.findall(r"""[^\s,;"']+""", text.replace("−", "-"))


def numbers(text: str, where: str) -> list[float]:
    """Read a line's numbers. `where` names the line in a message."""
    values = words(text)
    for word in values:
        if not (_NUMBER.fullmatch(word) and abs(float(word)) < 1e12):
            raise UserError(f"{where}: {word[:40]!r} is not a number.")
    return [float(word) for word in values]


def read_rows(path: Path, most_mib: int = SMALL_MIB) -> dict[int, list[float]]:
    """Read each line's numbers, by line number. Comments, blank lines and titles are left out."""
    rows: dict[int, list[float]] = {}
    for number, line in enumerate(read_text(path, most_mib).split("\n"), 1):
        line = line.partition("#")[0]
        is_title = not rows and re.match(r"""\s*["']?(?!nan|inf)[^\W\d]""", line, re.IGNORECASE)
        if words(line) and not is_title:
            if re.search(r"\d,\d", line) and "." not in line:
                raise UserError(
                    f"{path}, line {number}: the comma in {line.strip()[:40]!r} may be a decimal "
                    "comma. Write decimal points, and spaces between values."
                )
            rows[number] = numbers(line, f"{path}, line {number}")
    if not rows:
        raise UserError(f"{path} holds no numbers.")
    return rows


def read_table(path: Path, columns: int, what: str) -> NDArray[np.float64]:
    """Read a line of `columns` numbers for each view."""
    rows = read_rows(path)
    check_views(path, len(rows))
    for number, row in rows.items():
        if len(row) != columns:
            raise UserError(f"{path}, line {number}, has {len(row)} values, but {what}.")
    return np.array(list(rows.values()))


def read_angles(path: Path) -> NDArray[np.float64]:
    """Read angles in degrees: one a line, all on one line, or the first of several columns."""
    rows = list(read_rows(path).values())
    table = np.array(rows).T if len(rows) == 1 else read_table(path, len(rows[0]), "others differ")
    angles: NDArray[np.float64] = table[:, 0]
    check_views(path, len(angles))
    if table.shape[1] > 1 and angles[0] in (0, 1) and (np.diff(angles) == 1).all():
        raise UserError(f"The first column of {path} counts the views. Leave only the angles.")
    if np.abs(angles).max() > 180:
        raise UserError(f"{path} holds {np.abs(angles).max():g}, which is no tilt in degrees.")
    return angles


def read_transforms(path: Path) -> NDArray[np.float64]:
    """Read an .xf file as `(view, 6)`."""
    what = "an .xf line has 6. Warping transforms are not supported"
    transforms = read_table(path, 6, what)
    areas = np.abs(np.linalg.det(transforms[:, :4].reshape(-1, 2, 2)))
    if (wrong := np.flatnonzero((areas < 1 / 16) | (areas > 16))).size:
        raise UserError(
            f"Transform {wrong[0] + 1} of {path} scales areas by {areas[wrong[0]]:g}. "
            "Its first four numbers should be close to a rotation."
        )
    return transforms


def read_local(path: Path, views: int, scale: float | None) -> LocalAlignments:
    """Read a `LOCALFILE`, whose oldest form ends its first line after six numbers."""
    head, *rows = read_rows(path, _LOCAL_MIB).values()
    across, down, x, y, step_x, step_y, has_x_tilts, pixel_size, has_z = [*head, *[0.0] * 9][:9]
    if min(across, down) < 2 or across % 1 or down % 1:
        raise UserError(
            f"{path} is not a LOCALFILE: it does not begin with 2 by 2 patches or more."
        )
    sizes = np.array([1, bool(has_x_tilts), 2 * bool(has_z), 6]) * views
    values = np.array([value for row in rows for value in row])
    if len(values) != across * down * sizes.sum():
        raise UserError(
            f"{path} has {len(values):,} numbers, but {across:g} by {down:g} patches of {views} "
            f"views need {across * down * sizes.sum():,.0f}."
        )
    grid = int(down), int(across), views
    tilts, x_tilts, z_factors, transforms = (
        part.reshape(*grid, columns) if part.size else np.zeros((*grid, columns))
        for part, columns in zip(
            np.split(values.reshape(math.prod(grid[:2]), -1), sizes.cumsum()[:-1], axis=1),
            (1, 1, 2, 6),
        )
    )
    arrays = tilts[..., 0], x_tilts[..., 0], z_factors, transforms
    return LocalAlignments(path, (x, y), (step_x, step_y), pixel_size, *arrays, scale)


def view_list(text: str, views: int, where: str) -> frozenset[int]:
    """Read a list such as `1-2,14`, and count its views from 0."""
    found: set[int] = set()
    for word in words("-".join(part.strip() for part in re.split("[-–]", text))):
        if not (match := _VIEW_RANGE.fullmatch(word)):
            raise UserError(f"{where}: {word[:40]!r} is not a view or a range, as in 1-2,14.")
        first, last = sorted(int(end or match[1]) for end in match.groups())
        if first < 1 or last > views:
            raise UserError(f"{where} has {word}, but the views are counted from 1 to {views}.")
        found.update(range(first - 1, last))
    return frozenset(found)


def view_list_text(views: Iterable[int]) -> str:
    """Write views that are counted from 0 as IMOD lists them."""
    return ",".join(str(view + 1) for view in sorted(views))


def table_text(table: ArrayLike) -> str:
    """Write a line for each view."""
    rows: NDArray[Any] = np.asarray(table)
    lines = (" ".join(f"{value:13.7f}" for value in row) for row in rows.reshape(len(rows), -1))
    return "".join(f"{line}\n" for line in lines)
