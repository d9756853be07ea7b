"""Putting the very code of this plugin's distribution into the engine's environment.

The project is never installed by name: an index might hold another version, or a stranger's.
"""

from __future__ import annotations

import base64
import hashlib
import os
import shlex
import subprocess
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Mapping

import emrestore

DISTRIBUTION = "scipion-em-emrestore"
_ROOT = Path(emrestore.__file__).parent.parent
_PYTHON_VERSION = "3.11"
_WRITTEN_BY_PIP = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")


def python_in(home: Path) -> Path:
    """Give the interpreter of the environment that `install` makes."""
    return home / "env/bin/python"


def marker_name() -> str:
    """Name the file that says that an environment holds this code. Other code has another name."""
    if _is_editable():
        content = [os.fsencode(_ROOT), (_ROOT / "pyproject.toml").read_bytes()]
    else:
        content = [file.read_binary() for file in _installed_files()]
    return "installed-" + hashlib.sha256(b"".join(content)).hexdigest()[:12]


def without_scipion(environment: Mapping[str, str]) -> dict[str, str]:
    """Drop the search paths that Scipion's launcher sets, which would shadow the engine's own.

    A library folder stays only if it holds NVIDIA's driver, as in a container.
    """
    dropped = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "MPLBACKEND")
    clean = {name: value for name, value in environment.items() if name not in dropped}
    folders = filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    drivers = [folder for folder in folders if os.path.exists(f"{folder}/libcuda.so.1")]
    return {**clean, "LD_LIBRARY_PATH": os.pathsep.join(drivers)} if drivers else clean


def install(home: Path, torch_index: str, conda_activation: str) -> None:
    """Make or update the environment. Raises `CalledProcessError` if a step fails."""

    def run(*command: object) -> None:
        subprocess.run(list(map(str, command)), env=without_scipion(os.environ), check=True)

    home.mkdir(parents=True, exist_ok=True)
    for marker in home.glob("installed-*"):
        marker.unlink()
    python = python_in(home)
    if not python.exists():
        create = ["create", "--yes", "--prefix", str(python.parents[1]), "--override-channels"]
        create += ["--channel", "conda-forge", f"python={_PYTHON_VERSION}", "pip"]
        # A hook may define conda or micromamba as a shell function, so the shell must choose.
        choose = "if command -v conda >/dev/null; then t=conda; else t=micromamba; fi"
        run("bash", "-c", f"{conda_activation} {{ {choose}; $t {shlex.join(create)}; }}")
    pip = (python, "-I", "-m", "pip")
    if torch_index:
        requirements = metadata.requires(DISTRIBUTION) or []
        torch = next(line for line in requirements if line.startswith("torch")).split(";")[0]
        run(*pip, "install", "--index-url", torch_index, torch)
    # pip would keep other code that has the same version number.
    run(*pip, "uninstall", "--yes", "--quiet", DISTRIBUTION)
    with tempfile.TemporaryDirectory() as folder:
        if _is_editable():
            run(*pip, "install", "--editable", f"{_ROOT}[engine]")
        else:
            run(*pip, "install", f"{rebuild_wheel(Path(folder))}[engine]")
    run(python, "-I", "-m", "emrestore", "doctor")
    (home / marker_name()).touch()


def rebuild_wheel(folder: Path) -> Path:
    """Zip the installed files back into a wheel."""
    path = folder / f"{DISTRIBUTION.replace('-', '_')}-{emrestore.__version__}-py3-none-any.whl"
    files, lines = _installed_files(), []
    with zipfile.ZipFile(path, "w") as wheel:
        for file in files:
            content = file.read_binary()
            wheel.writestr(str(file), content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            lines.append(f"{file},sha256={digest.decode()},{len(content)}")
        record = next(file for file in files if file.name == "METADATA").with_name("RECORD")
        wheel.writestr(str(record), "\n".join([*lines, f"{record},,\n"]))
    return path


def _is_editable() -> bool:
    return (_ROOT / "emrestore/bindings").is_symlink() or (_ROOT / "PKG-INFO").exists()


def _installed_files() -> list[metadata.PackagePath]:
    (distribution,) = metadata.distributions(name=DISTRIBUTION.replace("-", "_"), path=[str(_ROOT)])
    return sorted(
        file
        for file in distribution.files or []
        if file.parts[0] != ".." and file.suffix != ".pyc" and file.name not in _WRITTEN_BY_PIP
    )
