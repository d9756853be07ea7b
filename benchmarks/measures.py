"""Scores and clocks that the benchmarks share."""

import json
import os
import platform
import subprocess
import time
from pathlib import Path

import numpy as np
from scipy import fft

RESULTS = Path(__file__).resolve().parent / "results"


def shell_snr_db(volume, truth):
    """Give the SNR in the ten shells up to Nyquist."""
    axes = np.ix_(*map(fft.fftfreq, truth.shape))
    shell = (np.sqrt(sum(axis**2 for axis in axes)) / 0.05).astype(int).ravel()
    signal, error = (
        np.bincount(shell, np.abs(fft.fftn(v - v.mean())).ravel() ** 2)[:10]
        for v in (truth, volume - truth)
    )
    return 10 * np.log10(signal / error)


def timed(command, cores, environment=None):
    """Run a command on some cores. Gives its seconds, and its peak memory without file cache."""
    command = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]
    threads = {"OMP_NUM_THREADS": str(len(cores))}
    began, peak_kb = time.perf_counter(), 0
    with subprocess.Popen(command, env=os.environ | threads | (environment or {})) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon"):
                    peak_kb = max(peak_kb, int(line.split()[1]))
            time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {
        "seconds": round(time.perf_counter() - began, 2),
        "peak_gb": round(peak_kb * 1.024e-6, 2),
    }


def load(name):
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def store(name, results):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    info = dict(tuple(part.strip() for part in line.partition(":")[::2]) for line in lines)
    processor = f"{info.get('model name', platform.machine())}, family {info.get('cpu family')}"
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps({**results, "processor": processor}, indent=1)
    (RESULTS / f"{name}.json").write_text(text + "\n")
