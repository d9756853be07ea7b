"""Running a command's own code in this process, as a plan or as its part of the work."""

import contextlib
import importlib
from collections.abc import Iterator

from emrestore.commands.context import Context, Stop, within
from emrestore.commands.ledger import Ledger
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.base import Options
from emrestore.contract.options.batch import ClusterOptions


def new_context(command: str, options: Options, is_shared: bool = False) -> Context:
    """Give the context of a process alone. `is_shared` says that others will read its records."""
    if not isinstance(options, ClusterOptions):
        return Context()
    ledger = Ledger(command, options, is_shared or options.shard is not None)
    return Context(options, ledger, keeps_model=getattr(options, "watch", False))


def execute(command: str, options: Options, context: Context) -> Outcome:
    """Run a command. Whatever the user can mend ends up in the outcome's problems."""
    outcome, (module, _, step) = Outcome(), command.partition(" ")
    run = getattr(importlib.import_module(f"emrestore.commands.{module}"), step or "run")
    try:
        with reporting(outcome), within(context):
            run(options, outcome)
    except Stop as stop:
        outcome.items += stop.args
    finally:
        if context.rank == 0 and not context.stages:
            conclude(context, outcome)
    if context.fault:
        raise context.fault
    # The first rank speaks for all, and a shard for its own items.
    outcome.items = [
        record
        for record in outcome.items
        if context.rank == 0 and (record.name not in context.numbers or context.owns(record.name))
    ]
    return outcome


def conclude(context: Context, outcome: Outcome) -> None:
    """Write the files that list all the items."""
    ledger, records = context.ledger, outcome.items
    with reporting(outcome), contextlib.ExitStack() as stack:
        if ledger and ledger.is_open:
            # The records of a first stage are of no result.
            for record in outcome.items if context.options.stage == "all" else ():
                ledger.note(record)
            stack.enter_context(ledger.lock())
            records = ledger.records(context.numbers)
            if context.options.stage == "all":
                stack.callback(ledger.write_report, records, outcome)
        for write in context.endings:
            write(records)


@contextlib.contextmanager
def reporting(outcome: Outcome) -> Iterator[None]:
    """Make an error that the user can mend the outcome's, unless that has one."""
    try:
        yield
    except UserError as error:
        outcome.error = outcome.error or str(error)
    except OSError as error:
        cause = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
        outcome.error = outcome.error or cause
