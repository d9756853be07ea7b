"""The options that spread a command over a cluster, or make it follow a folder."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import Options, flag, option


@dataclass(frozen=True)
class ClusterOptions(Options):
    """How the work is shared out. None of these changes a result."""

    shard: Optional[str] = option(
        None,
        "I/N does the I-th of N shares of the items, counted from 1. Shards may run at the same "
        "time or in any order. The first to need the model trains it, on all the inputs.",
    )
    stage: Literal["all", "halves", "model"] = option(
        "all",
        "Stop once the half tomograms that training needs are reconstructed, or once the model is "
        "trained. A scheduler can then give each stage its own resources.",
    )
    slurm: bool = option(
        False, "Run on Slurm, as an array, and wait for it. --device says what each task takes."
    )
    slurm_tasks: int = option(16, "The most tasks in the array.", within=(1, 1000))
    slurm_minutes: int = option(
        240,
        "The time limit of each task. One that reaches it is queued again, up to three times.",
        within=(5, 10**6),
    )
    sbatch: Tuple[str, ...] = option(
        (), "Options for sbatch, without their dashes: partition=gpu account=lab mem=32G."
    )

    @property
    def share(self) -> tuple[int, int]:
        """The index of this shard, counted from 0, and the number of shards."""
        number, count = (self.shard or "1/1").split("/")
        return int(number) - 1, int(count)

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.shard is not None and not (
            re.fullmatch(r"[0-9]{1,6}/[0-9]{1,6}", self.shard)
            and 0 <= self.share[0] < self.share[1]
        ):
            problems.add(f"--shard must be I/N with I from 1 to N, as in 2/8, not {self.shard!r}.")
        if self.shard and self.slurm:
            problems.add("--slurm makes its own shards. Leave out --shard.")
        for setting in self.sbatch:
            if not re.fullmatch(r"[a-z][a-z-]+(=.+)?", setting):
                problems.add(f"--sbatch takes long options such as partition=gpu, not {setting!r}.")
            elif setting.partition("=")[0] in _SET_BY_US:
                problems.add(
                    f"--sbatch {setting} is set by emrestore. Use --slurm-tasks, --slurm-minutes "
                    "and --device."
                )
        self._need("slurm", ("slurm_tasks", "slurm_minutes", "sbatch"), problems)
        if (self.shard or self.slurm) and not getattr(self, "output", True):
            problems.add("--output is required.")

    def _need(self, switch: str, names: tuple[str, ...], problems: Problems) -> None:
        for name in names:
            if getattr(self, name) != getattr(type(self), name) and not getattr(self, switch):
                problems.add(f"{flag(name)} needs {flag(switch)}.")


_SET_BY_US = ("array", "time", "nodes", "ntasks", "ntasks-per-node", "signal", "output", "error")


@dataclass(frozen=True)
class BatchOptions(ClusterOptions):
    """What every command with a result for each input can do."""

    watch: bool = option(
        False, "Follow the input folders or patterns, and take each item once it is complete."
    )
    settle_seconds: float = option(
        30.0,
        "With --watch, how long an item's files must stay unchanged. A tilt series that an mdoc "
        "describes must stay so ten times as long.",
        within=(0.1, 86400),
    )
    idle_seconds: Optional[float] = option(
        None,
        "With --watch, end when nothing has arrived for this long. By default Ctrl-C ends it.",
        within=(0.1, 1e7),
    )
    train_on_first: int = option(
        1,
        "With --watch and no model, wait for this many items before training.",
        within=(1, 10**6),
    )
    report: bool = option(True, "Write no COMMAND_report.html in the output folder.")

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        self._need("watch", ("settle_seconds", "idle_seconds", "train_on_first"), problems)
        if self.watch and (self.shard or self.stage != "all"):
            problems.add(
                "--watch takes no --shard or --stage. Give it several devices, or --slurm."
            )
        if self.watch and not getattr(self, "output", None):
            problems.add("--output is required.")
