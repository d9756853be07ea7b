"""Sending a command to Slurm through submitit: a job to train, and arrays for the rest."""

import getpass
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emrestore.commands.batch import GO_ON
from emrestore.commands.ledger import Ledger
from emrestore.commands.progress import Meter, log
from emrestore.commands.spreading import changed, devices_of
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome, job_text, outcome_path, read_job, read_outcome, to_json
from emrestore.contract.options.batch import ClusterOptions
from emrestore.io.atomic import write_bytes

_CORES_A_DEVICE = 4
_JOB_NAME = "emrestore"
# Unless it is set to enforce a partition's limits, Slurm leaves a job that is over them waiting.
_NEVER_STARTS = {
    "PartitionTimeLimit": "Lower --slurm-minutes, or give another partition",
    "PartitionConfig": "Ask for less with --sbatch or --device, or give another partition",
}
_TITLES = {"halves": "the half tomograms", "model": "the training", "all": "the results"}


@dataclass(frozen=True)
class Task:
    """What one Slurm task runs: a job file, whose outcome it leaves beside it."""

    job: Path

    def __call__(self) -> None:
        """Run the job. Only an error that stops the whole command fails the task."""
        from emrestore.commands import run_command

        # submitit ignores SIGTERM, and then scancel would kill a run without a checkpoint.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        outcome = run_command(*read_job(self.job), once=True)
        write_bytes(outcome_path(self.job), to_json(outcome).encode())
        for problem in outcome.problems:
            log.error("emrestore: %s", problem)
        if outcome.error:
            raise SystemExit(1)

    def checkpoint(self) -> Any:
        """Tell submitit to queue the same task again at its time limit, since it resumes."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def run_stages(
    command: str, options: ClusterOptions, stages: Sequence[str], items: int, ledger: Ledger
) -> Iterator[Outcome | str]:
    """Submit all stages at once, and wait. Yields the tasks' outcomes, and news of any death."""
    assert ledger.folder
    logs = ledger.folder.absolute() / "slurm"
    _check_possible(logs)
    resources = _Resources.choose(options)
    logs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime(f"{ledger.stem}_%Y%m%d_%H%M_"), dir=logs))
    submitted: dict[str, dict[Path, Any]] = {}
    # A later stage does whatever halves are missing, but it cannot do without the model.
    after, ids = "", list[str]()
    try:
        for stage in stages:
            count = 1 if stage == "model" else max(1, min(items, options.slurm_tasks))
            submitted[stage] = _submit(command, options, stage, count, resources, after, folder)
            ids.append(next(iter(submitted[stage].values())).job_id.partition("_")[0])
            after = f"{'afterok' if stage == 'model' else 'afterany'}:{ids[-1]}"
            log.info("Job %s is for %s, in %d task(s).", ids[-1], _TITLES[stage], count)
        message = "Logs are in %s. The jobs go on without this process, until: scancel %s"
        log.info(message, folder, " ".join(ids))
        _wait(ids, sum(map(len, submitted.values())))
    except UserError:
        subprocess.run(["scancel", *ids], capture_output=True, check=False)
        raise
    # Listing the folder refreshes a network file system's view of what the nodes wrote.
    written = os.listdir(folder)
    for stage, jobs in submitted.items():
        for path, job in jobs.items():
            if outcome_path(path).name in written:
                yield (outcome := read_outcome(outcome_path(path)))
                if outcome.error and stage == "model":
                    return
                continue
            death = f"Slurm's job {job.job_id} ended without a result: see {job.paths.stderr}."
            if stage == "model":
                raise UserError(f"{death} {GO_ON}")
            yield death


def _check_possible(logs: Path) -> None:
    if not importlib.util.find_spec("submitit"):
        raise UserError(
            "--slurm needs submitit. In emrestore's source folder, run: "
            'pip install ".[engine,cluster]"'
        )
    if lacking := [n for n in ("sbatch", "srun", "squeue", "sinfo") if not shutil.which(n)]:
        raise UserError(
            f"--slurm needs {lacking[0]}, which is not on the PATH. Run this on a login node. "
            "For another scheduler, use --shard."
        )
    if re.search(r"[%'\"\\\n]", str(logs)):
        raise UserError(
            f"Slurm cannot log to {logs}, whose name has a %, a quote or a backslash. Choose "
            "another --output."
        )


