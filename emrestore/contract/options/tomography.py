"""The options of `reconstruct` and `export`, which `denoise` and `halves` have part of."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import DeviceOptions, Options, OutputOptions, option
from emrestore.contract.options.batch import BatchOptions

Split = Literal["auto", "pixels", "tilts", "none"]
_SPLIT_HELP = (
    "How to make halves of a tilt series. auto takes its even and odd frames if it has them, else "
    "splits the pixels if their noise is white, else takes alternate tilts. none takes only frames."
)


@dataclass(frozen=True)
class StackOptions(Options):
    """What goes with a stack of tilt images."""

    angles: Optional[Path] = option(
        None, "The stack's tilt angles. The default is NAME.tlt or NAME.rawtlt beside it."
    )
    xf: Optional[Path] = option(
        None, "The IMOD transforms that align the stack. The default is NAME.xf beside it, if any."
    )
    exclude: str = option("", "More views to leave out, counted from 1, as in 1-2,14.")
    global_only: bool = option(False, "Go without local alignments. AreTomo's need this.")


@dataclass(frozen=True)
class SplitOptions(StackOptions):
    """How a tilt series is cut in two."""

    split: Split = option("auto", _SPLIT_HELP, label="Halves from")


@dataclass(frozen=True)
class GeometryOptions(StackOptions):
    """Where a tomogram's voxels lie. A project has all of this, and these overrule it."""

    thickness: Optional[int] = option(
        None, "The tomogram's thickness, in unbinned pixels.", within=(1, 2**17), unit="px"
    )
    bin: Optional[int] = option(
        None,
        "Raw pixels to a voxel's side. A stack's default is 1.",
        within=(1, 64),
        label="Binning",
    )
    pixel_size_angstrom: Optional[float] = option(
        None,
        "The raw images' pixel size, if their header lacks it or is wrong.",
        within=(0.01, 1e6),
        unit="Å",
        advanced=True,
    )
    imod_version: Literal["auto", "4", "5"] = option(
        "auto",
        "IMOD 4 and 5 may put the tilt axis of a binned project one pixel apart. auto takes the "
        "one that fits the project's own tomogram, or else the version that made tilt.com.",
        advanced=True,
        label="IMOD version",
    )


@dataclass(frozen=True)
class TomogramOptions(SplitOptions, GeometryOptions):
    """How a tilt series becomes tomograms."""

    filter: Literal["imod", "ramp", "shepp-logan", "cosine", "hamming", "hann"] = option(
        "imod", "imod is the project's own filter, or else IMOD's usual RADIAL 0.35 0.035."
    )
    exact: bool = option(
        False,
        "With an X tilt or local alignments, work out every voxel's place on every image. That is "
        "several times slower than the default, which is within 0.025 pixels.",
        advanced=True,
    )


@dataclass(frozen=True)
class SeriesOptions(Options):
    """Tilt series on disk."""

    input: Tuple[Path, ...] = option(
        (),
        "eTomo projects, AreTomo .aln files or _Imod folders, a RELION tomograms.star, or stacks: "
        "files, folders or patterns.",
    )
    even: Tuple[Path, ...] = option((), "Stacks of even frames, instead of --input.")
    odd: Tuple[Path, ...] = option((), "Stacks of odd frames, paired with the even ones by name.")

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if bool(self.even) != bool(self.odd) or not (self.input or self.even):
            problems.add("Give --input, or --even and --odd.")


@dataclass(frozen=True)
class ReconstructOptions(
    BatchOptions, DeviceOptions, TomogramOptions, OutputOptions, SeriesOptions
):
    """Reconstruct tomograms and their halves from tilt series or eTomo projects."""

    split: Split = option("none", _SPLIT_HELP, label="Halves from")


@dataclass(frozen=True)
class ExportOptions(BatchOptions, GeometryOptions, OutputOptions, SeriesOptions):
    """Write tilt series and their tomograms as IMOD projects, or as a RELION tomograms.star."""

    format: Literal["imod", "relion"] = option(
        "imod", "relion adds --tomogram to the tomograms.star that is the --input."
    )
    tomogram: Tuple[Path, ...] = option(
        (),
        "Denoised tomograms to go with the series, named NAME_denoised.mrc if there are several.",
    )
