"""`--watch`: running a command again and again, on the items that have become complete."""

import contextlib
import functools
import glob
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from emrestore.bindings.imod.stacks import whole_stem
from emrestore.commands.arrivals import Arrival, being_written, find_arrivals, is_open_in_serialem
from emrestore.commands.batch import GO_ON, Item
from emrestore.commands.execution import execute, new_context, reporting
from emrestore.commands.inputs import model_digest
from emrestore.commands.ledger import Ledger
from emrestore.commands.progress import hushed, log
from emrestore.commands.spreading import changed, devices_of, spread, under_torchrun
from emrestore.commands.stamps import files_in, stamp
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import IMAGE_ENDING, stem_of
from emrestore.contract.jobs import Outcome, Record
from emrestore.contract.options.base import flag
from emrestore.contract.options.batch import BatchOptions, ClusterOptions
from emrestore.io.images.image import open_file

# In settling times. A microscope may take minutes between two tilts, and a disk to be cleared.
_LONG_WAIT = 10
_TRIES = 3
# Of a finished item only so many files are looked at again, since a series has many movies.
_FILES_FOLLOWED = 16


@dataclass(eq=False)
class _Entry:
    """What is known of one arrival."""

    arrival: Arrival
    #: What the command would make of it alone, or why it cannot be used as it is.
    items: list[Item] = field(default_factory=list)
    problem: str = ""
    #: The stamps of its files, and when it is due if they stay so.
    stamps: dict[Path, list[int]] = field(default_factory=dict)
    due: float = 0.0
    #: Whether it has had its turn with these stamps, and how many turns have got as far as work.
    is_taken: bool = False
    turns: int = 0
    told: str = ""

    @property
    def name(self) -> str:
        return self.items[0].name if self.items else self.arrival[0].name

    def is_named_in(self, text: str) -> bool:
        outputs = [path for item in self.items for path in item.outputs.values()]
        return any(str(path) in text for path in (*self.arrival, *outputs))

    def tell(self, reason: str) -> None:
        if reason != self.told:
            log.warning("Not taking %s for now: %s", self.name, reason)
        self.told = reason


def watch(command: str, options: BatchOptions) -> Outcome:
    """Follow the inputs until they are idle or the user ends it, and keep the report current."""
    watcher = _Watcher(command, options)
    log.info("Watching. An item is taken once it is unchanged for %g s.", options.settle_seconds)
    try:
        with reporting(watcher.outcome):
            watcher.run()
    finally:
        with reporting(watcher.outcome):
            watcher.report()
    if not (watcher.outcome.items or watcher.outcome.error):
        log.warning("Nothing arrived that this command takes.")
    return watcher.outcome


