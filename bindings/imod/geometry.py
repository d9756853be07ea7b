"""From the settings of `newstack` and `tilt` to where pixels and voxels lie."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.mrc.header import MAX_SIDE, MAX_VOXELS, MrcHeader, read_header
from emrestore.contract.errors import UserError
from emrestore.contract.geometry import TiltGeometry, imod_centre, translation, view_matrices
from emrestore.contract.tilt_series import Plan, Reconstruction, TiltSeries, reduced_axis
from emrestore.contract.volumes import Shape, describe

#: `imod_angles` of a tomogram that has been rotated to z-y-x.
ROTATED = (90, 0, 0, 0, 0, 0)


def make_plan(series: TiltSeries, binning: int | None = None) -> Plan:
    """Lay out the tomogram that IMOD would make, or the same field at another binning."""
    header, settings = read_header(series.stacks[0][0].path), series.reconstruction
    own_binning = series.alignment.binning if series.alignment else 1
    stated_size = header.voxel_size_angstrom or 1.0
    raw_size = series.pixel_size_angstrom or stated_size
    image_shape, to_raw, corner = _aligned_images(series, header)
    geometry, offset = _tomogram(settings, image_shape, local_scale(series))
    if not 0 < min(geometry.shape) <= max(geometry.shape) <= MAX_SIDE:
        raise UserError(
            f"{series.source} would give a tomogram of {describe(geometry.shape)}. Each side must "
            f"be from 1 to {MAX_SIDE:,} voxels: check the thickness, the binning and any SLICE."
        )
    geometry = replace(geometry, matrices=geometry.matrices[:, :, series.used])
    origin = np.append(np.array(header.imod_origin[:2]) * raw_size / stated_size, 0)
    origin -= raw_size * (np.append(corner, 0) + own_binning * offset)

    factor = (binning or own_binning) / own_binning
    geometry = geometry.coarsened(factor)
    to_raw = to_raw[series.used] @ translation([(factor - 1) / 2] * 2) @ np.diag([factor] * 2 + [1])
    size, trimmed = raw_size * own_binning * factor, (0, 0, 0)
    if series.trimming:
        box = tuple(
            slice(
                int(side.start / factor), max(int(side.stop / factor), int(side.start / factor) + 1)
            )
            for side in series.trimming
        )
        geometry = geometry.cropped(box)
        trimmed = box[0].start, box[1].start, box[2].start
        origin -= size * np.array(trimmed[::-1])
    if math.prod(geometry.shape) > MAX_VOXELS:
        raise UserError(
            f"{series.source} would give a tomogram of {describe(geometry.shape)}, over the limit "
            f"of {MAX_VOXELS:,} voxels. Raise --bin."
        )
    x, y, z = origin.tolist()
    return Plan(geometry, to_raw, binning or own_binning, trimmed, size, (x, y, z))


def local_scale(series: TiltSeries) -> float:
    """Give the aligned pixels to one of the local alignments', by the header that they knew."""
    if (local := series.reconstruction.local) is None:
        return 1.0
    size = read_header(series.stacks[0][0].path).voxel_size_angstrom or 1.0
    size *= series.alignment.binning if series.alignment else 1
    return local.scale or local.pixel_size_angstrom / size or 1.0


def rounding_matters(settings: Reconstruction) -> bool:
    """Tell whether IMOD 4 and IMOD 5 put this tomogram in different places."""
    return any(start < 0 and start % settings.image_binned for start in settings.subset_start)


def aligned_shape(raw_shape: Shape, transforms: NDArray[np.float64], binning: int) -> Shape:
    """Give the rows and columns that eTomo would choose: swapped if the images turn on a side."""
    shape = tuple(reduced_axis(size, binning)[0] for size in raw_shape)
    on_side = np.median(np.abs(transforms[:, 1]) - np.abs(transforms[:, 0])) > 0
    return shape[::-1] if on_side else shape


