"""`emrestore simulate --movies`: a tilt series of movies with its mdoc, as SerialEM saves it."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from emrestore.commands.progress import log
from emrestore.contract.options.simulation import SimulateOptions
from emrestore.io.atomic import write_bytes
from emrestore.io.images import write_tiff
from emrestore.io.volumes import write_array
from emrestore.simulation.movies import drift_path, record_frames

if TYPE_CHECKING:
    from emrestore.simulation.microscope import Exposures

_DRIFT_PIXELS, _MOST_DOSE = 4.0, 3.0


def movie_outputs(options: SimulateOptions) -> dict[str, Path]:
    """Name the mdoc, the truth and each movie."""
    folder, name = options.destination, options.name
    movies = {
        f"movie {rank}": folder / f"{name}_{rank:03}_{angle:.1f}.tif"
        for rank, (_, angle) in enumerate(_dose_symmetric(options))
    }
    return {"mdoc": folder / f"{name}.mdoc", "truth": folder / f"{name}_truth.mrc", **movies}


def write_movies(
    options: SimulateOptions, exposures: "Exposures", rng: np.random.Generator
) -> dict[str, Any]:
    """Record each tilt in drifting frames, and give the true drifts."""
    outputs, size, drifts = movie_outputs(options), options.voxel_size_angstrom, []
    _, height, width = exposures.intensity.shape
    electrons, blocks = 2 * exposures.electrons_per_half, []
    # A tiny scene needs many electrons, and no damage is simulated that a weighting should undo.
    dose = min(_MOST_DOSE, electrons / size**2)
    for rank, (view, angle) in enumerate(_dose_symmetric(options)):
        drifts.append(drift_path(options.movies, _DRIFT_PIXELS, rng))
        expected = exposures.intensity[view] * (electrons / options.movies)
        # A TIFF file's rows run the other way from an MRC file's.
        frames = np.stack(list(record_frames(expected, drifts[-1], rng)))[:, ::-1]
        path = outputs[f"movie {rank}"]
        write_tiff(path, frames.astype(np.min_scalar_type(frames.max())), size)
        blocks.append(
            f"[ZValue = {rank}]\nTiltAngle = {angle:.3f}\nPixelSpacing = {size:g}\n"
            f"Magnification = 10000\nExposureDose = {dose:.6g}\n"
            f"PriorRecordDose = {rank * dose:.6g}\nSubFramePath = {path.name}\n"
            f"NumSubFrames = {options.movies}\n"
            f"DateTime = {datetime(2000, 1, 1) + timedelta(minutes=rank):%d-%b-%y  %H:%M:%S}\n"
        )
    top = (
        f"PixelSpacing = {size:g}\nVoltage = 300\nImageSize = {width} {height}\n\n"
        # Scipion takes an axis of exactly 0 for a missing one.
        "[T = Simulated by emrestore]\n\n[T =     Tilt axis angle = 0.001, binning = 1]\n"
    )
    write_array(outputs["truth"], exposures.truth, size)
    write_bytes(outputs["mdoc"], "\n".join([top, *blocks]).encode(errors="surrogateescape"))
    log.info("Wrote %s, its %d movies and %s", outputs["mdoc"], len(blocks), outputs["truth"])
    return {
        "electrons_per_pixel_per_frame": electrons / options.movies,
        "drift_yx_pixels": np.round(drifts, 3).tolist(),
    }


def _dose_symmetric(options: SimulateOptions) -> list[tuple[int, float]]:
    """Give each view's index and angle, from the flattest outwards."""
    angles = np.linspace(*options.tilt_range, options.tilts).tolist()
    return sorted(enumerate(angles), key=lambda view: (round(abs(view[1]), 6), -view[1]))