class _Watcher:
    def __init__(self, command: str, options: BatchOptions) -> None:
        self._command, self._options = command, options
        self._output: Path = getattr(options, "output")  # noqa: B009
        self._check()
        self._entries: dict[Arrival, _Entry] = {}
        self._records: dict[str, Record] = {}
        self._ledger, self.outcome = Ledger(command, options, is_shared=False), Outcome()
        self._trains = self._has_run = False
        self._last_news = time.monotonic()

    def _check(self) -> None:
        options, output, problems = self._options, self._output, Problems()
        if under_torchrun():
            problems.add("--watch is not for use under torchrun. Give it several devices instead.")
        if IMAGE_ENDING.search(output.name):
            problems.add(f"--watch needs a folder for --output, and {output} is one file.")
        if getattr(options, "input", ()) and getattr(options, "even", ()):
            problems.add("--watch follows either --input, or --even and --odd.")
        for name in ("mask", "target", "labels"):
            if getattr(options, name, None):
                problems.add(f"--watch takes no {flag(name)}. Train first, and then give --model.")
        for path in (p for name in ("input", "even", "odd") for p in getattr(options, name, ())):
            fixed = next(
                p for p in (path, *path.parents) if p.exists() or not glob.has_magic(str(p))
            )
            if not fixed.exists():
                problems.add(f"{fixed} does not exist, so it cannot be watched.")
            elif output.resolve() == (path if path.is_dir() else path.parent).resolve():
                problems.add(f"Results in {output} would be taken for arrivals. Change --output.")
        with problems.gather():
            if model := getattr(options, "model", None):
                model_digest(model)
        problems.raise_any()
        # Nobody may be there when the first item arrives.
        for device in () if options.slurm else devices_of(options):
            if device.startswith("cuda"):
                from emrestore.learning.devices import find_device

                find_device(device)

    def run(self) -> None:
        options, shown = self._options, list[Record]()
        while True:
            arrivals, lone_halves = find_arrivals(options)
            now = time.monotonic()
            ready = self._look([one for one in arrivals if not self._is_result(one[0])], now)
            is_idle = now - self._last_news > (options.idle_seconds or float("inf")) and all(
                entry.due <= now or entry.problem for entry in self._entries.values()
            )
            needed = options.train_on_first if self._trains and not self._has_run else 1
            if len(ready) >= needed or (ready and is_idle):
                # Only what this watch has made is replaced unasked, when its input has grown.
                self._take([entry for entry in ready if entry.turns], overwrite=True)
                self._take([entry for entry in ready if not entry.is_taken], overwrite=False)
                self._last_news = time.monotonic()
            elif is_idle:
                self.outcome.error = "\n".join(lone_halves)
                for entry in self._entries.values():
                    entry.problem = entry.problem or entry.told * (not entry.is_taken)
                return
            else:
                time.sleep(min(10, options.settle_seconds / 3))
            if shown != (shown := self._rows()):
                # The last report will say so, if the disk is still full.
                with hushed(logging.INFO), contextlib.suppress(UserError):
                    self.report()

    def _is_result(self, path: Path) -> bool:
        output = self._output.absolute()
        return output in (path, path.parent) or output / "halves" == path.parent

    def _look(self, arrivals: Sequence[Arrival], now: float) -> list[_Entry]:
        """Bring the entries up to date, and give those that are complete."""
        self._entries = {one: self._entries.get(one) or _Entry(one) for one in arrivals}
        listing = functools.cache(_by_stem)
        for entry in self._entries.values():
            self._follow(entry, listing, now)
        due = [e for e in self._entries.values() if not e.is_taken and e.due <= now]
        written = being_written(path for entry in due for path in entry.stamps)
        ready = []
        for entry in due:
            if is_open_in_serialem(entry.arrival[0]):
                entry.tell(f"SerialEM has marked {entry.arrival[0]} as open, by an .openTS file.")
            elif busy := written.intersection(entry.stamps):
                entry.tell(f"{min(busy)} is still open for writing.")
            elif entry.problem:
                entry.tell(entry.problem)
                # What it lacks may arrive anywhere.
                self._plan(entry)
                entry.due = now + self._options.settle_seconds
            else:
                ready.append(entry)
        return ready

    def _follow(
        self, entry: _Entry, listing: Callable[[Path], dict[str, list[Path]]], now: float
    ) -> None:
        def stamps(most: int | None) -> dict[Path, list[int]]:
            # Angles, transforms and halves may arrive after a stack, and change what it gives.
            beside = [file for path in entry.arrival for file in listing(path.parent)[_stem(path)]]
            read = [path for item in entry.items for path in files_in(item.sources)]
            return {path: stamp(path) for path in (*entry.arrival, *beside, *read[:most])}

        if not stamps(_FILES_FOLLOWED if entry.is_taken else None).items() <= entry.stamps.items():
            self._plan(entry)
            is_series = entry.arrival[0].suffix.lower() == ".mdoc"
            wait = self._options.settle_seconds * (_LONG_WAIT if is_series else 1)
            entry.stamps, entry.due, entry.is_taken = stamps(None), time.monotonic() + wait, False
            self._last_news = now

    def _plan(self, entry: _Entry) -> None:
        """Have the command check an arrival alone, and say which files it would read."""
        options = self._options_for([entry], overwrite=True)
        context = new_context(self._command, options)
        context.plans = "always"
        with hushed():
            outcome = execute(self._command, options, context)
        path = entry.arrival[0]
        with reporting(outcome):
            if getattr(options, "kind", "") == "volume" and open_file(path).shape[0] == 1:
                raise UserError(f"{path} is one slice, and --watch takes volumes as single files.")
        entry.items, entry.problem = context.items, outcome.error
        self._trains |= "model" in context.stages

    def _take(self, entries: list[_Entry], overwrite: bool) -> None:
        if not entries:
            return
        # Items of one name are told apart by their folders, but only in each other's company.
        names = {entry.name.casefold() for entry in entries}
        twins = [
            entry
            for entry in self._entries.values()
            if entry.is_taken and not entry.problem and entry.name.casefold() in names
        ]
        outcome = spread(self._command, self._options_for(entries + twins, overwrite))
        self._records |= {record.name: record for record in outcome.items}
        self.outcome.model = self.outcome.model or outcome.model
        for problem in Outcome(outcome.items).problems:
            log.warning("%s", problem)
        if outcome.error:
            return self._blame(entries, outcome.error)
        self._has_run = True
        passing = {r.name for r in outcome.items if r.message.endswith(GO_ON)}
        for entry in entries:
            entry.turns += 1
            entry.is_taken, entry.told = entry.name not in passing or entry.turns >= _TRIES, ""
            if not entry.is_taken:
                entry.due = time.monotonic() + _LONG_WAIT * self._options.settle_seconds

    def _blame(self, entries: list[_Entry], error: str) -> None:
        """Set aside the entries that have stopped a run, so that the others get another turn."""
        named = [entry for entry in entries if entry.is_named_in(error)]
        if not (named or self._has_run):
            raise UserError(error)
        for entry in named or entries:
            lines = [line for line in error.splitlines() if entry.is_named_in(line)]
            entry.is_taken, entry.problem = True, "\n".join(lines) or error
            entry.tell(entry.problem)

    def _options_for(self, entries: Sequence[_Entry], overwrite: bool) -> ClusterOptions:
        columns = list(zip(*(entry.arrival for entry in entries)))
        inputs = dict(zip(("even", "odd") if len(columns) == 2 else ("input",), columns))
        overwrite |= getattr(self._options, "overwrite", False)
        return changed(self._options, **inputs, overwrite=overwrite, report=False)

    def _rows(self) -> list[Record]:
        rows = dict(self._records)
        for entry in self._entries.values():
            if entry.problem and entry.told:
                rows[entry.name] = Record(entry.name, "failed", entry.problem)
            elif not (entry.is_taken or entry.turns):
                rows[entry.name] = Record(entry.name, message=entry.told)
        return list(rows.values())

    def report(self) -> None:
        self.outcome.items = self._rows()
        if self.outcome.items:
            self._ledger.write_report(self.outcome.items, self.outcome)


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in folder.glob("[!.]*"):
        groups[_stem(path)].append(path)
    return groups


def _stem(path: Path) -> str:
    return whole_stem(Path(f"{stem_of(Path(path.name.removesuffix('.mdoc')))}.mrc"))
