"""Job files, and the records that a run leaves."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from emrestore import __version__
from emrestore.contract.errors import UserError
from emrestore.contract.options import COMMANDS, JOBS
from emrestore.contract.options.base import Options

FORMAT_VERSION = 1
_MAX_JSON_BYTES = 2**26


@dataclass
class Record:
    """What became of one item: a tomogram, a model or a scene."""

    name: str
    status: Literal["running", "done", "failed"] = "running"
    message: str = ""
    #: The files written, by role: `result`, `report` and so on.
    outputs: dict[str, str] = field(default_factory=dict)
    #: What was measured. The keys depend on the command.
    figures: dict[str, Any] = field(default_factory=dict)
    #: The inputs, model and options behind the result. A rerun compares them.
    sources: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    #: True when a rerun found this result and kept it.
    skipped: bool = False
    version: str = __version__
    format_version: int = FORMAT_VERSION


@dataclass
class Outcome:
    """What became of a whole command."""

    items: list[Record] = field(default_factory=list)
    #: The model that the command trained or checked, if any.
    model: Record | None = None
    #: Why the command stopped early, if it did.
    error: str = ""

    @property
    def problems(self) -> list[str]:
        """The error and the failed items' messages. Empty when everything went well."""
        failed = [item.message for item in self.items if item.status != "done"]
        return list(dict.fromkeys([self.error, *failed] if self.error else failed))


def to_json(value: Any) -> str:
    """Write options, a record or an outcome as JSON."""
    plain = dataclasses.asdict(value) if hasattr(value, "__dataclass_fields__") else value
    return json.dumps(plain, indent=1, default=str, allow_nan=False)


def job_text(command: str, options: Options) -> str:
    """Write a job file's content. Only this very version of the engine will run it."""
    return to_json(
        {"command": command, "version": __version__, "options": dataclasses.asdict(options)}
    )


def read_job(path: Path) -> tuple[str, Options]:
    """Read a job file's command and options."""
    job = read_json(path)
    command, values = job.get("command"), job.get("options")
    if not isinstance(command, str) or command not in JOBS or not isinstance(values, dict):
        raise UserError(f'{path} needs a "command" ({", ".join(COMMANDS)}) and its "options".')
    if job.get("version", __version__) != __version__:
        raise UserError(version_mismatch(job["version"], __version__))
    return command, JOBS[command].from_mapping(values)


def version_mismatch(wanted: str, found: str) -> str:
    """Word the error of an engine that is not the caller's version."""
    return (
        f"The engine is emrestore {found}, but {wanted} is needed. In Scipion, unset "
        "EMRESTORE_PYTHON if it is set, and run: scipion3 installb emrestore"
    )


def outcome_path(job: Path) -> Path:
    """Give the file in which `emrestore run` leaves a job's outcome."""
    return job.with_suffix(".outcome.json")


def read_outcome(path: Path) -> Outcome:
    """Read a job's outcome."""
    data = read_json(path)
    model = Record(**data["model"]) if data["model"] else None
    return Outcome([Record(**item) for item in data["items"]], model, data["error"])


def read_record(path: Path) -> Record:
    """Read an item's result record."""
    try:
        return Record(**read_json(path))
    except TypeError as error:
        raise UserError(f"{path} is not a result record of this version of emrestore.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise UserError(f"{path} is over the limit of 64 MiB for a JSON file.")
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise UserError(f"{path} must hold a JSON object, in braces.")
    return data
