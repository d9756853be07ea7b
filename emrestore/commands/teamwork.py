"""Making one model on all the ranks. The first holds its lock, and writes its files."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from emrestore.commands.batch import Item
from emrestore.commands.context import current
from emrestore.commands.progress import log, speak_up
from emrestore.commands.signals import handling
from emrestore.commands.stamps import stamp
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Record, to_json
from emrestore.learning.devices import choose_device
from emrestore.learning.team import Team

#: Trains, and writes the model if it is told to.
Train = Callable[[bool], dict[str, Any]]


def train_together(item: Item, train: Train, device: str) -> Record:
    """Do as `item.run` does, on every rank, and give the first rank's record."""
    context = current()
    if context.rank == 0:
        speak_up()
        log.info("Gathering %d ranks.", context.ranks)
    # Python's own handlers would not run while torch waits for the others.
    with handling([signal.SIGTERM, signal.SIGINT], signal.SIG_DFL):
        context.team = Team(context.rendezvous, context.rank, context.ranks, choose_device(device))
    record = None
    try:
        record = (_follow if context.rank else _lead)(item, train, context.team)
        return record
    finally:
        context.team.leave(for_good=not (record and record.status == "done"))
        context.team = None


def _lead(item: Item, train: Train, team: Team) -> Record:
    def work() -> dict[str, Any]:
        team.of_first({"train": to_json(item.sources)})
        return train(True)

    seen = stamp(item.record_path)
    # Another command may be training this very model.
    while not (record := item.attempt(work, seen, wait=False)):
        team.of_first({})
        time.sleep(1)
    if record.status == "done":
        team.of_first({"record": asdict(record)})
    return record


def _follow(item: Item, train: Train, team: Team) -> Record:
    while "record" not in (order := team.of_first(None)):
        if not order:
            continue
        if order["train"] != to_json(item.sources):
            raise UserError(
                f"Rank {team.rank} has other inputs or options than the first. Give all ranks the "
                "same command, with files that they see at the same paths."
            )
        try:
            train(False)
        except (UserError, OSError, MemoryError) as error:
            raise UserError(item.explain(error)) from error
    # Listing the folder refreshes a network file system's view of what the first rank wrote.
    os.listdir(item.record_path.parent)
    return Record(**order["record"])
