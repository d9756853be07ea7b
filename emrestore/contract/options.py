"""Every option, written once. The Python API, flags, job files and Scipion forms derive from it."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
import numbers
import os
import re
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Mapping, Optional, Tuple, TypeVar

from emrestore.contract.errors import Problems, UserError

_Options = TypeVar("_Options", bound="Options")
#: A model with one of these endings is cryoCARE's.
ARCHIVE_ENDINGS = (".tar.gz", ".tgz", ".tar")
_MAX_SIMULATED_VOXELS = 2**29


def option(
    default: Any,
    help: str,  # noqa: A002 - the key that tyro reads
    *,
    within: tuple[float, float] | None = None,
    unit: str = "",
    advanced: bool = False,
    label: str = "",
) -> Any:
    """Declare an option. `label` names it in a form, where its own name would not do."""
    metadata = {"within": within, "unit": unit, "advanced": advanced, "label": label}
    return dataclasses.field(default=default, metadata={"help": help, **metadata})


def flag(name: str) -> str:
    """Spell an option's name as the command line does."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """Checks each value against its field's type and range, and gives paths their type."""

    def __post_init__(self) -> None:
        problems = Problems()
        for field in dataclasses.fields(self):
            with problems.gather():
                value = _checked(getattr(self, field.name), self.types()[field.name], field)
                object.__setattr__(self, field.name, value)
        problems.raise_any()
        self._check_together(problems)
        problems.raise_any()

    def _check_together(self, problems: Problems) -> None:
        """Add the problems that a value's type and range do not show."""

    @classmethod
    @functools.lru_cache(maxsize=None)
    def types(cls) -> dict[str, Any]:
        """Give each option's type."""
        return typing.get_type_hints(cls)

    @classmethod
    def from_mapping(cls: type[_Options], values: Mapping[str, Any]) -> _Options:
        """Build the options from keywords or a job file, refusing unknown names."""
        problems = Problems()
        for name in sorted(set(values) - set(cls.types())):
            close = difflib.get_close_matches(name, list(cls.types()), n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(cls.types())}."
            problems.add(f"There is no option {name!r}. {hint}")
        problems.raise_any()
        return cls(**values)

    def only(self, group: type[_Options]) -> _Options:
        """Take the options that belong to one of this class's bases."""
        return group(**{name: getattr(self, name) for name in group.types()})


def _checked(value: Any, kind: Any, field: dataclasses.Field[Any]) -> Any:
    name, origin, parts = flag(field.name), typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        return None if value is None else _checked(value, parts[0], field)
    if origin is Literal:
        if not isinstance(value, str) or value not in parts:
            raise UserError(f"{name} must be one of {', '.join(parts)}, not {value!r}.")
        return value
    if origin is tuple:
        values = value if isinstance(value, (list, tuple)) else [value]
        if parts[-1] is not Ellipsis and len(values) != len(parts):
            raise UserError(f"{name} takes {len(parts)} values, not {len(values)}.")
        return tuple(_checked(item, parts[0], field) for item in values)
    accepted, description = _ACCEPTED[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        shown = repr(value) if isinstance(value, (str, numbers.Number)) else type(value).__name__
        raise UserError(f"{name} must be {description}, not {shown}.")
    within = field.metadata["within"]
    if within and not within[0] <= value <= within[1]:
        unit = f" {field.metadata['unit']}".rstrip()
        raise UserError(f"{name} must be from {within[0]:g} to {within[1]:g}{unit}, not {value}.")
    return Path(os.path.expanduser(value)) if kind is Path else kind(value)


_ACCEPTED: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
    Path: ((str, os.PathLike), "a path"),
}


