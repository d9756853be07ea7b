"""A real Slurm that listens on loopback only, for both the engine's tests and Scipion's."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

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
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES MaxTime=1000 State=UP
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextlib.contextmanager
def running():
    """Start Slurm. Gives the file that lists ended jobs."""
    assert shutil.which("slurmctld"), "Install slurmctld, slurmd, slurm-client and munge."
    host, ports = socket.gethostname().split(".")[0], (free_port(), free_port())
    # The daemons listen on the address of that name.
    assert socket.gethostbyname(host).startswith("127."), f"Make {host} loopback in /etc/hosts."
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))
    folder.chmod(0o755)
    config = SLURM.format(host=host, ports=ports, user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(config)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    subprocess.run(["mungekey", "--create", "--keyfile", folder / "munge.key"], check=True)
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munge = ["munged", "--foreground", *(f"--{k}={folder}/munge.{v}" for k, v in files.items())]
    daemons = []
    try:
        daemons.append(subprocess.Popen(munge))
        until((folder / "munge.socket").exists)
        daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        until(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout)
        yield folder / "jobs.txt"
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait(30)
        shutil.rmtree(folder)
