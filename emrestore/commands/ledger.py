"""The records of a whole batch, gathered from all its workers, and the files that list them."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from emrestore.commands.batch import Item
from emrestore.commands.locks import locked
from emrestore.contract.errors import UserError
from emrestore.contract.image_names import IMAGE_ENDING
from emrestore.contract.jobs import Outcome, Record, read_record, to_json
from emrestore.contract.options.base import Options
from emrestore.contract.options.batch import BatchOptions
from emrestore.io.atomic import write_bytes

_NOT_THE_WORK = {*BatchOptions.types(), "device", "overwrite"}


class Ledger:
    """One command's records. If `is_shared`, each also goes where other processes find it."""

    def __init__(self, command: str, options: Options, is_shared: bool) -> None:
        self.command, self._options, self.is_shared = command, options, is_shared
        self._records: dict[str, Record] = {}
        output: Path | None = getattr(options, "output", None)
        self._is_file = bool(output) and bool(
            IMAGE_ENDING.search(str(output)) or str(output).lower().endswith(".safetensors")
        )
        #: The output folder.
        self.folder = output.parent if output and self._is_file else output
        #: Whether any work has begun. A run that fails its checks writes nothing.
        self.is_open = False
        work = {k: v for k, v in dataclasses.asdict(options).items() if k not in _NOT_THE_WORK}
        self.stem, self._key = command.replace(" ", "_"), _digest(to_json(work))

    def locate(self, item: Item) -> None:
        """Find the output folder from an item, if no option names it."""
        self.folder = self.folder or item.record_path.parent

    def note(self, record: Record) -> None:
        """Keep an item's record."""
        is_new, self._records[record.name] = self._records.get(record.name) != record, record
        if self.is_shared and is_new:
            with contextlib.suppress(UserError):
                write_bytes(self._row(record.name), to_json(record).encode())

    def forget(self, names: Iterable[str]) -> None:
        """Drop what earlier runs said of some items."""
        for name in names:
            self._records.pop(name, None)
            self._row(name).unlink(missing_ok=True)

    def remove_rows(self) -> None:
        """Tidy up, once every worker has ended."""
        shutil.rmtree(self._row("").parent, ignore_errors=True)

    def records(self, names: Iterable[str]) -> list[Record]:
        """Give a record for each name, and for any other that was noted here."""
        return [self._find(name) for name in dict.fromkeys([*names, *self._records])]

    def _find(self, name: str) -> Record:
        if name not in self._records and self.is_shared:
            with contextlib.suppress(UserError):
                record = read_record(self._row(name))
                if all(map(os.path.exists, record.outputs.values())):
                    return record
        return self._records.get(name) or Record(name)

    def _row(self, name: str) -> Path:
        assert self.folder
        return self.folder / f".{self.stem}-{self._key}" / f"{_digest(name)}.json"

    def lock(self) -> contextlib.AbstractContextManager[bool]:
        """Keep other workers from writing the files that list all items."""
        if self.folder and self.is_shared:
            return locked(self.folder / "lists", wait=True, required=False)
        return contextlib.nullcontext(True)

    def write_report(self, records: list[Record], outcome: Outcome) -> None:
        """Write the report, if this is a batch with an output folder that asks for one."""
        is_wanted = getattr(self._options, "report", not self.command.endswith("train"))
        if self.folder and is_wanted and not self._is_file:
            from emrestore.commands.batch_report import write_report

            path = self.folder / f"{self.stem}_report.html"
            try:
                write_report(path, self.command, records, outcome)
            except UserError:
                # A fault of the disk is reported once, and a finished folder may be read-only.
                if not (outcome.problems or all(record.skipped for record in records)):
                    raise


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
