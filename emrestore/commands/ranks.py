"""One worker process for each device of this machine."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from emrestore.commands.batch import GO_ON
from emrestore.commands.execution import new_context, reporting
from emrestore.commands.ledger import Ledger
from emrestore.commands.progress import hushed, log
from emrestore.commands.signals import tidy_on_sigterm
from emrestore.commands.spreading import as_rank, changed, devices_of
from emrestore.contract.errors import RANK_LOST, UserError
from emrestore.contract.jobs import Outcome, job_text, outcome_path, read_job, read_outcome, to_json
from emrestore.contract.options.batch import ClusterOptions
from emrestore.io.atomic import write_bytes

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import serve; serve(*sys.argv[2:])"
)
# The time that a worker has to checkpoint, once it is told to end.
_GRACE_SECONDS = 20


def run_stages(
    command: str, options: ClusterOptions, stages: Sequence[str], items: int, _ledger: Ledger
) -> Iterator[Outcome | str]:
    """Run each stage on the devices. Yields the workers' outcomes, and the news of any death."""
    for stage in stages:
        devices = devices_of(options)[: None if stage == "model" else max(1, items)]
        with tempfile.TemporaryDirectory(prefix="emrestore-") as folder:
            jobs = [Path(folder, f"{rank}.json") for rank in range(len(devices))]
            for job, device in zip(jobs, devices, strict=True):
                own = changed(options, device=device, stage=stage, report=False)
                write_bytes(job, job_text(command, own).encode())
            codes = _run_workers(jobs, all_or_none=stage == "model")
            parts = [read_outcome(path) for path in map(outcome_path, jobs) if path.exists()]
        deaths = [
            f"The worker of rank {rank}, on {devices[rank]}, {_death(code)}."
            for rank, code in codes.items()
        ]
        # That the others have lost a rank is only the echo of why it went.
        if deaths or any(part.error and not part.error.startswith(RANK_LOST) for part in parts):
            parts = [part for part in parts if not part.error.startswith(RANK_LOST)]
        yield from parts
        if deaths and stage == "model":
            raise UserError(f"{' '.join(deaths)} {GO_ON}")
        for death in deaths:
            log.warning("%s", death)
            yield death
        if any(part.error for part in parts):
            return


def _run_workers(jobs: Sequence[Path], all_or_none: bool) -> dict[int, int]:
    """Give the exit code of each rank that ended unasked, and without an outcome."""
    # Ranks of one machine open no port to any other.
    loopback = min(socket.if_nameindex())[1]
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}
    environment["OMP_NUM_THREADS"] = str(max(1, _cores() // len(jobs)))
    start = [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path)))]
    codes: dict[int, int] = {}
    with contextlib.ExitStack() as stack:
        # Leaving the stack closes each worker's input, which ends it, and then waits for it.
        workers = {
            rank: stack.enter_context(
                subprocess.Popen(
                    [*start, job, str(rank), str(len(jobs))], stdin=subprocess.PIPE, env=environment
                )
            )
            for rank, job in enumerate(jobs)
        }
        try:
            while workers:
                time.sleep(0.05)
                ended = {rank: w.returncode for rank, w in workers.items() if w.poll() is not None}
                workers = {rank: w for rank, w in workers.items() if rank not in ended}
                codes |= {r: c for r, c in ended.items() if not outcome_path(jobs[r]).exists()}
                if all_or_none and any(ended.values()):
                    break
        finally:
            for worker in workers.values():
                assert worker.stdin
                worker.stdin.close()
            for worker in workers.values():
                worker.wait()
    return codes


def _cores() -> int:
    given = os.environ.get("OMP_NUM_THREADS", "")
    if given.isdecimal():
        return int(given)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _death(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    return f"was killed by signal {-code}" + ", perhaps for want of memory" * (code == -9)


def serve(job: str, rank: str, ranks: str) -> None:
    """Be a worker: run one rank of a job, for as long as the parent keeps our input open."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Ctrl-C reaches the parent too, which then ends the workers once.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    command, options = read_job(Path(job))
    assert isinstance(options, ClusterOptions)
    context = new_context(command, options, is_shared=True)
    context.rank, context.ranks = int(rank), int(ranks)
    if options.stage == "model":
        context.rendezvous = f"file://{Path(job).with_name('rendezvous')}"
    outcome = Outcome()
    # The parent has said all that the checks have to say.
    with hushed(), tidy_on_sigterm(), reporting(outcome):
        outcome = as_rank(command, options, context)
    write_bytes(outcome_path(Path(job)), to_json(outcome).encode())
    sys.exit(bool(outcome.error))


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)
