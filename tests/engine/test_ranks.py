"""Several ranks on the CPU, by gloo on loopback: from --device, and from torchrun's variables."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import record, scene, write_pair
from workloads import WORKLOADS, write_inputs

import emrestore
from emrestore.cli import main
from emrestore.commands import spreading
from emrestore.contract.jobs import Outcome
from emrestore.io.models import read_tensors
from emrestore.learning.training import Trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LINES = {name: line for name, line in WORKLOADS.items() if "--steps" in line}
LINES["plain Noise2Void"] = LINES["denoise images"] + " --masking ups"
LINES["SRes"] = LINES["fit train"].replace("--angles in/project/TS.tlt", "--super-resolution")
LINES["published cryoCARE"] = LINES["train"] + " --preset cryocare"
EACH_LINE = """
import sys
from emrestore.cli import main
for line in sys.argv[1:]:
    assert main(line.split()) == 0, line
"""


@contextlib.contextmanager
def like_torchrun(words, folder):
    """Start two ranks. torchrun holds their store too, but on every address of the machine."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(
            [sys.executable, *map(str, words)],
            cwd=folder,
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            with rank:
                rank.kill()
        del store


def start(*words):
    command = [sys.executable, "-m", "emrestore", *map(str, words), "--device", "cpu,cpu"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for(condition, process):
    while not (found := condition()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return found


def workers_of(process):
    """Give the workers' process ids, by rank."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return list(map(int, children))


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["denoise"], marks=pytest.mark.long),
        pytest.param(list(LINES)[1:], marks=pytest.mark.slow),
    ],
)
def test_two_ranks_train_every_method_as_one_device_does(tmp_path, monkeypatch, names):
    write_inputs(tmp_path)
    lines = {
        place: [f"{LINES[x]} --output {place}/{n} --device cpu" for n, x in enumerate(names)]
        for place in ("one", "two")
    }
    with like_torchrun(["-c", EACH_LINE, *lines["two"]], tmp_path) as ranks:
        # Some losses are not linear in the samples, so one device takes them one by one as well.
        one_by_one = property(lambda _: 1, lambda *_: None)
        monkeypatch.setattr(Trainer, "_samples_per_pass", one_by_one, raising=False)
        monkeypatch.chdir(tmp_path)
        assert not any(main(line.split()) for line in lines["one"])
        texts = [rank.communicate()[1] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0], texts
    assert "Warning" not in "".join(texts)
    for number, name in enumerate(names):
        one, two = (tmp_path / place / str(number) for place in lines)
        assert sorted(os.listdir(one)) == sorted(os.listdir(two)), name
        (model,) = (path.name for path in one.glob("*.safetensors"))
        alone, together = (read_tensors(folder / model)[0] for folder in (one, two))
        assert record(two / model)["figures"]["ranks"] == 2
        for key, weights in alone.items():
            assert torch.allclose(together[key], weights, atol=1e-5), (name, key)


@pytest.mark.long
def test_a_rank_that_dies_leaves_one_message_and_a_checkpoint(tmp_path, run, monkeypatch):
    even, odd = write_pair(tmp_path)
    out = tmp_path / "out"
    words = ["train", "--even", even, "--odd", odd, "--output", out, "--patch", 16]
    words += ["--steps", 100000, "--batch", 2]
    with start(*words) as process:
        wait_for((out / "model.checkpoint").exists, process)
        first, second = workers_of(process)
        os.kill(second, signal.SIGKILL)
        text = process.communicate()[1]
    messages = [line for line in text.splitlines() if line.startswith("emrestore: ")]
    assert (process.returncode, len(messages), "Traceback" in text) == (1, 1, False), text
    assert "rank 1, on cpu, was killed by signal 9" in messages[0]
    assert not Path(f"/proc/{first}").exists()
    assert not (out / "model.safetensors").exists()
    step = read_tensors(out / "model.checkpoint")[1]["step"]
    # One device goes on from there, until a Ctrl-C during its first step.
    monkeypatch.setattr(Trainer, "_update_weights", lambda _: signal.raise_signal(signal.SIGINT))
    assert f"Resuming from step {step}." in run(*words, device="cpu")[1]
    assert read_tensors(out / "model.checkpoint")[1]["step"] > step


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["a rank at its start", "the first rank", "SIGTERM", "SIGKILL"])
def test_no_rank_outlives_a_broken_run_and_a_rerun_gives_the_same_bytes(tmp_path, victim):
    even, odd = write_pair(tmp_path)
    words = ["train", "--even", even, "--odd", odd, "--patch", 16, "--steps", 300, "--output"]
    with start(*words, tmp_path / "broken") as process:
        wait_for(lambda: len(workers_of(process)) == 2, process)
        workers = workers_of(process)
        if victim != "a rank at its start":
            wait_for((tmp_path / "broken/model.checkpoint").exists, process)
        if "rank" in victim:
            os.kill(workers[victim == "a rank at its start"], signal.SIGKILL)
        else:
            process.send_signal(getattr(signal, victim))
        # The workers share the pipe, so this waits for them too.
        text = process.communicate()[1]
    assert process.returncode
    assert "Traceback" not in text, text
    assert not (tmp_path / "broken/model.safetensors").exists()
    if victim == "SIGTERM":
        for place in ("broken", "unbroken"):
            with start(*words, tmp_path / place) as process:
                assert ("Resuming" in process.communicate()[1]) == (place == "broken")
        assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


@pytest.mark.slow
def test_under_torchrun_the_first_rank_checkpoints_when_another_dies(tmp_path):
    write_pair(tmp_path)
    words = "-m emrestore train --even . --odd . --output out --patch 16 --steps 100000"
    with like_torchrun(words.split(), tmp_path) as (first, second):
        wait_for((tmp_path / "out/model.checkpoint").exists, first)
        step = read_tensors(tmp_path / "out/model.checkpoint")[1]["step"]
        time.sleep(1)
        second.kill()
        text = first.communicate()[1]
    assert (first.returncode, text.count("emrestore: Another rank has ended")) == (1, 1), text
    assert read_tensors(tmp_path / "out/model.checkpoint")[1]["step"] > step


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_that_dies_loses_no_other_item(tmp_path, model_path, victim):
    out, names = tmp_path / "out", "ABCDEF"
    for name in names:
        write_pair(tmp_path, name, scene((16, 48, 48)))
    words = ["denoise", "--even", tmp_path, "--odd", tmp_path, "--model", model_path]
    with start(*words, "--output", out) as process:
        wait_for(lambda: len(workers_of(process)) == 2, process)
        worker = workers_of(process)[victim]
        wait_for(lambda: list(out.glob(f".*.mrc.*-{worker}.part")), process)
        os.kill(worker, signal.SIGKILL)
        text = process.communicate()[1]
    assert f"rank {victim}, on cpu, was killed" in text
    # The first rank does what another has left. Its own item is lost if the other has passed it.
    lost = len(names) - len(list(out.glob("*_denoised.mrc")))
    assert process.returncode == lost <= 1 - victim
    assert ("1 failed" in (out / "denoise_report.html").read_text()) == bool(lost)
    outcome = emrestore.denoise(tmp_path, tmp_path, out, model=model_path, device="cpu")
    assert sum(item.skipped for item in outcome.items) == len(names) - lost
    expected = emrestore.denoise_arrays(*scene((16, 48, 48))[:2], model=model_path, device="cpu")
    for name in names:
        stored = (out / f"{name}_denoised.mrc").read_bytes()[1024:]
        assert torch.frombuffer(bytearray(stored), dtype=torch.float32).numpy() == pytest.approx(
            expected.volume.ravel(), abs=1e-4
        )
    assert not list(out.glob(".*"))


@pytest.mark.parametrize(
    ("device", "expected"), [("cuda", "cuda:1"), ("cuda:2,5", "cuda:5"), ("cpu", "cpu")]
)
def test_a_rank_of_torchrun_takes_its_local_device(run, monkeypatch, device, expected):
    def as_rank(_, options, context):
        return Outcome(error=json.dumps([options.device, context.rank, context.ranks]))

    monkeypatch.setattr(spreading, "as_rank", as_rank)
    given = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}
    for name, value in (given | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9"}).items():
        monkeypatch.setenv(name, value)
    files = {"even": "a", "odd": "b", "output": "c"}
    assert json.dumps([expected, 3, 4]) in run("train", device=device, **files)[1]
    assert "none for local rank 1" in run("train", device="cuda:2", **files)[1]
