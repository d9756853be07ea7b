"""What the batch runner knows of the run that it is part of."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from emrestore.contract.jobs import Record
from emrestore.contract.options.batch import ClusterOptions

if TYPE_CHECKING:
    from emrestore.commands.batch import Item
    from emrestore.commands.ledger import Ledger
    from emrestore.learning.team import Team


class Stop(Exception):
    """Ends a command early and well, since this process has done its part. It may hold records."""


@dataclass
class Context:
    """One process's view of a run. Commands never see it: the batch runner and the trainer do."""

    options: ClusterOptions = field(default_factory=ClusterOptions)
    ledger: "Ledger | None" = None
    #: This process's place among those that run the command together.
    rank: int = 0
    ranks: int = 1
    #: The ranks, while they train.
    team: "Team | None" = None
    #: Where the ranks meet to train, as torch.distributed takes it. Empty if they are not to.
    rendezvous: str = ""
    #: When to stop after the checks, and only note in `stages` what is to be done.
    plans: Literal["never", "if there is work", "always"] = "never"
    stages: list[str] = field(default_factory=list)
    #: Whether a model stands although other inputs have arrived since it was trained.
    keeps_model: bool = False
    #: The items whose places were checked, other than models.
    items: "list[Item]" = field(default_factory=list)
    #: The number of each name, in the order in which the command brought them.
    numbers: dict[str, int] = field(default_factory=dict)
    endings: list[Callable[[list[Record]], None]] = field(default_factory=list)
    #: An error that no user can mend. It is raised once the other items are done.
    fault: Exception | None = None

    @property
    def is_parallel(self) -> bool:
        """Whether other processes may be writing to the same folder."""
        return self.ranks > 1 or self.options.shard is not None

    def owns(self, name: str) -> bool:
        """Tell whether an item belongs to this shard."""
        index, count = self.options.share
        return self.numbers.setdefault(name, len(self.numbers)) % count == index

    def enrol(self, item: "Item") -> None:
        """Count an item as part of the run."""
        self.items.append(item)
        self.numbers.setdefault(item.name, len(self.numbers))

    def begin(self, items: "Sequence[Item]", *stages: str) -> None:
        """Come to some items. They are of the first of `stages`, and the others follow."""
        if self.ledger and items:
            self.ledger.locate(items[0])
        if self.plans == "always" or (
            self.plans != "never" and not all(i.finished() for i in items)
        ):
            self.stages = list(stages)
            raise Stop
        if self.ledger and items:
            self.ledger.is_open = True


_CURRENT: ContextVar[Context] = ContextVar("emrestore")


def current() -> Context:
    """Give the context of the command that is running, or that of a run alone."""
    return _CURRENT.get(None) or Context()


@contextlib.contextmanager
def within(context: Context) -> Iterator[None]:
    """Run a command in a context."""
    token = _CURRENT.set(context)
    try:
        yield
    finally:
        _CURRENT.reset(token)
