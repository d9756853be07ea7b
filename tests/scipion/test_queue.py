"""Both of Scipion's queue modes, through a real Slurm that listens on loopback only."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import sandbox
from sandbox import by_id, new, wait_until

from emrestore_plugin.protocols import ProtEmrestoreCryocarePredict as Predict

pytestmark = pytest.mark.slow

QUEUE = """NAME = SLURM
MANDATORY = False
SUBMIT_COMMAND = sbatch %_(JOB_SCRIPT)s
CANCEL_COMMAND = scancel %_(JOB_ID)s
CHECK_COMMAND = squeue -h -j %_(JOB_ID)s
SUBMIT_TEMPLATE = #!/bin/bash
    #SBATCH --output=%_(JOB_LOGS)s.stdout
    %_(JOB_COMMAND)s
QUEUES = {"main": []}
"""
SLURM = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/jobs.txt
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def slurm(shared_project):
    """Start Slurm and offer it to the project. Gives the file that lists ended jobs."""
    assert shutil.which("slurmctld"), "Install slurmctld, slurmd, slurm-client and munge."
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))
    folder.chmod(0o755)
    host, ports = socket.gethostname().split(".")[0], (free_port(), free_port())
    config = SLURM.format(host=host, ports=ports, user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(config)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    subprocess.run(["mungekey", "--create", "--keyfile", folder / "munge.key"], check=True)
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munge = ["munged", "--foreground", *(f"--{k}={folder}/munge.{v}" for k, v in files.items())]
    hosts, daemons = Path(os.environ["SCIPION_HOME"], "config/hosts.conf"), []
    try:
        daemons.append(subprocess.Popen(munge))
        until((folder / "munge.socket").exists)
        daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        until(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout)
        hosts.write_text(sandbox.HOSTS + QUEUE)
        shared_project._loadHosts(None)
        yield folder / "jobs.txt"
    finally:
        hosts.write_text(sandbox.HOSTS)
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait(30)
        shutil.rmtree(folder)


def queued(project, per_job, **values):
    protocol = new(project, Predict, **values)
    protocol._useQueue.set(True)
    protocol.setQueueParams(["main", {"QUEUE_FOR_JOBS": "Y" if per_job else "N"}])
    project.launchProtocol(protocol)
    wait_until(project, protocol, lambda: not protocol.isActive())
    return protocol


@pytest.mark.parametrize("per_job", [False, True])
def test_a_queued_run_denoises_and_sees_a_failing_job(
    project, slurm, imported, trained, source, per_job
):
    good, bad = (by_id(imported.tomograms)[ts_id] for ts_id in ("TS_1", "TS_3"))
    bad.setHalfMaps([good.getHalfMaps(asList=True)[0], bad.getHalfMaps(asList=True)[1]])
    slurm.write_text("")
    run = queued(project, per_job, tomograms=source([good, bad]), model=(trained, "model"))
    assert run.isFinished(), sandbox.logs(run)
    assert (set(by_id(run.denoised_tomograms)), set(by_id(run.failed_tomograms))) == (
        {"TS_1"},
        {"TS_3"},
    )
    until(lambda: slurm.read_text().count("JobState=") == (2 if per_job else 1))
    assert slurm.read_text().count("JobState=FAILED") == per_job


def test_a_job_that_dies_without_a_word_is_seen_as_failed(
    project, slurm, imported, trained, source, monkeypatch, tmp_path
):
    sandbox.fake_engine(tmp_path, monkeypatch, "kill -9 $$")
    tomograms = source([by_id(imported.tomograms)["TS_1"]])
    run = queued(project, True, tomograms=tomograms, model=(trained, "model"))
    assert run.isFailed()
    assert "ended without a result" in run.getErrorMessage()
