"""RELION 5's tomograms.star, and the STAR file of each tilt series."""

from __future__ import annotations

import io
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import emtable
import numpy as np

from emrestore.bindings.imod.tables import check_views, numbers
from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import UserError
from emrestore.contract.geometry import imod_centre, view_matrices
from emrestore.contract.pairing import PairPaths
from emrestore.contract.text import read_text
from emrestore.contract.tilt_series import Alignment, Reconstruction, Section, Stack, TiltSeries

#: The column of each of our results.
COLUMNS = {
    "full": "rlnTomoReconstructedTomogram",
    "even": "rlnTomoReconstructedTomogramHalf1",
    "odd": "rlnTomoReconstructedTomogramHalf2",
    "denoised": "rlnTomoReconstructedTomogramDenoised",
}
_NAME, _BINNING, _PIXEL_SIZE = "rlnTomoName", "rlnTomoTomogramBinning", "rlnTomoTiltSeriesPixelSize"


@dataclass(frozen=True)
class Row:
    """One line of a table, by label in any letter case."""

    path: Path
    values: Mapping[str, str]

    def get(self, label: str) -> str | None:
        """Give a value, if the column is there."""
        return next((v for key, v in self.values.items() if key.lower() == label.lower()), None)

    def text(self, label: str) -> str:
        """Give a value that must be there."""
        if not (value := self.get(label)):
            raise UserError(f"{self.path} has no {label}.")
        return value

    def number(self, label: str, default: float | None = None) -> float:
        """Give a number, which must be there unless it has a default."""
        if default is not None and self.get(label) is None:
            return default
        values = numbers(self.text(label), f"{self.path}, {label}")
        if len(values) != 1:
            raise UserError(f"{self.path}: {label} is one number, not {self.text(label)!r}.")
        return values[0]

    def file(self, name: str) -> Path:
        """Find a file. Its path is from the RELION project, which is some folder above."""
        places = [folder / name for folder in self.path.absolute().parents] + [Path(name)]
        if found := next((place for place in places if place.is_file()), None):
            return found
        raise UserError(f"{self.path} names {name}, which is not in any folder above it.")


def data_blocks(text: str) -> list[tuple[str, str]]:
    """Give the name, in lower case, and the text of each data block."""
    _, *parts = re.split(r"(?im)^[ \t]*data_(\S*).*$", text)
    return [(name.lower(), block) for name, block in zip(parts[::2], parts[1::2])]


def read_table(path: Path, name: str) -> list[Row]:
    """Read one data block."""
    blocks = dict(data_blocks(read_text(path)))
    if name.lower() not in blocks:
        raise UserError(f"{path} has no block data_{name}, as a STAR file of RELION 5 has.")
    lines = [line.strip() for line in blocks[name.lower()].split("\n")]
    lines = [line for line in lines if line and line[0] != "#"]
    labels = [line for line in lines if line[0] == "_"]
    rows = [line for line in lines if line[0] != "_" and line.lower() != "loop_"]
    try:
        # emtable would cut a long row short, and it reads quotes only if the first row has any.
        if any(len(shlex.split(row)) != len(labels) for row in rows):
            raise ValueError(f"a row does not have {len(labels)} values")
        block = ["data_", *["loop_"] * bool(rows), *labels, *(f'{row}""' for row in rows)]
        table = emtable.Table()
        table.readStar(io.StringIO("\n".join(block)), guessType=False)
    except (ValueError, IndexError, TypeError) as error:
        raise UserError(f"data_{name} of {path} cannot be read: {error}.") from error
    if not (labels and len(table)):
        raise UserError(f"data_{name} of {path} is empty.")
    return [Row(path, row._asdict()) for row in table]


def read_tomograms(path: Path) -> dict[str, Row]:
    """Read a tomograms.star, by a name for each tomogram that is safe in a path."""
    rows = read_table(path, "global")
    named = {row.text(_NAME).replace("/", "_"): row for row in rows}
    if len(named) < len(rows):
        raise UserError(f"Two tomograms of {path} have the same {_NAME}.")
    return named


def half_tomograms(name: str, row: Row) -> PairPaths | None:
    """Give the half tomograms that RELION has made, if it has."""
    even, odd = row.get(COLUMNS["even"]), row.get(COLUMNS["odd"])
    return PairPaths(name, row.file(even), row.file(odd)) if even and odd else None


