"""Deciding where a command runs: here, as one of torchrun's ranks, on several devices or Slurm."""

import contextlib
import os
from dataclasses import replace
from typing import Any

from emrestore.commands.batch import GO_ON
from emrestore.commands.context import Context
from emrestore.commands.execution import conclude, execute, new_context, reporting
from emrestore.commands.progress import Meter, hushed
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome, Record
from emrestore.contract.options.base import DeviceOptions, Options
from emrestore.contract.options.batch import ClusterOptions

_STAGES = ("halves", "model", "all")
_OF_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


def under_torchrun() -> bool:
    """Tell whether this process is one of several that torchrun, or the like, has started."""
    return all(map(os.environ.get, _OF_TORCHRUN)) and os.environ["WORLD_SIZE"] != "1"


def spread(command: str, options: Options) -> Outcome:
    """Run a command once, wherever its options say."""
    if not isinstance(options, ClusterOptions):
        return execute(command, options, Context())
    if under_torchrun():
        return _as_rank_of_torchrun(command, options)
    if options.slurm or len(devices_of(options)) > 1:
        return _through_workers(command, options)
    return execute(command, options, new_context(command, options))


def devices_of(options: Options) -> list[str]:
    """List the devices that a command may use."""
    return options.devices if isinstance(options, DeviceOptions) else ["cpu"]


def changed(options: ClusterOptions, **values: Any) -> ClusterOptions:
    """Give the options with other values, for those of them that this command has."""
    return replace(options, **{k: v for k, v in values.items() if k in options.types()})


def as_rank(command: str, options: ClusterOptions, context: Context) -> Outcome:
    """Do one rank's part."""
    Meter.draws_bars = False
    # Until there is work, it has nothing to say that the first rank does not.
    with hushed() if context.rank else contextlib.nullcontext():
        # A rank whose device is broken would otherwise take every item, and fail it.
        if isinstance(options, DeviceOptions) and options.device != "cpu":
            from emrestore.learning.devices import choose_device

            choose_device(options.device)
        return execute(command, options, context)


def _as_rank_of_torchrun(command: str, options: ClusterOptions) -> Outcome:
    if options.slurm:
        raise UserError("--slurm submits its own jobs, and is not for use under torchrun.")
    context = new_context(command, options)
    try:
        context.rank, context.ranks, local = (int(os.environ[name]) for name in _OF_TORCHRUN[:3])
    except ValueError as error:
        raise UserError(f"RANK, WORLD_SIZE and LOCAL_RANK must be numbers: {error}.") from error
    context.rendezvous, devices = "env://", devices_of(options)
    if devices in (["auto"], ["cuda"]):
        import torch

        is_gpu = devices == ["cuda"] or torch.cuda.is_available()
        device = f"cuda:{local}" if is_gpu else "cpu"
    elif devices[0] == "cpu" or local < len(devices):
        device = devices[min(local, len(devices) - 1)]
    else:
        raise UserError(
            f"--device names {len(devices)} GPU(s), and none for local rank {local}. Name one for "
            "each rank of a node, or give --device cuda."
        )
    return as_rank(command, changed(options, device=device), context)


def _through_workers(command: str, options: ClusterOptions) -> Outcome:
    """Check everything here, and start workers only if something is left to do."""
    from emrestore.commands import ranks, slurm

    context = new_context(command, options)
    context.plans = "if there is work"
    outcome = execute(command, options, context)
    if not context.stages:
        return outcome
    last = "model" if command.endswith("train") and options.stage == "all" else options.stage
    stages = [stage for stage in context.stages if _STAGES.index(stage) <= _STAGES.index(last)]
    assert context.ledger
    ledger, names = context.ledger, list(filter(context.owns, context.numbers))
    ledger.is_shared = ledger.is_open = True
    ledger.forget(names)
    outcome, deaths = Outcome(model=outcome.model), list[str]()
    run = slurm.run_stages if options.slurm else ranks.run_stages
    try:
        with reporting(outcome):
            for part in run(command, options, stages, len(names), ledger):
                _merge(part, outcome, deaths)
        if last == "all" and not outcome.error:
            for record in outcome.items:
                ledger.note(record)
            outcome.items = ledger.records(names)
        _lay_blame(outcome, deaths, last == "all")
    finally:
        conclude(context, outcome)
    if not options.shard:
        ledger.remove_rows()
    return outcome


def _merge(part: Outcome | str, outcome: Outcome, deaths: list[str]) -> None:
    """Add a worker's outcome, or the news of its death."""
    if isinstance(part, str):
        deaths.append(part)
        return
    lines = [*outcome.error.splitlines(), *part.error.splitlines()]
    outcome.error = "\n".join(dict.fromkeys(lines))
    outcome.model = outcome.model or part.model
    outcome.items = list({r.name: r for r in [*outcome.items, *part.items]}.values())


def _lay_blame(outcome: Outcome, deaths: list[str], has_items: bool) -> None:
    """Fail what dead workers have left undone. A death whose work others did is no failure."""
    message = " ".join([*deaths, GO_ON])
    undone = [record.name for record in outcome.items if record.status == "running"]
    outcome.items = [
        Record(record.name, "failed", message) if record.name in undone else record
        for record in outcome.items
    ]
    if deaths and not has_items:
        outcome.error = outcome.error or message