@dataclass(frozen=True)
class DeviceOptions(Options):
    """Where the work runs."""

    device: str = option(
        "auto",
        "cpu, cuda, cuda:N, or auto for the first GPU if there is one. "
        "A GPU that cannot be used is an error.",
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", self.device):
            problems.add(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")


@dataclass(frozen=True)
class CheckOptions(Options):
    """The checks that a user may overrule."""

    voxel_size_angstrom: Optional[float] = option(
        None,
        "The tomograms' voxel size, if their headers lack it or are wrong. It is stored in a new "
        "model and compared with a given one's. Results keep their input's header.",
        within=(0.01, 1e6),
        unit="Å",
        advanced=True,
    )
    allow_other_voxel_size: bool = option(
        False,
        "Go on although voxel sizes differ by more than 15%, among the tomograms or from the "
        "model's. A model knows the sizes of things in voxels, so it does worse at another scale.",
        advanced=True,
    )
    trust_halves: bool = option(
        False,
        "Go on although the halves seem to show different specimens, or to share their noise.",
        advanced=True,
    )


@dataclass(frozen=True)
class TrainingOptions(Options):
    """How a denoiser is trained."""

    preset: Literal["default", "cryocare"] = option(
        "default",
        "default is emrestore's own network and recipe. cryocare is the published one, which "
        "takes far longer. Fine-tuning keeps the preset of the model that it starts from.",
    )
    train_seconds: Optional[float] = option(
        None,
        "Train for this long. With neither a time nor steps, the length follows from the data "
        "and the device.",
        within=(0.1, 1e7),
        unit="s",
        label="Training time",
    )
    steps: Optional[int] = option(
        None,
        "Train for this many steps, which repeats exactly on the CPU. If a time is given too, "
        "training ends with whichever runs out first.",
        within=(1, 1e8),
        advanced=True,
        label="Training steps",
    )
    patch: Optional[int] = option(
        None,
        "Side of a training patch. It shrinks along axes that are thinner.",
        within=(8, 256),
        unit="voxels",
        advanced=True,
        label="Patch size",
    )
    batch: Optional[int] = option(
        None, "Patches in a training step.", within=(1, 256), advanced=True, label="Batch size"
    )
    seed: int = option(
        0, "Seed of the first weights and of the patches.", within=(0, 2**32 - 1), advanced=True
    )


@dataclass(frozen=True)
class PredictionOptions(Options):
    """How a model is applied."""

    tile_memory_gb: Optional[float] = option(
        None,
        "Memory for one tile. More is faster, and gives the same result. The default is 1 GB on "
        "the CPU, and follows the free memory on a GPU.",
        within=(0.001, 1024),
        unit="GB",
        advanced=True,
        label="Tile memory",
    )


@dataclass(frozen=True)
class OutputOptions(Options):
    """Where results go."""

    output: Optional[Path] = option(
        None, "Required. A folder, or for a single result a file with the result's extension."
    )
    overwrite: bool = option(False, "Replace earlier results. An input is never replaced.")

    @property
    def destination(self) -> Path:
        """`output`, which the checks have found to be given."""
        return typing.cast(Path, self.output)

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.output is None:
            problems.add("--output is required.")


@dataclass(frozen=True)
class HalvesOptions(Options):
    """Half tomograms on disk."""

    even: Tuple[Path, ...] = option((), "Required. Even half tomograms: files, folders, patterns.")
    odd: Tuple[Path, ...] = option((), "Required. Odd halves, paired with the even ones by name.")
    mask: Tuple[Path, ...] = option(
        (), "Volumes that are above zero where training should look, paired by name."
    )

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        for name in ("even", "odd"):
            if not getattr(self, name):
                problems.add(f"{flag(name)} is required.")


@dataclass(frozen=True)
class TrainOptions(CheckOptions, DeviceOptions, TrainingOptions, OutputOptions, HalvesOptions):
    """Train a denoiser on even and odd half tomograms, and write only the model."""

    model: Optional[Path] = option(
        None, "Fine-tune this model: our .safetensors, or cryoCARE's .tar.gz."
    )


@dataclass(frozen=True)
class DenoiseOptions(PredictionOptions, TrainOptions):
    """Train on even and odd half tomograms, unless a model is given, and denoise them."""

    model: Optional[Path] = option(
        None, "Apply this model instead of training: our .safetensors, or cryoCARE's .tar.gz."
    )
    fine_tune: bool = option(False, "Train --model further on these tomograms first.")

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.fine_tune and self.model is None:
            problems.add("--fine-tune needs a --model to start from.")


@dataclass(frozen=True)
class SimulateOptions(OutputOptions):
    """Simulate a cell, and write its even, odd and noise-free tomograms into a folder."""

    name: str = option("scene", "The files are NAME_even.mrc, NAME_odd.mrc and NAME_truth.mrc.")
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
        if self.tilt_range[0] >= self.tilt_range[1]:
            problems.add("--tilt-range takes the lowest tilt first, then a higher one.")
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


COMMANDS: dict[str, type[Options]] = {
    "denoise": DenoiseOptions,
    "train": TrainOptions,
    "simulate": SimulateOptions,
    "demo": DemoOptions,
    "doctor": DoctorOptions,
}
