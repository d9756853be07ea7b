"""A tilt series with all that decides its tomogram, in IMOD's terms wherever it is from."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Sequence, Tuple

import numpy as np
from numpy.typing import NDArray

from emrestore.contract.geometry import TiltGeometry
from emrestore.contract.volumes import Box, Shape


class Section(NamedTuple):
    """One image of an MRC file, counted from 0."""

    path: Path
    number: int
    #: True if its alignment is not IMOD's, which turns the rows of Thermo's files over.
    as_stored: bool = False


Stack = Tuple[Section, ...]
#: How a header's title says where a half is from. Later commands go by it.
SPLIT_TITLES = {"frames": "from frames", "pixels": "by pixel split", "tilts": "by alternate tilts"}


def earlier_split(labels: Sequence[str]) -> str | None:
    """Give `pixels` or `tilts` if a file's titles say that it is such a half."""
    titles = [label for label in labels if label.startswith("emrestore")][-1:]
    return next((k for k in ("pixels", "tilts") for t in titles if SPLIT_TITLES[k] in t), None)


@dataclass(frozen=True, eq=False)
class Alignment:
    """From raw images to aligned ones, as `newstack` does it: reduce, transform, taper."""

    #: `(view, 6)` lines of an .xf file, with shifts in raw pixels.
    transforms: NDArray[np.float64]
    binning: int = 1
    #: IMOD's number of the reducing filter. 0 is the plain mean, and 6 is Lanczos-3.
    antialias: int = 6
    #: The aligned images' rows and columns, if they are not the reduced images'.
    shape: Shape | None = None
    interpolation: Literal["bicubic", "bilinear", "nearest"] = "bicubic"
    #: The length of the taper from data to fill. 1 asks for the usual length.
    taper_px: int = 1
    taper_inside: bool = False


@dataclass(frozen=True)
class RampFilter:
    """The rows' weighting. Frequencies are in cycles a pixel, or from 1 on in cycles a row."""

    window: Literal["ramp", "shepp-logan", "cosine", "hamming", "hann"] = "ramp"
    #: Where a Gaussian fall begins, and its sigma. A cutoff of None leaves the ramp whole.
    cutoff: float | None = 0.35
    falloff: float = 0.035
    #: False for older projects, whose `falloff` is sigma times the root of 2.
    true_sigma: bool = True
    #: Whether the ramp goes on rising under the Gaussian.
    keeps_rising: bool = False
    #: Where IMOD's Hamming-like fall begins. It replaces the above.
    hamming_start: float | None = None
    sirt_iterations: int = 0


@dataclass(frozen=True, eq=False)
class LocalAlignments:
    """The content of a `LOCALFILE`. Arrays begin with `(patch y, patch x, view)`."""

    path: Path
    #: The x and y of the first patch, and between patches, in pixels of `pixel_size_angstrom`.
    start: tuple[float, float]
    spacing: tuple[float, float]
    pixel_size_angstrom: float
    tilts_deg: NDArray[np.float64]
    x_tilts_deg: NDArray[np.float64]
    z_factors: NDArray[np.float64]
    transforms: NDArray[np.float64]
    #: `LOCALSCALE`, which overrules the ratio of pixel sizes.
    scale: float | None = None


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """From aligned images to a tomogram, as `tilt` does it. Lengths are in raw pixels."""

    angles_deg: NDArray[np.float64]
    #: None until the user gives it.
    thickness: int | None = None
    image_binned: int = 1
    width: int | None = None
    #: The first and the last row.
    rows: tuple[int, int] | None = None
    #: In x and z.
    shift: tuple[float, float] = (0.0, 0.0)
    angle_offset_deg: float = 0.0
    axis_offset: float = 0.0
    #: These two are x, then y.
    full_image: tuple[int, int] | None = None
    subset_start: tuple[int, int] = (0, 0)
    x_axis_tilt_deg: float = 0.0
    x_tilts_deg: NDArray[np.float64] | None = None
    z_factors: NDArray[np.float64] | None = None
    local: LocalAlignments | None = None
    #: Views, counted from 0.
    excluded: frozenset[int] = frozenset()
    #: What is added before the logarithm is taken, if it is.
    log_offset: float | None = None
    #: What is added to the result, and what it is then multiplied by.
    scale: tuple[float, float] = (0.0, 1.0)
    filter: RampFilter = RampFilter()
    weighs_views: bool = True
    #: Whether the project asks that no slices are interpolated.
    exact: bool = False
    #: Which way a negative `subset_start` is rounded: to zero in IMOD 4, and down in IMOD 5.
    imod_version: int = 4


