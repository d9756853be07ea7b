"""The options of `simulate`, `demo` and `doctor`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import (
    DeviceOptions,
    OutputOptions,
    flag,
    option,
)
from emrestore.contract.options.sem import SemSceneOptions

_MAX_SIMULATED_VOXELS = 2**29


@dataclass(frozen=True)
class SimulateOptions(SemSceneOptions, OutputOptions):
    """Simulate a cell's half tomograms or movies, or the scans of an SEM, with their truth."""

    name: str = option("scene", "The files' names begin with this: NAME_even.mrc, NAME_scan.tif.")
    shape: Tuple[int, int, int] = option(
        (96, 256, 256), "Size in z, y and x.", within=(8, 2048), unit="voxels"
    )
    voxel_size_angstrom: float = option(10.0, "Voxel size.", within=(2, 50), unit="Å")
    snr: float = option(
        0.25, "Signal variance over noise variance, in the mean of the halves.", within=(1e-3, 1e3)
    )
    tilt_range: Tuple[float, float] = option(
        (-60.0, 60.0), "Lowest and highest tilt, in degrees.", within=(-90, 90), unit="degrees"
    )
    tilts: int = option(41, "Number of tilts.", within=(3, 361))
    movies: int = option(
        0,
        "Instead of half tomograms, write a movie of so many frames for each tilt, and NAME.mdoc.",
        within=(0, 100),
    )
    defocus_um: float = option(3.0, "Underfocus, at 300 kV.", within=(0, 20), unit="µm")
    membranes: float = option(1.0, "Abundance of vesicles.", within=(0, 20))
    filaments: float = option(1.0, "Abundance of filaments.", within=(0, 20))
    particles: float = option(1.0, "Abundance of particles.", within=(0, 20))
    beads: int = option(0, "Number of gold beads.", within=(0, 1000))
    maps: Tuple[Path, ...] = option(
        (), "MRC density maps, bright on a zero solvent, to use as the particles."
    )
    seed: int = option(0, "Seed of the scene and of its noise.", within=(0, 2**32 - 1))

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.cross or self.input:
            shared = {"name", "seed", *SemSceneOptions.types(), *OutputOptions.types()}
            for name in self.types():
                if name not in shared and getattr(self, name) != getattr(SimulateOptions, name):
                    problems.add(f"{flag(name)} is for a cell, and not for SEM scenes.")
        if self.tilt_range[0] >= self.tilt_range[1]:
            problems.add("--tilt-range takes the lowest tilt first, then a higher one.")
        if self.movies == 1:
            problems.add("--movies takes the number of frames in a movie, which is at least 2.")
        if math.prod(self.shape) > _MAX_SIMULATED_VOXELS:
            problems.add(f"--shape has more than the limit of {_MAX_SIMULATED_VOXELS:,} voxels.")
        if self.shape[0] * self.shape[2] * self.tilts > _MAX_SIMULATED_VOXELS // 8:
            problems.add(
                f"Thickness × width × --tilts is over the limit of {_MAX_SIMULATED_VOXELS // 8:,}."
            )
        if not (self.membranes or self.filaments or self.particles or self.beads):
            problems.add("The scene is empty. Ask for membranes, filaments, particles or beads.")
        if not re.fullmatch(r"[^/\0]+", self.name):
            problems.add(f"--name must be part of a file name, not {self.name!r}.")


@dataclass(frozen=True)
class DemoOptions(DeviceOptions, OutputOptions):
    """Simulate a pair, denoise it, and print the gain against the known truth."""

    output: Optional[Path] = option(Path("demo"), "The folder for the scene and the results.")
    train_seconds: float = option(45.0, "Train for this long.", within=(0.1, 1e7), unit="s")


@dataclass(frozen=True)
class DoctorOptions(DeviceOptions):
    """Check the installation: versions, devices, and a convolution forward and backward."""

    model: Optional[Path] = option(None, "Also check this model, and describe it.")
