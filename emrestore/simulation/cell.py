"""A cell-like density: vesicles, filaments, particles and gold beads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

Density = NDArray[np.float32]
Point = NDArray[np.float64]

# Counts in a cube of 1000 Å, at an abundance of 1.
_VESICLES = 1.2
_FILAMENTS = 1.0
_PARTICLES = 60.0
_PLACEMENT_ATTEMPTS = 8
_PROTEIN_RADII_ANGSTROM = (45.0, 60.0, 80.0, 120.0)
_PROTEIN_AXES = np.array([1, 0.85, 0.7])
_BEAD_RADIUS_ANGSTROM = 50.0
_GOLD_OVER_PROTEIN = 25.0


class Cell(NamedTuple):
    """A density, and where its particles are."""

    density: Density
    #: The `(n, 3)` centres of each kind of particle, as `(z, y, x)` indices. Heaviest kind first.
    centres: list[Point]


def cell_density(
    shape: tuple[int, int, int], voxel_size_angstrom: float, rng: np.random.Generator, **more: Any
) -> Density:
    """Give only the density of `draw_cell`."""
    return draw_cell(shape, voxel_size_angstrom, rng, **more).density


def draw_cell(
    shape: tuple[int, int, int],
    voxel_size_angstrom: float,
    rng: np.random.Generator,
    *,
    membranes: float = 1,
    filaments: float = 1,
    particles: float = 1,
    beads: int = 0,
    maps: Sequence[Density] = (),
) -> Cell:
    """Draw a `(z, y, x)` density that is 0 in the ice and about 1 in protein.

    `membranes`, `filaments` and `particles` scale how many there are. `maps`, at the scene's
    voxel size and zero in their solvent, replace the built-in particles.
    """
    density = np.zeros(shape, np.float32)
    cubes = density.size * (voxel_size_angstrom / 1000) ** 3
    for _ in range(int(np.ceil(membranes * _VESICLES * cubes))):
        for _attempt in range(_PLACEMENT_ATTEMPTS):
            if _add_vesicle(density, voxel_size_angstrom, rng):
                break
    for _ in range(int(np.ceil(filaments * _FILAMENTS * cubes))):
        _add_filament(density, voxel_size_angstrom, rng)
    species = list(maps) or _proteins(voxel_size_angstrom)
    centres: list[list[Point]] = [[] for _ in species]
    for _ in range(int(np.ceil(particles * _PARTICLES * cubes))):
        kind, centre = rng.integers(len(species)), rng.uniform(0, shape)
        if _add_particle(density, species[kind], centre, rng):
            centres[kind].append(centre)
    for _ in range(beads):
        radius = _BEAD_RADIUS_ANGSTROM / voxel_size_angstrom
        box, offsets = _around(density, rng.uniform(0, shape), radius + 1)
        density[box] += _GOLD_OVER_PROTEIN * np.clip(radius + 0.5 - _length(offsets), 0, 1)
    by_mass = np.argsort([-one.sum() for one in species], kind="stable")
    return Cell(density, [np.reshape(centres[kind], (-1, 3)) for kind in by_mass])


def as_particle(density_map: Density, zoom: float) -> Density:
    """Bring a user's map to the scene's voxel size and to the density of protein."""
    if zoom < 1:
        density_map = ndimage.gaussian_filter(density_map, 0.4 * np.sqrt(zoom**-2 - 1))
    shape = np.maximum(2, np.round(np.multiply(density_map.shape, zoom))).astype(int)
    centres = (np.array(density_map.shape) - 1) / 2 - (shape - 1) / 2 / zoom
    scaled = ndimage.affine_transform(density_map, [1 / zoom] * 3, centres, tuple(shape), order=1)
    particle = np.maximum(scaled, 0) / max(scaled.max(), 1e-30)
    # A cube that holds the diagonal of the dense part lets the particle turn without being cut.
    dense = np.argwhere(particle > 0.05) - (shape - 1) / 2
    side = 2 * np.linalg.norm(dense, axis=1).max(initial=0) + 3
    padded: Density = np.pad(particle, [(max(0, int(side - n + 1) // 2),) * 2 for n in shape])
    return padded / np.float32(particle[particle > 0.3].mean() if len(dense) else 1)


def _around(density: Density, centre: Point, reach: float) -> tuple[tuple[slice, ...], Density]:
    """Give the box within `reach` voxels of a point, and its voxels' `(z, y, x, 3)` offsets."""
    low = np.clip(np.floor(centre - reach), 0, density.shape).astype(int)
    high = np.clip(np.ceil(centre + reach) + 1, 0, density.shape).astype(int)
    axes = [(np.arange(a, b) - c).astype(np.float32) for a, b, c in zip(low, high, centre)]
    return tuple(map(slice, low, high)), np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def _length(vectors: Density) -> Density:
    return np.asarray(np.sqrt(np.einsum("...i,...i", vectors, vectors)))


