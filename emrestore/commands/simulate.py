"""`emrestore simulate`."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from emrestore.bindings.mrc.volume import MrcVolume, read_array
from emrestore.commands.batch import Item, fingerprint, identities
from emrestore.commands.progress import log
from emrestore.commands.simulate_movies import movie_outputs, write_movies
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.sem import SemSceneOptions
from emrestore.contract.options.simulation import SimulateOptions
from emrestore.contract.pairing import find_volumes
from emrestore.contract.positions import Grid, Positions, star_text
from emrestore.io.atomic import write_bytes
from emrestore.io.volumes import write_array

_MAX_MAP_SIDE = 1024


def run(options: SimulateOptions, outcome: Outcome) -> None:
    """Simulate one scene."""
    if options.cross or options.input:
        from emrestore.commands import simulate_sem

        return simulate_sem.run(options, outcome)
    problems, maps = Problems(), []
    paths = find_volumes(options.maps, "--maps", problems)
    for path in paths:
        with problems.gather():
            maps.append(_open_map(path, options.voxel_size_angstrom))
    folder, name = options.destination, options.name
    outputs = {role: folder / f"{name}_{role}.mrc" for role in ("even", "odd", "truth")}
    outputs["particles"] = folder / f"{name}_particles.star"
    outputs = movie_outputs(options) if options.movies else outputs
    sources = dataclasses.asdict(options) | {"maps": fingerprint(paths)}
    for unused in ("output", "overwrite", *SemSceneOptions.types()):
        del sources[unused]
    item = Item(name, folder / f"{name}.scene.json", outputs, sources)
    item.check_place(identities(paths), options.overwrite, problems)
    problems.raise_any()
    outcome.items.append(item.run(partial(_simulate, options, maps, outputs)))


def _open_map(path: Path, scene_voxel_size_angstrom: float) -> MrcVolume:
    volume = MrcVolume(path)
    size = volume.header.voxel_size_angstrom
    if size is None:
        raise UserError(f"{path} has no voxel size in its header, so it cannot be scaled.")
    if max(volume.shape) * max(1, size / scene_voxel_size_angstrom) > _MAX_MAP_SIDE:
        raise UserError(f"{path} is over the limit of {_MAX_MAP_SIDE} voxels a side for a map.")
    return volume


def _simulate(
    options: SimulateOptions, maps: list[MrcVolume], outputs: dict[str, Path]
) -> dict[str, Any]:
    from emrestore.quality.snr import true_snr_db
    from emrestore.simulation.cell import as_particle, draw_cell
    from emrestore.simulation.microscope import expose, image_halves

    size, species = options.voxel_size_angstrom, []
    for volume in maps:
        values = read_array(volume)
        if not (np.isfinite(values).all() and values.max() > 0):
            raise UserError(f"{volume.path} must be finite, with density above zero.")
        species.append(as_particle(values, (volume.header.voxel_size_angstrom or size) / size))
    rng = np.random.default_rng(options.seed)
    density, centres = draw_cell(
        options.shape,
        size,
        rng,
        membranes=options.membranes,
        filaments=options.filaments,
        particles=options.particles,
        beads=options.beads,
        maps=species,
    )
    if not np.ptp(density) > 1e-3:
        raise UserError("Nothing fell inside the scene. Use a larger --shape, or more particles.")
    angles = tuple(np.linspace(*options.tilt_range, options.tilts).tolist())
    if options.movies:
        exposures = expose(density, angles, size, options.defocus_um, options.snr, rng)
        return write_movies(options, exposures, rng)
    pair = image_halves(density, angles, size, options.defocus_um, options.snr, rng)
    for role, volume in pair._asdict().items():
        write_array(outputs[role], volume, size)
    star = star_text(Positions.at(centres[0]), options.name, Grid(options.shape, size))
    write_bytes(outputs["particles"], star.encode(errors="surrogateescape"))
    log.info("Wrote %s", ", ".join(map(str, outputs.values())))
    return {"true_snr_db": true_snr_db((pair.even + pair.odd) / 2, pair.truth)}
