"""Write reference.md from the options and the docstrings. A test checks that it is up to date."""

import dataclasses
import inspect
import typing
from pathlib import Path

import emrestore
from emrestore.contract.options import COMMANDS
from emrestore.contract.options.base import flag

PAGE = Path(__file__).with_name("reference.md")
START = """# Command and Python reference

<!-- Written by docs/write_reference.py. Change the options or the docstrings, and run it. -->

`emrestore COMMAND --help` gives the same options. In Python and in [job files](python.md#job-files)
they are written with underscores. Inputs are files, folders or patterns.

| Exit code | Meaning |
|---|---|
| 0 | Everything is done |
| 1 | A problem was reported. Other items may be done. |
| 2 | Wrong usage |
| 130 | Interrupted by Ctrl-C. Run it again to go on. |
"""
KINDS = {Path: "path", int: "whole number", float: "number", str: "text"}


def values_of(kind, about):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        return values_of(parts[0], about)
    if origin is typing.Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin is tuple:
        count = "one or more" if parts[-1] is Ellipsis else f"{len(parts)} values"
        return "paths" if parts[0] is Path else f"{count}: {values_of(parts[0], about)}"
    if about["within"]:
        least, most = (
            f"{end:,.0f}" if abs(end) >= 1000 > end / 1e9 else f"{end:g}" for end in about["within"]
        )
        return f"{least} to {most} {about['unit']}".strip()
    return KINDS.get(kind, "")


def row_of(field, kind):
    name, default = flag("no_" * (field.default is True) + field.name), field.default
    shown = "" if kind is bool or default in (None, (), "") else default
    shown = " ".join(map(str, shown)) if isinstance(shown, tuple) else shown
    meaning = field.metadata["help"].replace("|", "\\|") + " This flag says no." * (default is True)
    return f"`{name}`", f"| `{name}` | {values_of(kind, field.metadata)} | {shown} | {meaning} |"


def link(command):
    return f"[`{command}`](#{command.replace(' ', '-')})"


def command_sections():
    """Describe each option once, under the first command that has it."""
    homes = {}
    for command, options in COMMANDS.items():
        rows, shared = [], {}
        for field in dataclasses.fields(options):
            name, row = row_of(field, options.types()[field.name])
            if homes.setdefault(row, command) == command:
                rows.append(row)
            else:
                shared.setdefault(homes[row], []).append(name)
        parts = [f"### {command}", options.__doc__]
        if rows:
            parts.append(
                "\n".join(["| Option | Values | Default | Meaning |", "|---" * 4 + "|", *rows])
            )
        parts += [f"As for {link(home)}: {', '.join(names)}." for home, names in shared.items()]
        yield "\n\n".join(parts)


def python_sections():
    for name in emrestore.__all__:
        member, call = getattr(emrestore, name), name
        if inspect.isfunction(member):
            signature = inspect.signature(member)
            bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
            call += str(inspect.Signature(bare))
        command = name.replace("_", " ")
        more = f" Its options are those of {link(command)}." * (command in COMMANDS)
        yield f"**`{call}`**\n\n{inspect.getdoc(member)}{more}"


def text():
    table = ["| Command | Job |", "|---|---|"]
    table += [f"| {link(name)} | {options.__doc__} |" for name, options in COMMANDS.items()]
    table.append("| `run` | Run a [job file](python.md#job-files). |")
    parts = [START.strip(), "## Commands", "\n".join(table), *command_sections()]
    parts += ["## Python", "All are in `emrestore`. [Python](python.md) has examples."]
    return "\n\n".join([*parts, *python_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
