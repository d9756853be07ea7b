"""Commands: files in, files out. Each checks its inputs before it imports torch."""

import os

from emrestore.contract.jobs import Outcome
from emrestore.contract.options.base import Options
from emrestore.contract.options.batch import BatchOptions

# torch reads this at its first allocation. With small pages, prediction on the CPU spends a third
# of its time in page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
_TERMINATED = "emrestore: stopped by SIGTERM. Run the same command again to go on."


def run_command(command: str, options: Options, once: bool = False) -> Outcome:
    """Run a command. Whatever the user can mend ends up in the outcome's problems.

    `once` is for a task of a watch, which has the watch's options and must not start another.
    """
    from emrestore.commands.execution import reporting
    from emrestore.commands.signals import tidy_on_sigterm
    from emrestore.commands.spreading import spread

    outcome = Outcome()
    with tidy_on_sigterm(_TERMINATED), reporting(outcome):
        if isinstance(options, BatchOptions) and options.watch and not once:
            from emrestore.commands.watching import watch

            return watch(command, options)
        return spread(command, options)
    return outcome
