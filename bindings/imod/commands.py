"""Reading the options of one program from a .com file. Nothing in the file is ever run."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Collection, Mapping

from emrestore.bindings.imod.tables import numbers
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.text import SMALL_MIB, read_text

_SHORT_NAMES = {"xform": "TransformFile", "origin": "AdjustOrigin"}
_PROGRAM = re.compile(r"\$\s*(\S+)(.*)")


@dataclass(frozen=True)
class Step:
    """One program's options: every value given for each, by the option's full name."""

    path: Path
    entries: Mapping[str, list[str]]

    def text(self, name: str) -> str:
        """Give an option's last value, which must be there."""
        if not (text := self.entries.get(name, [""])[-1]):
            raise UserError(f"{self.path} gives no value for {name}.")
        return text

    def numbers(self, name: str, default: tuple[float, ...], fewest: int = 0) -> tuple[float, ...]:
        """Give as many numbers as `default` has. Those after the `fewest` may be left out."""
        if name not in self.entries:
            return default
        values = numbers(self.text(name), f"{self.path}, {name}")
        if not (fewest or len(default)) <= len(values) <= len(default):
            raise UserError(
                f"{self.path}: {name} takes {len(default)} value(s), not {self.text(name)!r}."
            )
        return (*values, *default[len(values) :])

    def number(self, name: str) -> float | None:
        """Give an option's one number, if the option is there."""
        return self.numbers(name, (0,))[0] if name in self.entries else None

    def integers(self, name: str, default: tuple[int, ...], fewest: int = 0) -> tuple[int, ...]:
        """Give whole numbers, as `numbers` does."""
        values = self.numbers(name, default, fewest)
        if any(value % 1 for value in values):
            raise UserError(f"{self.path}: {name} takes whole numbers, not {self.text(name)!r}.")
        return tuple(map(int, values))

    def flag(self, name: str) -> bool:
        """Tell whether a switch is on. Without a value it is."""
        value = self.entries.get(name, ["0"])[-1].lower()
        if value not in ("", "1", "t", "true", "on", "0", "f", "false", "off"):
            raise UserError(f"{self.path}: {name} is 0 or 1, not {value!r}.")
        return value in ("", "1", "t", "true", "on")

    def file(self, name: str) -> Path:
        """Give a file's path. A path from where the project used to be is looked for here."""
        given = self.path.parent / self.text(name)
        return given if given.exists() else self.path.parent / PureWindowsPath(given).name

    def existing(self, name: str) -> Path:
        """Give the path of a file that must exist."""
        if not (path := self.file(name)).is_file():
            raise UserError(f"{path} does not exist, but {self.path} has it as its {name}.")
        return path


def read_commands(path: Path) -> list[tuple[str, str, list[str]]]:
    """List the programs of a file, each with its arguments and its lines of input."""
    commands: list[tuple[str, str, list[str]]] = []
    for line in re.sub(r"(?m)(?<=\s)\\[ \t]*\n", " ", read_text(path, SMALL_MIB)).split("\n"):
        line = line.partition("#")[0].strip()
        if program := _PROGRAM.match(line):
            commands.append((program[1].lower(), program[2].strip(), []))
        elif line and commands:
            commands[-1][2].append(line)
    return commands


def read_step(path: Path, program: str, names: Collection[str]) -> Step:
    """Read the one run of a program. An option that is not among `names` is refused."""
    runs = [command for command in read_commands(path) if command[0] == program]
    if len(runs) != 1 or not re.fullmatch(r"(?i)-st\w*", runs[0][1]):
        raise UserError(
            f'{path} must have exactly one line "${program} -StandardInput", and its options after.'
        )
    entries: dict[str, list[str]] = {}
    problems = Problems()
    for line in runs[0][2]:
        key, value = re.split(r"\s*=\s*|\s+|$", line.lstrip("-"), maxsplit=1)
        start = _SHORT_NAMES.get(key.lower(), key).lower()
        found = [name for name in names if name.lower() == start]
        found = found or [name for name in names if name.lower().startswith(start)]
        if len(found) == 1:
            entries.setdefault(found[0], []).append(value)
        elif found:
            problems.add(f"{path}: {key} could be {' or '.join(found)}. Write it out.")
        else:
            problems.add(
                f"{path}: {program}'s option {key[:40]} is not supported, and may change the "
                "geometry. Remove it, or reconstruct the halves with IMOD."
            )
    problems.raise_any()
    return Step(path, entries)