def read_series(name: str, row: Row, binning: int | None, thickness: int | None) -> TiltSeries:
    """Read a tomogram's tilt series. Each voxel lies where RELION's coordinates put it."""
    path = row.file(row.text("rlnTomoTiltSeriesStarFile"))
    views, pixel_size = read_table(path, row.text(_NAME)), row.number(_PIXEL_SIZE)
    check_views(path, len(views))
    if pixel_size <= 0:
        raise UserError(f"{row.path} has a {_PIXEL_SIZE} of {pixel_size:g}.")
    full, even, odd = (_stack(views, f"rlnMicrographName{half}") for half in ("", "Even", "Odd"))
    if not (full or (even and odd)):
        raise UserError(f"{path} has no rlnMicrographName. Run motion correction first.")
    tilts, turns = (np.array([v.number(f"rlnTomo{k}") for v in views]) for k in ("YTilt", "ZRot"))
    x_tilts = np.array([view.number("rlnTomoXTilt", 0) for view in views])
    shifts = np.array([[v.number(f"rlnTomo{a}ShiftAngst") for a in "XY"] for v in views])

    raw = np.array(read_header((full or even)[0].path).shape[:0:-1])
    field = raw[::-1] if np.median(np.abs(np.sin(np.deg2rad(turns)))) > 0.5**0.5 else raw
    size = np.array([row.number(f"rlnTomoSize{a}", n) for a, n in zip("XYZ", [*field, 0])], int)
    size[2] = thickness or size[2]
    binning = binning or max(1, round(row.number(_BINNING, 1)))
    shape = int(size[2]) // binning, *(int(n / binning + 0.5) for n in size[1::-1])
    # RELION's voxel i is at i × binning, and it turns about size // 2, on image and tomogram.
    centre = binning * imod_centre(shape) - size // 2
    cosine, sine = np.cos(np.deg2rad(turns)), np.sin(np.deg2rad(turns))
    matrices = np.stack([cosine, sine, -sine, cosine], axis=1)
    on_raw = shifts / pixel_size + raw // 2 - (raw - 1) / 2
    moved = (matrices.reshape(-1, 2, 2) @ on_raw[..., None])[..., 0]
    moved += view_matrices(tilts, x_tilts)[..., :3] @ centre
    settings = Reconstruction(tilts, int(size[2]) or None, binning, x_tilts_deg=x_tilts)
    alignment = Alignment(np.concatenate([matrices, -moved], axis=1), binning, shape=shape[1:])
    series = TiltSeries(name, row.path, full, settings, alignment, texts=(row.path, path))
    return replace(
        series, halves=(even, odd) if even and odd else None, pixel_size_angstrom=pixel_size
    )


def _stack(views: Sequence[Row], label: str) -> Stack:
    if views[0].get(label) is None:
        return ()
    names = (re.split(r"^(\d{1,9})@", re.sub(r":mrcs?$", "", view.text(label))) for view in views)
    return tuple(
        Section(views[0].file(parts[-1]), int(parts[1]) - 1 if parts[1:] else 0, as_stored=True)
        for parts in names
    )


def with_results(row: Row, tomograms: Mapping[str, Path], made_here: bool) -> dict[str, str]:
    """Put tomograms into a row, by their key in `COLUMNS`, with the size and binning they have.

    Only those that were `made_here`, from this row, may have another thickness than it says.
    """
    first, values = next(iter(tomograms.values())), dict(row.values)
    header, earlier = read_header(first), row.number(_BINNING, 0)
    binning = (header.voxel_size_angstrom or 0) / row.number(_PIXEL_SIZE) or earlier or 1
    if abs(earlier / binning - 1) > 1e-3:
        # The row's earlier tomograms are on another grid.
        values = {key: value for key, value in values.items() if key not in COLUMNS.values()}
        values[_BINNING] = f"{binning:.6g}"
    for axis, voxels in zip("ZYX", header.shape):
        label = f"rlnTomoSize{axis}"
        if abs(row.number(label, 0) / binning - voxels) > 1.5:
            if row.get(label) and not made_here:
                raise UserError(f"{first} does not have the {label} that {row.path} gives it.")
            values[label] = str(round(voxels * binning))
    return values | {COLUMNS[role]: str(path.absolute()) for role, path in tomograms.items()}


def star_text(rows: Sequence[Mapping[str, str]]) -> str:
    """Write a tomograms.star with the columns that all rows have."""
    columns = [key for key in rows[0] if all(key in row for row in rows)]
    table, text = emtable.Table(columns=columns), io.StringIO()
    for row in rows:
        if odd := [row[key] for key in columns if re.search(r'["\n]', row[key])]:
            raise UserError(f"A STAR file cannot hold {odd[0]!r}. Choose another name.")
        table.addRow(
            *(row[k] if re.fullmatch(r"[^\s'#]+", row[k]) else f'"{row[k]}"' for k in columns)
        )
    text.write("# version 50001\n")
    table.writeStar(text, tableName="global")
    return text.getvalue()
