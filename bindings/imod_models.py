"""The positions of particles in IMOD models.

IMOD has the centre of the first voxel at x = 0.5, y = 0.5 and z = 0, with y counted upwards.
"""

import io
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc.header import unreadable
from emrestore.contract.errors import UserError
from emrestore.contract.overlays import class_colour
from emrestore.contract.positions import FIRST_CLASS, Grid, Positions

_FIRST_VOXEL = np.array([0.5, 0.5, 0])
_MAX_BYTES = 2**26
_NANOMETRES = -9


class _WholeReads(io.BytesIO):
    """imodmodel would read on for ever in a file that has lost its end."""

    def read(self, size: int | None = -1) -> bytes:
        content = super().read(size)
        if len(content) < (size or 0):
            raise ValueError("it ends too early")
        return content


@dataclass(frozen=True)
class ModelPositions:
    """The points of a model. Its first object is class 2, the next class 3, and so on."""

    path: Path
    name: str
    model: Any
    #: Models do not say whether the rows of their image were reversed.
    grid: Grid | None = None

    def on(self, grid: Grid | None, _pixel_size_angstrom: float | None) -> Positions:
        """Give the positions in a grid's voxels, where 3dmod would show them."""
        parts = []
        for label, one in enumerate(self.model.objects, start=FIRST_CLASS):
            for contour in one.contours:
                points = np.reshape(contour.points, (-1, 3))
                is_outline = len(points) > 2 and not np.ptp(points, axis=0).all()
                if is_outline and not one.header.flags.scattered:
                    raise UserError(
                        f"Object {label - 1} of {self.path} holds outlines. Paint them into a mask "
                        "with imodmop or, if they are particles, make the object scattered."
                    )
                sizes = (
                    -np.ones(len(points)) if contour.point_sizes is None else contour.point_sizes
                )
                radii = np.where(sizes < 0, one.header.pdrawsize, sizes)
                parts.append(Positions.at(points, label, np.where(radii > 0, radii, np.nan)))
        found = Positions.joined(parts)
        if not np.isfinite(found.points).all() or (found.labels > 255).any():
            raise UserError(f"{self.path} has points that are not finite, or over 254 objects.")
        points, zoom = self._in_frame(found.points, grid)
        points = points - _FIRST_VOXEL
        if grid and grid.imod_flips_rows:
            points[:, 1] = grid.shape[1] - 1 - points[:, 1]
        return Positions.at(points[:, ::-1], found.labels, found.radii * zoom)

    def _in_frame(self, points: NDArray[Any], grid: Grid | None) -> tuple[NDArray[Any], float]:
        """Follow the binning, trimming and rotation between the model's image and this one."""
        header, old = self.model.header, self.model.minx
        size = [header.xmax, header.ymax, header.zmax]
        if header.flags.model_last_viewed_onYZ_flipped_or_rotated:
            points, size = points[:, [0, 2, 1]], [size[0], size[2], size[1]]
        if not (old and grid and grid.imod_frame) or tuple(size[::-1]) == tuple(grid.shape):
            return points, 1
        scale, origin, angles = grid.imod_frame
        # A spacing of exactly 1 is one that a header lacks.
        if (old.cscale[0] == 1) != (scale[0] == 1):
            return points, 1
        places = points * old.cscale - old.ctrans
        if header.flags.current_tilt_angles_are_stored_correctly:
            from scipy.spatial.transform import Rotation

            was, now = (Rotation.from_euler("zyx", a[::-1], True) for a in (old.crot, angles))
            places = (now * was.inv()).apply(places)
        return (places + origin) / scale, old.cscale[0] / scale[0]


def read_model(path: Path) -> ModelPositions:
    """Read a binary model."""
    from imodmodel.parsers import parse_model

    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is over the limit of 64 MiB for an IMOD model.")
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    if not content.startswith(b"IMOD"):
        raise UserError(f"{path} is not a binary IMOD model. Save it from 3dmod or point2model.")
    try:
        return ModelPositions(path, path.stem, parse_model(_WholeReads(content)))
    except (ValueError, IndexError, MemoryError, struct.error) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} cannot be read as an IMOD model: {cause}.") from error


def model_bytes(positions: Positions, labels: Sequence[int], grid: Grid) -> bytes:
    """Write an object of scattered spheres for each class."""
    from imodmodel import models, writers

    points = positions.points[:, ::-1].copy()
    if grid.imod_flips_rows:
        points[:, 1] = grid.shape[1] - 1 - points[:, 1]
    model = models.ImodModel()
    model.header.zmax, model.header.ymax, model.header.xmax = grid.shape
    if grid.voxel_size_angstrom:
        model.header.pixelsize, model.header.units = grid.voxel_size_angstrom / 10, _NANOMETRES
    for index, label in enumerate(labels):
        own = positions.labels == label
        one = models.Object(color=class_colour(index))
        one.header.name = f"class {label}"
        one.header.flags.scattered = one.header.flags.open = True
        if own.any():
            one.header.pdrawsize = max(1, round(float(np.median(positions.radii[own]))))
            one.contours.append(models.Contour(points=points[own] + _FIRST_VOXEL))
        model.objects.append(one)
    if grid.imod_frame:
        scale, origin, angles = map(tuple, grid.imod_frame)
        model.minx = models.MINX(
            oscale=(1, 1, 1),
            otrans=origin,
            orot=(0, 0, 0),
            cscale=scale,
            ctrans=origin,
            crot=angles,
        )
        model.header.flags.current_tilt_angles_are_stored_correctly = True
        model.header.flags.otrans_has_image_origin_values = True
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `dict` method")
        writers.write_model(content, model)
    return content.getvalue()
