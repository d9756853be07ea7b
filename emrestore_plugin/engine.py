"""Running the engine from a protocol's step."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome, job_text, outcome_path, read_outcome
from emrestore.contract.options import JOBS
from emrestore_plugin import Plugin


def run_engine(protocol: Any, command: str, name: str, **values: Any) -> Outcome:
    """Run one job. It succeeds only by its outcome, since a queue hides exit codes."""
    on_gpu = protocol.usesGpu()
    if "device" in JOBS[command].types():
        values["device"] = f"cuda:{protocol._stepsExecutor.getGpuList()[0]}" if on_gpu else "cpu"
    if "report" in JOBS[command].types():
        values["report"] = False  # A job is one item of a run, which has its own viewers.
    job = Path(protocol._getExtraPath("jobs", f"{name}.json"))
    job.parent.mkdir(exist_ok=True)
    job.write_text(job_text(command, JOBS[command].from_mapping(values)))
    outcome_path(job).unlink(missing_ok=True)
    environment, workers = Plugin.getEnviron(), protocol.numberOfThreads.get() - 1
    if workers > 1 and not protocol.useQueueForSteps():
        environment["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // workers))
    with contextlib.suppress(subprocess.CalledProcessError):
        python = shlex.quote(str(Plugin.engine_python()))
        protocol.runJob(python, f"-I -m emrestore run {shlex.quote(str(job))}", env=environment)
    # Listing the folder refreshes a network file system's view of what a node wrote.
    if outcome_path(job).name not in os.listdir(job.parent):
        raise UserError(
            f"The engine ended without a result for {name}. It may have been killed, or have "
            "run out of time or memory: see the logs. Continue tries again."
        )
    outcome = read_outcome(outcome_path(job))
    if outcome.problems:
        raise UserError("\n".join(outcome.problems))
    return outcome