def _aligned_images(
    series: TiltSeries, header: MrcHeader
) -> tuple[Shape, NDArray[np.float64], NDArray[np.float64]]:
    """Give their shape, each one's map to the raw image, and their corner in raw pixels."""
    alignment, views = series.alignment, len(series.reconstruction.angles_deg)
    if alignment is None:
        return header.shape[1:], np.tile(np.eye(2, 3), (views, 1, 1)), np.zeros(2)
    binning = alignment.binning
    reduced, first = np.array([reduced_axis(size, binning) for size in header.shape[:0:-1]]).T
    size = np.array(alignment.shape[::-1]) if alignment.shape else reduced
    inverse = np.linalg.inv(alignment.transforms[:, :4].reshape(-1, 2, 2))
    centre = (size - 1) / 2 + alignment.transforms[:, 4:] / binning
    start = (reduced - 1) / 2 - (inverse @ centre[..., None])[..., 0]
    start = first + binning * start + (binning - 1) / 2
    to_raw = np.concatenate([binning * inverse, start[..., None]], axis=2)
    return tuple(size[::-1].tolist()), to_raw, first + binning * (reduced - size) / 2


def _tomogram(
    settings: Reconstruction, image_shape: Shape, scale: float
) -> tuple[TiltGeometry, NDArray[np.float64]]:
    """Give the geometry, and the `(x, y, z)` voxels by which its origin is off the images'."""
    binning, size = settings.image_binned, np.array(image_shape[::-1])
    width = settings.width // binning if settings.width else image_shape[1]
    first, last = (row // binning for row in settings.rows or (0, image_shape[0] * binning - 1))
    rows = min(last, image_shape[0] - 1) - first + 1
    shape = ((settings.thickness or 0) // binning, rows, width)
    shift_x, shift_z, axis = np.array([*settings.shift, settings.axis_offset]) / binning

    full = np.array(settings.full_image or size * binning)
    rounded = np.floor if settings.imod_version >= 5 else np.trunc
    subset = rounded(np.array(settings.subset_start) / binning)
    centre = (np.ceil(full / binning) - 1) / 2 - subset
    off_centre = (np.trunc((size[0] * binning - full[0]) / 2) + settings.subset_start[0]) / binning
    place = -imod_centre(shape) + (off_centre - shift_x - axis, 0, shift_z)
    place[1] = first - centre[1]

    tilts = settings.angles_deg + settings.angle_offset_deg
    x_tilts = np.zeros_like(tilts) - settings.x_axis_tilt_deg
    x_tilts += 0 if settings.x_tilts_deg is None else settings.x_tilts_deg
    local, z_factors, to_patches = settings.local, settings.z_factors, np.zeros((2, 4))
    if local:
        tilts, x_tilts = tilts + local.tilts_deg, x_tilts + local.x_tilts_deg
        z_factors = None if z_factors is None else local.z_factors
    matrices = view_matrices(tilts, x_tilts)
    matrices[..., 2] += 0 if z_factors is None else z_factors
    matrices[..., 0, 3] += axis
    if local:
        matrices = local.transforms[..., :4].reshape(*tilts.shape, 2, 2) @ matrices
        matrices[..., 3] += scale * local.transforms[..., 4:]
        start, spacing = np.floor(scale * np.array([local.start, local.spacing]) + 0.5)
        pixel = np.floor(place[0] + centre[0] + axis + 1.5), first + 1
        to_patches[:, :2], to_patches[:, 3] = np.eye(2), pixel + subset - start
        to_patches /= np.maximum(spacing, 1)[:, None]
    matrices = matrices @ translation(place)
    matrices[..., 3] += centre

    offset = size[0] // 2 - width // 2 - shift_x, first, shift_z - (shape[0] - shape[0] // 2)
    grid = matrices if local else matrices[None, None]
    return TiltGeometry(shape, image_shape, grid, to_patches), np.array(offset)
