"""The command line: flags or a job file become a command, and problems become exit codes."""

# Scipion's Python 3.8 has this command too, and must get as far as `_require_engine`.
from __future__ import annotations

import atexit
import gc
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from emrestore import __version__
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome, outcome_path, read_job, to_json
from emrestore.contract.options import COMMANDS
from emrestore.contract.options.base import Options

_RUN_HELP = "Run a JSON job file, and write its outcome to JOB.outcome.json."


def main(arguments: Sequence[str] | None = None) -> int:
    """Give 0 for success, 1 for a problem that was reported, and 2 for wrong usage."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if any(command.startswith(f"{name} ") for command in COMMANDS):
        step, *rest = rest or ["--help"]
        name = step if step in ("-h", "--help") else f"{name} {step}"
    if name in ("-h", "--help", "--version"):
        print(f"emrestore {__version__}" if name == "--version" else _usage())
        return 0
    if name == "run" and (len(rest) != 1 or rest[0].startswith("-")):
        print(f"usage: emrestore run JOB.json\n\n{_RUN_HELP}")
        return 0 if rest in (["-h"], ["--help"]) else 2
    if name != "run" and name not in COMMANDS:
        print(f"emrestore: there is no command {name!r}.\n\n{_usage()}", file=sys.stderr)
        return 2
    atexit.unregister(_leave_quickly)
    atexit.register(_leave_quickly)
    try:
        _require_engine()
        outcome = _run_job(Path(rest[0])) if name == "run" else _run(name, _parse(name, rest))
    except UserError as error:
        outcome = Outcome(error=str(error))
    except KeyboardInterrupt:
        print("emrestore: interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    for problem in outcome.problems:
        for line in problem.splitlines():
            print(f"emrestore: {line}", file=sys.stderr)
    return 1 if outcome.problems else 0


def _leave_quickly() -> None:
    """Spare the interpreter's shutdown its many walks over torch's objects, a third of a second."""
    gc.collect()
    gc.freeze()


def _usage() -> str:
    summaries = {name: options.__doc__ for name, options in COMMANDS.items()} | {"run": _RUN_HELP}
    lines = "\n".join(f"  {name:18}{summary}" for name, summary in summaries.items())
    return f"usage: emrestore COMMAND [OPTIONS]\n\n{lines}\n\nSee emrestore COMMAND --help."


def _require_engine() -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "tyro", "safetensors")):
        raise UserError(
            f"{sys.executable} lacks the engine's libraries. With Scipion, use the command in "
            "EMRESTORE_HOME/env/bin. Otherwise, with Python 3.10 or later, install emrestore again "
            'with [engine] after its folder or wheel, as in: pip install ".[engine]"'
        )


def _parse(name: str, flags: Sequence[str]) -> Options:
    import tyro

    config = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    options: Options = tyro.cli(COMMANDS[name], args=flags, prog=f"emrestore {name}", config=config)
    return options


def _run(name: str, options: Options) -> Outcome:
    from emrestore.commands import run_command

    return run_command(name, options)


def _run_job(job: Path) -> Outcome:
    from emrestore.io.atomic import write_bytes

    if not job.is_file():
        raise UserError(f"The job file {job} does not exist.")
    try:
        outcome = _run(*read_job(job))
    except UserError as error:
        outcome = Outcome(error=str(error))
    write_bytes(outcome_path(job), to_json(outcome).encode())
    return outcome
