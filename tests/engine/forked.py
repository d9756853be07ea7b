"""Running a command line in a process of its own, under a fault, without importing torch anew.

Each process is forked from one that has imported everything and computed nothing. Linux only.
"""

import contextlib
import ctypes
import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import tempfile
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import emrestore

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("pytest", "tyro", "torch._dynamo", "matplotlib.figure"),
        "matplotlib.backends.backend_agg",
        *(
            module.name
            for module in pkgutil.walk_packages(emrestore.__path__, "emrestore.")
            if module.name != "emrestore.__main__"
        ),
    ]
)


@dataclass
class Ended:
    code: int
    text: str
    cpu_seconds: float
    #: The process's peak memory, less what it began with.
    megabytes: float

    @property
    def messages(self):
        assert "Traceback" not in self.text, self.text
        return [line for line in self.text.splitlines() if line.startswith("emrestore: ")]


def run_forked(words, folder, fault=None, signal_after=None):
    """Run in `folder`, after calling `fault`. `signal_after` is a signal and CPU seconds."""
    (reader, writer), spent = _FORKS.Pipe(duplex=False), _FORKS.RawArray("d", 2)
    child = _FORKS.Process(target=_child, args=(words, folder, fault, writer, spent))
    child.start()
    writer.close()
    try:
        if signal_after:
            # By the process's own clock, a moment is the same on a busy machine.
            number, seconds = signal_after
            with contextlib.suppress(OSError):
                while time.clock_gettime(~child.pid << 3 | 2) < seconds:
                    time.sleep(0.001)
                os.kill(child.pid, number)
        with open(reader.fileno(), errors="replace", closefd=False) as output:
            text = output.read()
        child.join()
    finally:
        if child.is_alive():
            os.killpg(child.pid, signal.SIGKILL)
        reader.close()
    return Ended(child.exitcode, text, *spent)


def _child(words, folder, fault, writer, spent):
    import torch

    from emrestore.cli import main
    from emrestore.commands import session

    os.setsid()
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(writer.fileno(), stream)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TMPDIR"] = tempfile.tempdir = str(Path(folder, "tmp"))
    os.makedirs(tempfile.tempdir, exist_ok=True)
    torch.set_num_threads(1)
    # A run of a few steps is to have checkpoints too.
    assert session._FIRST_CHECKPOINT_SECONDS and session._CHECKPOINT_SECONDS  # noqa: PT018
    session._FIRST_CHECKPOINT_SECONDS = session._CHECKPOINT_SECONDS = 0
    if words[0] == "demo":
        _shorten_demo()
    before = _status_kb("VmRSS")
    if fault:
        fault()
    code = main(words)
    spent[:] = time.process_time(), (_status_kb("VmHWM") - before) / 1024
    sys.stdout.flush()
    os._exit(code)


def _shorten_demo():
    """The demo has no flags for its size or its steps."""
    from emrestore.commands import demo

    scene, denoising = demo.SimulateOptions, demo.DenoiseOptions
    demo.SimulateOptions = lambda **given: scene(**given, shape=(16, 32, 32), snr=2, particles=9)
    demo.DenoiseOptions = lambda **given: denoising(**given | {"train_seconds": None}, steps=3)


def _status_kb(name):
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


# The faults


def full_disk(most_bytes):
    """No file can grow beyond this."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))


def memory_cap(megabytes):
    """So much more can be asked for, whether it is then touched or not."""
    most = 1024 * (_status_kb("VmSize") + 1024 * megabytes)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


def without_privileges():
    """Give up this process's capabilities, so that a folder's mode binds even root."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def killed_at_rename(count):
    """Die just before a file gets its final name, when `count` others have got theirs."""
    _at_event("os.rename", lambda _: True, count, lambda _: signal.raise_signal(signal.SIGKILL))


def vanishing_input(count):
    """Move an input to `gone` just as it is opened, after `count` openings of inputs."""

    def is_input(path):
        return not isinstance(path, int) and Path(path).absolute().is_relative_to(inputs)

    def vanish(path):
        print(f"vanished: {Path(path).absolute().relative_to(inputs)}", flush=True)
        os.rename(path, "gone")

    inputs = Path("in").absolute()
    _at_event("open", lambda path: is_input(path) and os.path.isfile(path), count, vanish)


def diverging_loss():
    """Each step of an optimiser leaves weights that are not finite."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def spoil(optimiser, *_):
        optimiser.param_groups[0]["params"][0].data.fill_(float("inf"))

    register_optimizer_step_post_hook(spoil)


def terminated_at_step(number):
    """Get SIGTERM during a training step, long before any checkpoint is due."""
    from emrestore.commands import session
    from emrestore.learning.training import Trainer

    def take_step(trainer):
        if trainer.step + 1 == number:
            signal.raise_signal(signal.SIGTERM)
        original(trainer)

    original, Trainer._take_step = Trainer._take_step, take_step
    session._FIRST_CHECKPOINT_SECONDS = 1e6


def terminated_in_a_finaliser():
    """Get SIGTERM where Python drops any exception, as the first file is about to get its name."""

    def terminate(_):
        weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
        time.sleep(1)

    _at_event("os.rename", lambda _: True, 0, terminate)


def _at_event(name, counts, count, act):
    left = [count]

    def hook(event, arguments):
        if event == name and left[0] >= 0 and counts(arguments[0]):
            left[0] -= 1
            if left[0] < 0:
                act(arguments[0])

    sys.addaudithook(hook)