class Reference(NamedTuple):
    """A project's own tomogram, against which the overlay is checked."""

    path: Path
    #: The part of the untrimmed tomogram that it holds.
    box: Box
    #: Whether it is stored in y-z-x order, and whether its z runs the other way.
    is_on_side: bool
    is_mirrored: bool
    #: Its voxel size over that of the project's settings. `box` is in its own voxels.
    coarseness: float = 1


@dataclass(frozen=True, eq=False)
class TiltSeries:
    """The images of one tomogram, and how they are to be put together."""

    name: str
    #: What the user gave: a project, an alignment, a STAR file or a stack.
    source: Path
    #: Empty if there are only halves.
    full: Stack
    reconstruction: Reconstruction
    #: None for images that are aligned already.
    alignment: Alignment | None = None
    #: Even and odd frames' sums.
    halves: tuple[Stack, Stack] | None = None
    #: `pixels` or `tilts`, if the images are what `emrestore halves` made in that way.
    earlier_split: str | None = None
    #: The images' pixel size, where it overrules their headers.
    pixel_size_angstrom: float | None = None
    #: The part of the tomogram that the project keeps.
    trimming: Box | None = None
    reference: Reference | None = None
    #: The other files that were read.
    texts: tuple[Path, ...] = ()
    #: What the user should know of the result.
    notes: tuple[str, ...] = ()

    @property
    def stacks(self) -> list[Stack]:
        """The full stack and the halves, as far as they exist."""
        return [stack for stack in (self.full, *(self.halves or ())) if stack]

    @property
    def files(self) -> list[Path]:
        """Every file that decides the result."""
        images = (section.path for stack in self.stacks for section in stack)
        own = [self.reference.path] if self.reference else []
        return list(dict.fromkeys([*images, *self.texts, *own]))

    @property
    def used(self) -> list[int]:
        """The views that are not excluded, by angle."""
        order = np.argsort(self.reconstruction.angles_deg, kind="stable").tolist()
        return [view for view in order if view not in self.reconstruction.excluded]

    @property
    def used_angles_deg(self) -> NDArray[np.float64]:
        """Their tilts in the tomogram's own frame."""
        return self.reconstruction.angles_deg[self.used] + self.reconstruction.angle_offset_deg


@dataclass(frozen=True, eq=False)
class Plan:
    """A series' settings worked out for its used views, in the order of `TiltSeries.used`."""

    geometry: TiltGeometry
    #: `(view, 2, 3)`: from an aligned pixel's `(column, row, 1)` to its place on the raw image.
    to_raw: NDArray[np.float64]
    #: The raw pixels to a voxel's side.
    binning: int
    #: The voxels that trimming took off the start of each axis.
    trimmed: Shape
    voxel_size_angstrom: float
    #: `(x, y, z)`, as IMOD reads it.
    origin: tuple[float, float, float]


def reduced_axis(size: int, binning: int) -> tuple[int, int]:
    """Give IMOD's length of a binned axis, which keeps its parity, and its first raw pixel."""
    length, rest = divmod(size, binning)
    if length % 2 != size % 2:
        length, rest = length + 1, rest + binning
    elif rest > 1:
        length += 2
    return length, -(binning - rest // 2) if rest > 1 else 0
