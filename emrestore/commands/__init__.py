"""Commands: files in, files out. Each checks its inputs before it imports torch."""

import importlib
import os

from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.base import Options

# torch reads this at its first allocation. With small pages, prediction on the CPU spends a third
# of its time in page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def run_command(command: str, options: Options) -> Outcome:
    """Run a command. Whatever the user can mend ends up in the outcome's problems."""
    outcome, (module, _, step) = Outcome(), command.partition(" ")
    try:
        getattr(importlib.import_module(f"{__name__}.{module}"), step or "run")(options, outcome)
    except UserError as error:
        outcome.error = str(error)
    except OSError as error:
        outcome.error = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
    return outcome
