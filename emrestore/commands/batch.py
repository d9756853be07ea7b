"""The one batch runner: where results may go, which can be kept, and who makes each."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emrestore.commands.context import Stop, current
from emrestore.commands.locks import lock_path, locked
from emrestore.commands.progress import log, speak_up
from emrestore.commands.stamps import files_in, fingerprint, stamp
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Record, read_record, to_json
from emrestore.io.atomic import write_bytes

__all__ = ["GO_ON", "Item", "at_end", "fingerprint", "identities", "run_first", "run_items"]

#: Writes an item's outputs, and gives its figures.
Work = Callable[[], dict[str, Any]]
# A temporary name is some 90 bytes longer than its final one, which file systems cut at 255.
_MAX_NAME_BYTES = 160
#: The end of the message of a fault that may pass.
GO_ON = "Finished work is kept, and the same command goes on from there."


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
    def is_model(self) -> bool:
        """Whether it is a model, which has no row in the report and belongs to no shard."""
        return next(iter(self.outputs)) == "model"

    @property
    def _main(self) -> Path:
        return next(iter(self.outputs.values()))

    def earlier_record(self) -> Record | None:
        """Give the record that is on disk, whatever it says."""
        try:
            return read_record(self.record_path)
        except UserError:
            return None

    def finished(self) -> Record | None:
        """Give the record of an earlier run whose result still stands."""
        return self._standing(self.earlier_record())

    def _standing(self, record: Record | None) -> Record | None:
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
        if not self.is_model:
            current().enrol(self)
        paths = [*self.outputs.values(), self.record_path]
        for path in paths:
            folder = _nearest_folder(path)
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
        if not overwrite and (taken := self._in_the_way()):
            problems.add(
                f"{taken[0]} exists, and is not the result of these inputs, model and options. "
                "Add --overwrite to replace it, or choose another --output."
            )

    def _in_the_way(self) -> list[Path]:
        # Another worker may be at this item. It writes the record first, so that is read last.
        existing = [path for path in self.outputs.values() if os.path.lexists(path)]
        has_record, record = os.path.lexists(self.record_path), self.earlier_record()
        if record is None:
            return existing + [self.record_path] * has_record
        if self._standing(record):
            return []
        if not self._same_sources(record) or (record.status == "done" and self._main in existing):
            return existing
        # A run that was cut short leaves its own files. Any other change is the user's.
        stamps = record.figures.get("stamps", {})
        return [path for path in existing if stamps.get(path.name, stamp(path)) != stamp(path)]

    def run(self, work: Work) -> Record:
        """Do the work, unless it is done. If another process is at it, wait for that."""
        record = self.attempt(work, stamp(self.record_path), wait=True)
        assert record
        return record

    def attempt(self, work: Work, seen: list[int], wait: bool) -> Record | None:
        """Do as `run`, or without `wait` give None for an item that another process is at.

        `seen` is the stamp that the record had when this run set out.
        """
        if (record := self.finished()) and not lock_path(self.record_path).exists():
            return self._kept(record, seen)
        context = current()
        try:
            with locked(self.record_path, wait=False, required=context.is_parallel) as held:
                if held:
                    return self._settle(work, seen)
            if not wait:
                return None
            if context.ranks == 1:
                log.info("Waiting for another process, which is making %s.", self._main)
            with locked(self.record_path, wait=True, required=context.is_parallel):
                return self._settle(work, seen)
        except OSError as error:
            return record or Record(self.name, "failed", self.explain(error), sources=self.sources)

    def _kept(self, record: Record, seen: list[int]) -> Record:
        if stamp(self.record_path) != seen:
            return replace(record, skipped=False)
        if current().rank == 0:
            log.info("%s is up to date.", self._main)
        return record

    def _settle(self, work: Work, seen: list[int]) -> Record:
        """Holding the lock, take what another process has made of this item, or else make it."""
        record = self.earlier_record()
        if standing := self._standing(record):
            return self._kept(standing, seen)
        if record and stamp(self.record_path) != seen:
            if record.status == "failed" and self._same_sources(record):
                return record
            if record.status == "done":
                message = (
                    f"Another run has just made {self._main} from other inputs or options. "
                    "Choose another --output."
                )
                return Record(self.name, "failed", message, sources=self.sources)
        return self._make(work)

    def _make(self, work: Work) -> Record:
        record, began = Record(self.name, sources=self.sources), time.monotonic()
        speak_up()
        # An earlier result keeps its own record until the moment that it is replaced.
        claims = not any(os.path.lexists(path) for path in self.outputs.values())
        earlier = stamp(self._main)
        try:
            if claims:
                self._write(record)
            figures = work()
            self._discard_if_inputs_changed()
            done = replace(record, status="done", outputs=self._output_names())
            done.figures = figures | {"stamps": self._stamps()}
            done.seconds = round(time.monotonic() - began, 2)
            self._write(done)
            return done
        except Exception as error:
            record.status, record.message = "failed", self.explain(error)
        record.seconds = round(time.monotonic() - began, 2)
        if claims or stamp(self._main) != earlier:
            # The first cause is the one to report, and the rerun copes without this record.
            with contextlib.suppress(UserError):
                self._write(record)
        return record

    def _discard_if_inputs_changed(self) -> None:
        # A model is worth keeping all the same, and its record tells what it was trained on.
        for path, then in {} if self.is_model else files_in(self.sources).items():
            if stamp(path) not in (then, []):
                for output in self.outputs.values():
                    output.unlink(missing_ok=True)
                raise UserError(f"{path} changed while it was being read. {GO_ON}")

    def explain(self, error: Exception) -> str:
        """Word a failure by its cause. A fault of the disk reads the same for every item."""
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        of_system = next((cause for cause in causes if isinstance(cause, OSError)), None)
        folder = _nearest_folder(self.record_path)
        if of_system and of_system.errno in (errno.ENOSPC, errno.EDQUOT):
            named = Path(str(error).partition(" cannot be ")[0])
            is_ours = isinstance(error, OSError) or folder in named.absolute().parents
            cause = f"{folder} cannot be written: {of_system.strerror}." if is_ours else error
            return f"{cause} Make room. {GO_ON}"
        if of_system and not os.access(folder, os.W_OK | os.X_OK):
            return f"{folder} cannot be written: {of_system.strerror}. {GO_ON}"
        for path, then in files_in(self.sources).items():
            if (now := stamp(path)) != then or not now:
                what = "changed while it was being read" if now else "has vanished"
                return f"{path} {what}. {GO_ON}"
        if isinstance(error, UserError):
            return str(error)
        if isinstance(error, OSError):
            return f"{error.filename or self._main} cannot be used: {error.strerror or error}."
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return f"There is not enough memory to make {self._main}."
        current().fault = current().fault or error
        return f"{self.name} met an unexpected error: {error!r}."

    def _write(self, record: Record) -> None:
        write_bytes(self.record_path, to_json(record).encode())

    def _same_sources(self, record: Record) -> bool:
        return bool(record.sources == json.loads(to_json(self.sources)))

    def _stamps(self) -> dict[str, list[int]]:
        return {path.name: stamp(path) for path in self.outputs.values()}

    def _output_names(self) -> dict[str, str]:
        return {role: str(path.absolute()) for role, path in self.outputs.items()}


Jobs = Iterable[tuple[Item, Work]]


def run_items(jobs: Jobs) -> list[Record]:
    """Do this process's share of a command's results, and give the records of that share.

    A shard has every n-th item. Ranks take whichever item is free next, and the first rank then
    waits for the rest, so that it also does any whose rank has died.
    """
    context, jobs = current(), list(jobs)
    if context.options.stage != "all":
        raise Stop
    own = [job for job in jobs if context.owns(job[0].name)]
    context.begin([item for item, _ in own], "all")
    return _share_out(own, context.rank == 0, context.ledger.note if context.ledger else None)


def run_first(jobs: Jobs, for_training: bool) -> list[Record]:
    """Make what a command's results are made from. Gives the records that this process needs.

    Training needs them all. So every shard begins with its own, and then helps with the rest.
    """
    context, jobs = current(), list(jobs)
    own = [job for job in jobs if context.owns(job[0].name)]
    is_last = context.options.stage == "halves"
    if context.options.stage == "model" and not for_training:
        raise Stop
    needed = jobs if for_training and not is_last else own
    stages = ("halves", "model", "all") if for_training else ("halves",) if is_last else ("all",)
    context.begin([item for item, _ in needed], *stages)
    in_turn = own + [job for job in needed if not context.owns(job[0].name)]
    records = _share_out(in_turn, not is_last or context.rank == 0, None)
    if is_last or not needed:
        raise Stop(*records)
    return sorted(records, key=lambda record: context.numbers[record.name])


def _share_out(
    jobs: Sequence[tuple[Item, Work]], waits: bool, note: Callable[[Record], None] | None
) -> list[Record]:
    seen, records = [stamp(item.record_path) for item, _ in jobs], dict[int, Record]()
    for wait in (False, True)[: 1 + waits]:
        for index, (item, work) in enumerate(jobs):
            if index not in records and (record := item.attempt(work, seen[index], wait)):
                records[index] = record
                if note:
                    note(record)
                # Its device may be broken for good, and the other ranks can do the rest.
                if (fault := current().fault) and current().ranks > 1:
                    raise fault
    return [records[index] for index in sorted(records)]


def at_end(write: Callable[[list[Record]], None]) -> None:
    """Have a file that lists all items written when the command ends, from every worker's records.

    No other worker writes such a file at the same time.
    """
    current().endings.append(write)


def identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Identify the files that exist among `paths`, whatever links lead to them."""
    found = set()
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            found.add((status.st_dev, status.st_ino))
    return found


def _nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if os.path.lexists(parent))
