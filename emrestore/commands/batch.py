"""The one batch runner: where results may go, which can be kept, and a record for each."""

import json
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emrestore.commands.progress import log
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Record, read_record, to_json
from emrestore.io.atomic import write_bytes

# A temporary name is some 90 bytes longer than its final one, which file systems cut at 255.
_MAX_NAME_BYTES = 160


@dataclass(frozen=True)
class Item:
    """One unit of work: the files it will write, and all that decides their content.

    The first output is the main one.
    """

    name: str
    record_path: Path
    outputs: dict[str, Path]
    sources: dict[str, Any]

    @property
    def _main(self) -> Path:
        return next(iter(self.outputs.values()))

    def finished(self) -> Record | None:
        """Give the record of an earlier run whose result still stands."""
        record = self._earlier_record()
        if record is None or record.status != "done" or not self._same_sources(record):
            return None
        if not all(path.is_file() for path in self.outputs.values()):
            return None
        if record.figures.get("stamps") != self._stamps():
            return None
        return replace(record, skipped=True, outputs=self._output_names())

    def check_place(
        self, inputs: set[tuple[int, int]], overwrite: bool, problems: Problems
    ) -> None:
        """Find what would keep this item from writing, or make it destroy something."""
        paths = [*self.outputs.values(), self.record_path]
        for path in paths:
            folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
            if len(os.fsencode(path.name)) > _MAX_NAME_BYTES:
                problems.add(f"The name of {path} is over the limit of {_MAX_NAME_BYTES} bytes.")
                return
            if not folder.is_dir() or path.is_dir():
                wrong = f"{path} is a folder" if path.is_dir() else f"{folder} is not a folder"
                problems.add(f"The results cannot be written: {wrong}. Choose another --output.")
                return
            if identities([path]) & inputs:
                problems.add(f"{path} is an input, and is never replaced. Choose another --output.")
                return
            if not (os.access(folder, os.W_OK | os.X_OK) or self.finished()):
                problems.add(f"{folder} is not writable. Choose another --output.")
                return
        if not (overwrite or self.finished()) and (taken := self._in_the_way()):
            problems.add(
                f"{taken[0]} exists, and is not the result of these inputs, model and options. "
                "Add --overwrite to replace it, or choose another --output."
            )

    def _in_the_way(self) -> list[Path]:
        record = self._earlier_record()
        existing = [path for path in self.outputs.values() if os.path.lexists(path)]
        if record is None:
            return existing + [self.record_path] * os.path.lexists(self.record_path)
        if not self._same_sources(record) or (record.status == "done" and self._main in existing):
            return existing
        # A run that was cut short leaves its own files. Any other change is the user's.
        stamps = record.figures.get("stamps", {})
        return [path for path in existing if stamps.get(path.name, _stamp(path)) != _stamp(path)]

    def run(self, work: Callable[[], dict[str, Any]]) -> Record:
        """Do the work, which writes the outputs and gives the figures, unless it is done."""
        if record := self.finished():
            log.info("%s is up to date.", self._main)
            return record
        record, began = Record(self.name, sources=self.sources), time.monotonic()
        # An earlier result keeps its own record until the moment that it is replaced.
        claims = not any(os.path.lexists(path) for path in self.outputs.values())
        earlier = _stamp(self._main)
        try:
            if claims:
                self._write(record)
            record.figures = work() | {"stamps": self._stamps()}
            record.status, record.outputs = "done", self._output_names()
        except UserError as error:
            record.status, record.message = "failed", str(error)
        record.seconds = round(time.monotonic() - began, 2)
        if claims or record.status == "done" or _stamp(self._main) != earlier:
            self._write(record)
        return record

    def _write(self, record: Record) -> None:
        write_bytes(self.record_path, to_json(record).encode())

    def _earlier_record(self) -> Record | None:
        try:
            return read_record(self.record_path)
        except UserError:
            return None

    def _same_sources(self, record: Record) -> bool:
        return bool(record.sources == json.loads(to_json(self.sources)))

    def _stamps(self) -> dict[str, list[int]]:
        return {path.name: _stamp(path) for path in self.outputs.values()}

    def _output_names(self) -> dict[str, str]:
        return {role: str(path.absolute()) for role, path in self.outputs.items()}


def fingerprint(paths: Iterable[Path]) -> dict[str, list[int]]:
    """Describe input files well enough to notice a change: by real path, size and time."""
    return {str(path.resolve()): _stamp(path) for path in paths}


def identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Identify the files that exist among `paths`, whatever links lead to them."""
    return {(path.stat().st_dev, path.stat().st_ino) for path in paths if path.exists()}


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else []
