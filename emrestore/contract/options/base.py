"""How an option is declared and checked, and the groups that many commands share."""

from __future__ import annotations

import dataclasses
import difflib
import functools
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


def option(
    default: Any,
    help: str,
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
        "cpu, cuda, cuda:N, or auto for the first GPU if there is one. A GPU that cannot be used "
        "is an error. cuda:0,1,2,3 or cpu,cpu trains on all, and gives each its own items.",
    )

    @property
    def devices(self) -> list[str]:
        """Each device by its full name."""
        names = self.device.split(",")
        return [f"cuda:{int(name)}" if name.isdigit() else name for name in names]

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        gpus = r"cuda:[0-9]{1,2}(,(cuda:)?[0-9]{1,2})*"
        if not re.fullmatch(rf"auto|cpu(,cpu){{0,63}}|cuda|{gpus}", self.device):
            problems.add(
                "--device must be auto, cpu, cuda, cuda:N or a list such as cuda:0,1, not "
                f"{self.device!r}."
            )
        elif self.device.startswith("cuda") and len(set(self.devices)) < len(self.devices):
            problems.add(f"--device {self.device} names a GPU twice.")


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
class InputOptions(Options):
    """Inputs that are not half tomograms."""

    input: Tuple[Path, ...] = option((), "Files, folders or patterns.")
    kind: Literal["auto", "images", "volume", "tilt-series", "movie"] = option(
        "auto", "What a 3D file is. auto guesses, and prints its guess."
    )
