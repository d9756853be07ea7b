"""A Scipion home that reaches nothing outside this machine, and helpers to drive projects."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENGINE = Path(os.environ.get("EMRESTORE_PYTHON", ROOT / ".venv/bin/python"))
HOSTS = "[localhost]\nPARALLEL_COMMAND = mpirun -np %_(JOB_NODES)d %_(COMMAND)s\n"


def environment(home, python=sys.executable):
    """Lay out a Scipion home, and give the variables to set before Scipion is imported."""
    for folder in ("config", "data/projects", "software/em"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    (home / "config/hosts.conf").write_text(HOSTS)
    (home / "plugins.json").write_text("{}")
    return {
        "SCIPION_HOME": str(home),
        "SCIPION_USER_DATA": str(home / "data"),
        "SCIPION_DOMAIN": "pwem",
        "SCIPION_NOTIFY": "False",
        "SCIPION_SITE": "http://127.0.0.1:9",
        "SCIPION_PLUGIN_JSON": str(home / "plugins.json"),
        "SCIPION_LOCAL_CONFIG": str(home / "config/scipion.conf"),
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "EMRESTORE_PYTHON": str(ENGINE),
        **({"SQLITE_JOURNAL_MODE": "WAL"} if sys.version_info >= (3, 11) else {}),
    }


def simulate(folder, names, shape=(32, 64, 64)):
    script = (
        "import sys, emrestore\n"
        "for seed, name in enumerate(sys.argv[2:]):\n"
        "    emrestore.simulate(sys.argv[1], name=name, seed=seed, snr=1, particles=6,\n"
        f"                       shape={shape})"
    )
    subprocess.run([ENGINE, "-c", script, folder, *names], check=True)


def in_engine(script, *arguments):
    """Run some code in the engine's environment, with its tests' helpers at hand."""
    subprocess.run(
        [ENGINE, "-c", script, *map(str, arguments)], cwd=ROOT / "tests/engine", check=True
    )


def new(project, kind, **values):
    """Make a protocol. A value of `(protocol, output name)` becomes a pointer."""
    plain = {name: value for name, value in values.items() if not isinstance(value, tuple)}
    protocol = project.newProtocol(kind, **plain)
    if protocol.allowsGpu() and "useGpu" not in values:
        protocol.useGpu.set(False)
    for name in set(values) - set(plain):
        getattr(protocol, name).set(values[name][0])
        getattr(protocol, name).setExtended(values[name][1])
    return protocol


def launch(project, protocol, finishes=True):
    project.launchProtocol(protocol, wait=True, force=True)
    assert protocol.isFinished() == finishes, logs(protocol)
    return protocol


def launch_new(project, kind, finishes=True, **values):
    os.chdir(project.path)
    return launch(project, new(project, kind, **values), finishes)


def logs(protocol):
    return "".join(
        path.read_text() for path in sorted(Path(protocol._getLogsPath()).glob("*.std*"))
    )


def refresh(project, protocol):
    """Read a run's state. Scipion takes a run that ends during the reading for a dead one."""
    for _ in range(2):
        protocol.lastUpdateTimeStamp.set("2000-01-01 00:00:00.000000")
        project._updateProtocol(protocol)
        if not protocol.isFailed():
            return


def wait_until(project, protocol, condition, seconds=240):
    deadline = time.monotonic() + seconds
    while True:
        refresh(project, protocol)
        if condition():
            return
        assert protocol.isActive(), logs(protocol)
        assert time.monotonic() < deadline, logs(protocol)
        time.sleep(0.5)


def by_id(scipion_set):
    items = {item.getTsId(): item.clone() for item in scipion_set.iterItems()}
    scipion_set.close()
    return items


def fake_engine(folder, monkeypatch, action):
    """Stand in for an engine that fails in a way that the real one cannot be made to."""
    python = folder / "the engine's 100% python"
    python.write_text(f'#!/bin/sh\n[ "$4" = run ] && {{ {action}; }}\nexec "{ENGINE}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("EMRESTORE_PYTHON", str(python))