@dataclass(frozen=True)
class _Resources:
    """What a task asks for, given what the partition has."""

    devices: list[str]
    most_cores: int
    settings: dict[str, str | bool]

    @classmethod
    def choose(cls, options: ClusterOptions) -> "_Resources":
        parts = (setting.partition("=") for setting in options.sbatch)
        settings: dict[str, str | bool] = {key: value or True for key, _, value in parts}
        wanted = str(settings.get("partition", os.environ.get("SBATCH_PARTITION", "")))
        rows = [line.split()[:3] for line in _ask("sinfo", "-h", "-e", "-o", "%P %c %G")]
        nodes = [
            (int(cores.rstrip("+")), "gpu" in gres)
            for name, cores, gres in rows
            if (name.rstrip("*") in wanted.split(",") if wanted else name.endswith("*"))
        ]
        if not nodes:
            known = ", ".join(dict.fromkeys(name.rstrip("*") for name, *_ in rows))
            raise UserError(f"Give --sbatch partition=NAME, with one of Slurm's: {known}.")
        devices = devices_of(options)
        if devices == ["auto"]:
            devices = ["cuda" if any(has_gpu for _, has_gpu in nodes) else "cpu"]
            if devices == ["cpu"]:
                log.warning("The partition has no GPU, so the tasks run on the CPU.")
        usable = [cores for cores, has_gpu in nodes if has_gpu or devices[0] == "cpu"]
        if not usable:
            raise UserError(
                "The partition has no GPU. Give another with --sbatch partition=NAME, or use "
                "--device cpu."
            )
        return cls(devices, max(usable), settings)

    def of(self, stage: str) -> tuple[str, dict[str, str | bool]]:
        """Give a task's device and sbatch options. Training takes all devices, and others one."""
        count = len(self.devices) if stage == "model" else 1
        own = {"cpus-per-task": str(min(self.most_cores, _CORES_A_DEVICE * count))}
        if self.devices[0] == "cpu":
            return ",".join(["cpu"] * count), {**own, **self.settings}
        if not any(key.startswith(("gres", "gpus")) for key in self.settings):
            own["gres"] = f"gpu:{count}"
        # Slurm numbers the GPUs of a job from 0.
        return f"cuda:{','.join(map(str, range(count)))}", {**own, **self.settings}


def _submit(
    command: str,
    options: ClusterOptions,
    stage: str,
    count: int,
    resources: _Resources,
    after: str,
    folder: Path,
) -> dict[Path, Any]:
    import submitit

    device, settings = resources.of(stage)
    if after:
        settings |= {"dependency": after, "kill-on-invalid-dep": "yes"}
    plain = {name: getattr(ClusterOptions, name) for name in ClusterOptions.types()}
    jobs = [folder / f"{stage}_{number}.json" for number in range(1, count + 1)]
    for number, job in enumerate(jobs, 1):
        own = plain | {"device": device, "stage": stage, "shard": f"{number}/{count}"}
        write_bytes(job, job_text(command, changed(options, **own)).encode())
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(
        job_name=_JOB_NAME,
        time=options.slurm_minutes,
        wckey=None,
        # Since Slurm 22.05, srun does not take the number of cores from sbatch.
        srun_args=[f"--cpus-per-task={settings['cpus-per-task']}"],
        setup=['export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"'],
        additional_parameters=settings,
    )
    try:
        return dict(zip(jobs, executor.submit_array(list(map(Task, jobs))), strict=True))
    except RuntimeError as error:
        raise UserError(f"Slurm refused the job: {' '.join(str(error).split())}") from error


def _wait(ids: Sequence[str], tasks: int) -> None:
    """Wait by squeue, since submitit's own way needs an accounting database."""
    began, ask = time.monotonic(), ("squeue", "-h", "-a", "-r", "-u", getpass.getuser())
    with Meter("Slurm") as meter:
        while True:
            time.sleep(min(20, 0.5 + (time.monotonic() - began) / 20))
            try:
                rows = [line.split("|", 3) for line in _ask(*ask, "-o", "%F|%T|%P|%r")]
            except UserError as error:
                log.warning("%s Trying again.", error)
                continue
            if not (own := [row[1:] for row in rows if row[0] in ids]):
                return
            waiting = [(partition, why) for state, partition, why in own if state == "PENDING"]
            for partition, why in waiting:
                # Of several partitions, the reason is that of only one.
                if why in _NEVER_STARTS and "," not in partition:
                    raise UserError(
                        f"Slurm would never start the job in {partition} ({why}), so it was "
                        f"cancelled. {_NEVER_STARTS[why]}."
                    )
            reasons = "".join(f", {why}" for why in sorted({why for _, why in waiting} - {"None"}))
            text = f"{len(own) - len(waiting)} running, {len(waiting)} waiting{reasons}"
            meter.describe(1 - len(own) / tasks, text)


def _ask(*words: str) -> list[str]:
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise UserError(f"{words[0]} failed: {' '.join(done.stderr.split())}.")
    return done.stdout.splitlines()
