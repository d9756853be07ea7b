"""--slurm, against a real Slurm that listens on loopback only."""

import re
import subprocess
import sys

import local_slurm
import pytest
from helpers import record, write_pair
from test_batches import SHARPEN, rows, write_images
from tilt_scenes import write_series

import emrestore
from emrestore.commands import slurm as our_slurm
from emrestore.contract.options.denoising import DenoiseOptions
from emrestore.io.models import read_tensors

ONE_CORE = {"slurm": True, "sbatch": ["cpus-per-task=1"]}


@pytest.fixture(scope="module")
def cluster():
    with local_slurm.running() as ended:
        yield ended


@pytest.fixture
def ended(cluster):
    cluster.write_text("")
    yield lambda: re.findall(r"JobState=(\w+)", cluster.read_text())
    subprocess.run(["scancel", "--name", "emrestore"], check=True)


@pytest.mark.slow
def test_halves_training_and_results_are_three_jobs_and_a_rerun_is_none(ended, tmp_path):
    for name in "ABC":
        write_series(tmp_path, name, noise=10, halves=True)
    given = {"input": tmp_path, "thickness": 32, "bin": 2, "steps": 5, "patch": 16}
    out = tmp_path / "my results"
    outcome = emrestore.denoise(output=out, slurm_tasks=2, **ONE_CORE, **given)
    assert ended() == ["COMPLETED"] * 5
    assert [item.name for item in outcome.items] == ["A", "B", "C"]
    assert "".join(map(type(out).read_text, out.glob("slurm/*/*.err"))).count("Trained 5") == 1
    assert rows(out / "denoise_report.html") == [(n, "done") for n in ("A", "B", "C", "model")]
    assert not list(out.glob(".*"))
    emrestore.denoise(output=tmp_path / "here", device="cpu", **given)
    for path in (tmp_path / "here").glob("*.mrc"):
        assert (out / path.name).read_bytes() == path.read_bytes()
    assert all(item.skipped for item in emrestore.denoise(output=out, **ONE_CORE, **given).items)
    assert len(ended()) == 5


@pytest.mark.slow
def test_a_failed_training_leaves_no_job_waiting(ended, tmp_path, run):
    even, odd = write_pair(tmp_path)
    odd.write_bytes(even.read_bytes())
    code, text = run("denoise", even=even, odd=odd, output=tmp_path / "out", **ONE_CORE)
    assert (code, text.count("emrestore: "), "hold the same data" in text) == (1, 1, True), text
    assert ended() == ["FAILED", "CANCELLED"]


@pytest.mark.slow
def test_two_ranks_checkpoint_when_requeued_and_when_cancelled(ended, tmp_path):
    def steps():
        return read_tensors(checkpoint)[1]["step"] if checkpoint.exists() else 0

    def logs():
        return "".join(path.read_text() for path in tmp_path.glob("out/slurm/*/*.err"))

    write_pair(tmp_path)
    checkpoint = tmp_path / "out/model.checkpoint"
    line = "-m emrestore train --even . --odd . --output out --steps 99999 --patch 16 --slurm"
    words = [sys.executable, *line.split(), "--device", "cpu,cpu"]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        job = process.stderr.readline().split()[1]
        local_slurm.until(steps)
        first = steps()
        # This is how Slurm warns of the time limit.
        subprocess.run(["scancel", "--signal", "USR2", job], check=True)
        state = ["squeue", "-h", "-j", job, "-o", "%T"]
        local_slurm.until(lambda: b"PENDING" in subprocess.check_output(state))
        second = steps()
        subprocess.run(["scontrol", "update", f"job={job}", "StartTime=now"], check=True)
        local_slurm.until(lambda: steps() > second)
        third = steps()
        subprocess.run(["scancel", job], check=True)
        text = process.communicate()[1]
    assert first < second < third < steps()
    assert f"Resuming from step {second}." in logs()
    assert (process.returncode, f"job {job} ended without a result" in text) == (1, True), text


@pytest.mark.slow
def test_a_cancelled_task_fails_only_its_own_items(ended, tmp_path):
    write_images(tmp_path / "in", "abc")
    line = "-m emrestore deconvolve --input in --output out --sigma 0.8 --slurm --slurm-tasks 2"
    words = [sys.executable, *line.split(), "--device", "cpu", "--sbatch", "hold"]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        job = process.stderr.readline().split()[1]
        subprocess.run(["scancel", f"{job}_1"], check=True)
        subprocess.run(["scontrol", "release", f"{job}_0"], check=True)
        text = process.communicate()[1]
    assert (process.returncode, f"job {job}_1 ended without a result" in text) == (1, True), text
    expected = [("b", "failed"), ("a", "done"), ("c", "done")]
    assert rows(tmp_path / "out/deconvolve_report.html") == expected
    assert record(tmp_path / "out/a_deconvolved.tif")["figures"]["device"] == "cpu (2 threads)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sbatch": "partition=none"}, "one of Slurm's: main"),
        ({"sbatch": "cpus-per-task=999"}, "never start the job in main.*Ask for less"),
        ({"slurm_minutes": 2000}, "never start the job in main.*Lower --slurm-minutes"),
        ({"sbatch": "no-such-thing=1"}, "Slurm refused the job.*no-such-thing"),
        ({"device": "cuda"}, "The partition has no GPU"),
    ],
)
def test_what_slurm_cannot_give_is_one_message(ended, tmp_path, options, message):
    images = write_images(tmp_path / "in", "a")
    with pytest.raises(emrestore.UserError, match=message):
        emrestore.deconvolve(images, tmp_path / "out", slurm=True, **SHARPEN | options)
    assert not subprocess.check_output(["squeue", "-h"])


@pytest.mark.parametrize(
    ("given", "stage", "device", "settings"),
    [
        ({}, "all", "cuda:0", {"gres": "gpu:1", "cpus-per-task": "4"}),
        ({"device": "cuda:2,3"}, "model", "cuda:0,1", {"gres": "gpu:2", "cpus-per-task": "6"}),
        ({"device": "cuda:2,3"}, "all", "cuda:0", {"gres": "gpu:1", "cpus-per-task": "4"}),
        ({"sbatch": "gpus=a100:1"}, "all", "cuda:0", {"gpus": "a100:1", "cpus-per-task": "4"}),
        ({"sbatch": "partition=cpu"}, "all", "cpu", {"partition": "cpu", "cpus-per-task": "4"}),
    ],
)
def test_a_task_asks_for_the_gpus_that_it_will_use(monkeypatch, given, stage, device, settings):
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)
    monkeypatch.setattr(our_slurm, "_ask", lambda *_: ["big* 6 gpu:a100:4(S:0-1)", "cpu 64 (null)"])
    options = DenoiseOptions(input="a", output="b", slurm=True, **given)
    assert our_slurm._Resources.choose(options).of(stage) == (device, settings)
