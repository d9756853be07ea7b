"""Where a tomogram's voxels fall on the images of its tilt series."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TiltGeometry:
    """An aligned single-axis tilt series and its tomogram, with IMOD's centres.

    The tilt axis is y, and the tomogram is IMOD's rotated one, in z-y-x order. A voxel at
    `(x, z)` from the centre is seen at `x cos(t) + z sin(t)` from the images' centre column.
    """

    angles_deg: tuple[float, ...]
    width: int
    thickness: int

    @property
    def centre_x(self) -> float:
        """The voxel index of the tilt axis in x. For an odd width IMOD rounds it down."""
        return self.width // 2 - 0.5

    @property
    def centre_z(self) -> float:
        """The voxel index of the tilt axis in z. For an odd thickness IMOD rounds it up."""
        return (self.thickness + 1) // 2 - 0.5

    @property
    def centre_column(self) -> float:
        """The pixel index of the tilt axis in the images."""
        return (self.width - 1) / 2
