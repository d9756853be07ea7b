"""The positions of particles, and the STAR file in which we write them."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass
from typing import Any, Sequence

import emtable
import numpy as np
from numpy.typing import NDArray

from emrestore.contract.errors import UserError
from emrestore.contract.image_names import IMAGE_ENDING
from emrestore.contract.volumes import Shape, describe

POSITIONS_ENDING = re.compile(r"\.(star|mod|fid)$", re.IGNORECASE)
LABELS_ENDING = re.compile(f"{IMAGE_ENDING.pattern}|{POSITIONS_ENDING.pattern}", re.IGNORECASE)
#: The first number of a class. Labels have 0 for unlabelled and 1 for the background.
FIRST_CLASS = 2
#: The columns of a STAR file that are ours.
LABEL_COLUMN, SIZE_COLUMN = "emrestoreLabel", "emrestoreVoxels"
SCORE_COLUMN = "rlnAutopickFigureOfMerit"
PLAIN_COLUMNS = [f"rlnCoordinate{axis}" for axis in "ZYX"]
CENTRED_COLUMNS = [f"rlnCenteredCoordinate{axis}Angst" for axis in "ZYX"]
NAME_COLUMNS = ("rlnTomoName", "rlnMicrographName")
#: The comment by which our STAR files state their grid.
GRID_LINE = re.compile(
    r"(?m)^# Grid in z, y, x: (\d{1,9}) (\d{1,9}) (\d{1,9}) of (\d{1,9}\.\d+) A$"
)
# A point on a face is up to a voxel outside, by some programs' conventions.
_SLACK = 1.0


@dataclass(frozen=True)
class Positions:
    """Points as `(n, 3)` indices in z, y and x. A voxel's centre is a whole number.

    What is not known of a point is NaN.
    """

    points: NDArray[np.float64]
    labels: NDArray[np.int64]
    radii: NDArray[np.float64]
    #: The voxels of the component that each was found as, and their mean probability.
    sizes: NDArray[np.float64]
    scores: NDArray[np.float64]

    @classmethod
    def at(
        cls,
        points: Any,
        labels: Any = FIRST_CLASS,
        radii: Any = np.nan,
        sizes: Any = np.nan,
        scores: Any = np.nan,
    ) -> Positions:
        """Take a value for each point, or one for all."""
        places = np.array(points, np.float64).reshape(-1, 3)
        radii, sizes, scores = (np.full(len(places), v, float) for v in (radii, sizes, scores))
        return cls(places, np.full(len(places), labels, np.int64), radii, sizes, scores)

    @classmethod
    def joined(cls, parts: Sequence[Positions]) -> Positions:
        """Put lists together."""
        columns = zip(*(vars(part).values() for part in [cls.at([]), *parts]))
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, chosen: Any) -> Positions:
        return Positions(*(column[chosen] for column in vars(self).values()))

    def check_inside(self, shape: Shape, name: str, image: str) -> None:
        """Refuse points that do not lie in a volume."""
        inside = (self.points >= -_SLACK) & (self.points <= np.add(shape, _SLACK - 1))
        outside = self.points[~inside.all(axis=1)]
        if len(outside):
            z, y, x = outside[0]
            raise UserError(
                f"{len(outside)} of the {len(self)} positions in {name} lie outside {image}, which "
                f"is {describe(shape)} in z, y and x. The first is at z={z:g}, y={y:g}, x={x:g}. "
                "Check that they were picked in this volume, and at this binning."
            )


@dataclass(frozen=True)
class Grid:
    """What files of positions need to know of the image that they belong to."""

    #: As `(z, y, x)`, with any data bar.
    shape: Shape
    voxel_size_angstrom: float | None = None
    #: An MRC header's spacing, origin and angles in x, y and z, as IMOD reads them.
    imod_frame: tuple[Sequence[float], Sequence[float], Sequence[float]] | None = None
    #: Whether IMOD reverses the rows on reading, as it does for TIFF and PNG.
    imod_flips_rows: bool = False


def ball_voxels(radius: float, axes: int) -> float:
    """Give the volume of a ball, or the area of a disc."""
    return np.pi * radius**axes * (4 / 3 if axes == 3 else 1)


def ball_radii(sizes: Any, axes: int) -> Any:
    """Give the radii of balls, or discs, of some sizes."""
    return (np.asarray(sizes) / ball_voxels(1, axes)) ** (1 / axes)


def star_text(positions: Positions, name: str, grid: Grid) -> str:
    """Write positions in voxels from 0 and, for RELION 5, in Å from the centre."""
    is_flat, size = grid.shape[0] == 1, grid.voxel_size_angstrom
    columns = dict(zip(PLAIN_COLUMNS[::-1][: 3 - is_flat], positions.points.T[::-1]))
    if size and not is_flat:
        centred = (positions.points - np.divide(grid.shape, 2)) * size
        columns.update(zip(CENTRED_COLUMNS[::-1], centred.T[::-1]))
    columns[SCORE_COLUMN], columns[SIZE_COLUMN] = positions.scores, positions.sizes
    columns = {key: column for key, column in columns.items() if not np.isnan(column).any()}
    columns[LABEL_COLUMN] = positions.labels.astype(float)
    name = re.sub(r"""[\s"'#]""", "_", name).lstrip("_")
    labels = [NAME_COLUMNS[is_flat], *columns]
    table, text = emtable.Table(columns=labels), io.StringIO()
    for row in zip(*(column.round(3).tolist() for column in columns.values())):
        table.addRow(name or "image", *(f"{value:.12g}" for value in row))
    text.write(f"# Grid in z, y, x: {' '.join(map(str, grid.shape))} of {size or 0:.5f} A\n")
    table.writeStar(text, tableName="particles")
    if not len(positions):
        # emtable leaves out the columns of an empty table.
        text.write("".join(["loop_\n", *(f"_{label}\n" for label in labels)]))
    return text.getvalue()