def _ridge(distance_angstrom: Density, sigma_angstrom: float, voxel_size: float) -> Density:
    """Give a Gaussian sheet, blurred by the voxel so that it keeps its mass and does not alias."""
    sigma = float(np.hypot(sigma_angstrom, 0.4 * voxel_size))
    exponent = np.minimum((distance_angstrom / sigma) ** 2, 60)
    return np.asarray(sigma_angstrom / sigma * np.exp(-0.5 * exponent))


def _add_vesicle(density: Density, voxel_size: float, rng: np.random.Generator) -> bool:
    """Add an ellipsoidal bilayer at a random place, unless it would cut another."""
    radii = rng.uniform(150, 450) * rng.uniform(0.8, 1.25, 3)
    centre = rng.uniform(0, density.shape)
    box, offsets = _around(density, centre, (radii.max() + 60) / voxel_size)
    to_unit_sphere = Rotation.random(random_state=rng).as_matrix() * voxel_size / radii
    unit_radius = np.maximum(_length(offsets @ to_unit_sphere.astype(np.float32)), 1e-3)
    from_midplane = _length(offsets) * voxel_size * (1 - 1 / unit_radius)
    bilayer = _ridge(np.abs(from_midplane) - 19, 8, voxel_size)
    if np.any(bilayer * density[box] > 0.05):
        return False
    density[box] += 1.2 * bilayer
    return True


def _add_filament(density: Density, voxel_size: float, rng: np.random.Generator) -> None:
    """Add a gently curved tube with a helical ripple: a microtubule, or an actin-like rod."""
    radius, wall, pitch = ((105.0, 16.0, 120.0), (18.0, 14.0, 180.0))[rng.integers(2)]
    direction = rng.normal(size=3) * (0.25, 1, 1)
    direction /= np.linalg.norm(direction)
    side = np.cross(direction, rng.normal(size=3))
    side /= np.linalg.norm(side)
    frame = (np.stack([direction, side, np.cross(direction, side)], 1) * voxel_size).astype("f4")
    half_length, curvature = rng.uniform(600, 1500), rng.uniform(0, 1e-4)
    centre = rng.uniform(0, density.shape)
    reach = (radius + 4 * wall + 100) / voxel_size + 2
    for distance in np.arange(-half_length, half_length, 100.0):
        bend = distance * direction + curvature * distance**2 * side
        box, offsets = _around(density, centre + bend / voxel_size, reach)
        along, u, v = np.moveaxis((offsets + (bend / voxel_size).astype("f4")) @ frame, -1, 0)
        u = u - curvature * along**2
        ripple = 0.8 + 0.2 * np.cos(2 * np.pi * along / pitch + 3 * np.arctan2(v, u))
        tube = _ridge(np.hypot(u, v) - radius, wall, voxel_size) * ripple
        density[box] = np.maximum(density[box], tube * (np.abs(along) < half_length))


def _proteins(voxel_size: float) -> list[Density]:
    """Make lumpy particles. They are the same in every scene, as a cell's species are."""
    rng = np.random.default_rng(0)
    species = []
    for radius in _PROTEIN_RADII_ANGSTROM:
        side = 2 * int((radius + 50) / voxel_size) + 3
        protein = np.zeros((side,) * 3, np.float32)
        for _ in range(int(1.5 * (radius / 25) ** 3)):
            place = rng.normal(size=3)
            place *= radius * rng.uniform() ** 0.5 / np.linalg.norm(place) * _PROTEIN_AXES
            box, offsets = _around(protein, side // 2 + place / voxel_size, 50 / voxel_size + 1)
            protein[box] += _ridge(_length(offsets) * voxel_size, 14, voxel_size)
        species.append(np.tanh(1.3 * protein))
    return species


def _add_particle(
    density: Density, particle: Density, centre: Point, rng: np.random.Generator
) -> bool:
    """Add a turned copy, unless something else is already there."""
    box, offsets = _around(density, centre, max(particle.shape) / 2)
    turned = offsets @ Rotation.random(random_state=rng).as_matrix()
    source = np.moveaxis(turned + (np.array(particle.shape) - 1) / 2, -1, 0)
    copy = ndimage.map_coordinates(particle, source, order=1)
    fits = bool(np.vdot(copy, density[box]) < 0.03 * np.vdot(copy, copy))
    if fits:
        density[box] += copy
    return fits
