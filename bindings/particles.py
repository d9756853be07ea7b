"""The positions of particles in STAR files."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.relion import data_blocks, read_table
from emrestore.contract.errors import UserError
from emrestore.contract.image_names import stem_of
from emrestore.contract.positions import (
    CENTRED_COLUMNS,
    FIRST_CLASS,
    GRID_LINE,
    LABEL_COLUMN,
    NAME_COLUMNS,
    PLAIN_COLUMNS,
    SCORE_COLUMN,
    SIZE_COLUMN,
    Grid,
    Positions,
)
from emrestore.contract.text import read_text
from emrestore.contract.volumes import describe

_PIXEL_SIZES = (
    "rlnTomoTiltSeriesPixelSize",
    "rlnMicrographPixelSize",
    "rlnPixelSize",
    "rlnDetectorPixelSize",
    "rlnImagePixelSize",
)


@dataclass(frozen=True)
class StarPositions:
    """The rows of one tomogram or micrograph, by column in lower case."""

    path: Path
    name: str
    columns: dict[str, list[str]]
    #: The grid that our own files state.
    grid: Grid | None
    #: The name that the rows state. `name` is the file's own, if it holds one item.
    stated_name: str = ""

    def on(self, grid: Grid | None, pixel_size_angstrom: float | None) -> Positions:
        """Give the positions in a grid's voxels, given the pixel size of plain coordinates."""
        grid = grid or self.grid
        size = grid.voxel_size_angstrom if grid else None
        if not self.columns:
            return Positions.at([])
        is_own = self.grid is not None and grid is not None and self.grid.shape == grid.shape
        if grid and size and self._has(CENTRED_COLUMNS) and not (is_own or pixel_size_angstrom):
            points = self._numbers(CENTRED_COLUMNS) / size + np.divide(grid.shape, 2)
        elif self._has(PLAIN_COLUMNS[1:]):
            if not self._has(PLAIN_COLUMNS) and grid and grid.shape[0] > 1:
                raise UserError(f"{self.path} has no rlnCoordinateZ, which a stack needs.")
            if self.grid and grid and not (is_own or pixel_size_angstrom):
                raise UserError(
                    f"{self.path} was written for {describe(self.grid.shape)} pixels, and the "
                    f"image has {describe(grid.shape)}. Give its --positions-pixel-angstrom."
                )
            points = self._numbers(PLAIN_COLUMNS) * self._scale(size, pixel_size_angstrom)
        else:
            raise UserError(
                f"{self.path} gives positions in Å from the centre. They need an image with a "
                "pixel size, in its header or as --pixel-size-nm."
            )
        labels = self._numbers([LABEL_COLUMN], FIRST_CLASS)[:, 0]
        if not np.isin(labels, range(1, 256)).all():
            raise UserError(f"{LABEL_COLUMN} in {self.path} must be a whole number from 1 to 255.")
        sizes, scores = self._numbers([SIZE_COLUMN, SCORE_COLUMN], np.nan).T
        return Positions.at(points - self._shifts(size), labels, sizes=sizes, scores=scores)

    def _has(self, labels: Iterable[str]) -> bool:
        return all(label.lower() in self.columns for label in labels)

    def _numbers(self, labels: Sequence[str], default: float = 0) -> NDArray[np.float64]:
        table = np.full((len(next(iter(self.columns.values()))), len(labels)), float(default))
        for column, label in zip(table.T, labels):
            for row, text in enumerate(self.columns.get(label.lower(), ())):
                try:
                    column[row] = float(text)
                except ValueError:
                    column[row] = np.inf
                if not abs(column[row]) < 1e12:
                    raise UserError(f"{self.path}: {text[:40]!r} under {label} is not a number.")
        return table

    def _scale(self, size: float | None, given: float | None) -> float:
        """Programs mean different pixels by rlnCoordinateX, so another size is not guessed at."""
        if given:
            if not size:
                raise UserError("--positions-pixel-angstrom needs an image with a pixel size.")
            return given / size
        for label in _PIXEL_SIZES if size else ():
            stated = self._numbers([label])[0, 0]
            if stated and abs(stated / size - 1) > 0.01:
                raise UserError(
                    f"{self.path} has {label} {stated:g}, but the image's pixels are {size:g} Å. "
                    "Say which pixels its coordinates count, with --positions-pixel-angstrom."
                )
        return 1

    def _shifts(self, size: float | None) -> NDArray[np.float64]:
        """Give the offsets that a refinement has found. RELION has them in the particle's box."""
        shifts = self._numbers([f"rlnOrigin{axis}Angst" for axis in "XYZ"])
        if not shifts.any():
            return shifts
        if not size:
            raise UserError(f"The shifts in {self.path} need an image with a pixel size.")
        from scipy.spatial.transform import Rotation

        angles = self._numbers([f"rlnTomoSubtomogram{name}" for name in ("Rot", "Tilt", "Psi")])
        turned = Rotation.from_euler("ZYZ", angles, degrees=True).apply(shifts, inverse=True)
        return np.asarray(turned[:, ::-1] / size)


def read_star(path: Path) -> list[StarPositions]:
    """Read the positions of each tomogram or micrograph that a file names."""
    text = read_text(path)
    stated = GRID_LINE.search(text)
    grid = stated and Grid(tuple(map(int, stated.groups()[:3])), float(stated[4]) or None)
    blocks = data_blocks(text)
    wanted = re.compile(r"(?im)^[ \t]*_rln(CoordinateX|CenteredCoordinateXAngst)\b")
    found = [(name, block) for name, block in blocks if wanted.search(block)]
    if not found:
        raise UserError(
            f"{path} has no data block with rlnCoordinateX or rlnCenteredCoordinateXAngst."
        )
    if len(found) > 1:
        raise UserError(f"{path} has several data blocks of positions. Join them into one.")
    table, block = found[0]
    if not re.search(r"(?im)^[ \t]*(?!loop_)[^\s_#]|^[ \t]*_\S+[ \t]+[^\s#]", block):
        return [StarPositions(path, stem_of(path), {}, grid or None)]
    optics = {}
    if "optics" in dict(blocks):
        optics = {row.get("rlnOpticsGroup"): row.values for row in read_table(path, "optics")}
    groups: dict[str, list[dict[str, str]]] = {}
    for row in read_table(path, table):
        values = {**next(iter(optics.values()), {}), **row.values}
        values = {key.lower(): value for key, value in values.items()}
        name = next((values[key.lower()] for key in NAME_COLUMNS if key.lower() in values), "")
        groups.setdefault(name, []).append(values)
    return [
        StarPositions(
            path,
            _item_name(name) if len(groups) > 1 else stem_of(path),
            {key: [row[key] for row in rows] for key in rows[0]},
            grid or None,
            _item_name(name),
        )
        for name, rows in groups.items()
    ]


def _item_name(name: str) -> str:
    return re.sub(r"\.(tomostar|mrcs?|rec|st|tiff?|png)$", "", name.rpartition("/")[2], flags=re.I)
