"""Both of Scipion's queue modes, through a real Slurm that listens on loopback only."""

import os
from pathlib import Path

import local_slurm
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


@pytest.fixture(scope="module")
def slurm(shared_project):
    """Start Slurm and offer it to the project. Gives the file that lists ended jobs."""
    hosts = Path(os.environ["SCIPION_HOME"], "config/hosts.conf")
    with local_slurm.running() as ended:
        try:
            hosts.write_text(sandbox.HOSTS + QUEUE)
            shared_project._loadHosts(None)
            yield ended
        finally:
            hosts.write_text(sandbox.HOSTS)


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
    local_slurm.until(lambda: slurm.read_text().count("JobState=") == (2 if per_job else 1))
    assert slurm.read_text().count("JobState=FAILED") == per_job


def test_a_job_that_dies_without_a_word_is_seen_as_failed(
    project, slurm, imported, trained, source, monkeypatch, tmp_path
):
    sandbox.fake_engine(tmp_path, monkeypatch, "kill -9 $$")
    tomograms = source([by_id(imported.tomograms)["TS_1"]])
    run = queued(project, True, tomograms=tomograms, model=(trained, "model"))
    assert run.isFailed()
    assert "ended without a result" in run.getErrorMessage()
