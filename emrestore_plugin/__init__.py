"""emrestore's Scipion plugin. It never imports torch: the engine has an environment of its own."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import pwem
from pyworkflow import TOMO
from pyworkflow.utils import Environ

from emrestore import __version__
from emrestore.contract.jobs import version_mismatch
from emrestore_plugin import installation

_references = ["Buchholz2019", "Buchholz2021"]

HOME, PYTHON, TORCH_INDEX = "EMRESTORE_HOME", "EMRESTORE_PYTHON", "EMRESTORE_TORCH_INDEX"


class Plugin(pwem.Plugin):
    """Installs the engine, and finds it."""

    _homeVar = HOME
    _url = ""
    _supportedVersions = [__version__]
    _processingField = [TOMO]

    def getName(self) -> str:
        """Give the name that protocols' labels begin with."""
        return "emrestore"

    @classmethod
    def _defineVariables(cls) -> None:
        cls._defineEmVar(HOME, f"emrestore-{__version__}", "Where installb puts the engine.")
        cls._defineVar(
            PYTHON, "", "The Python of an existing engine, to use instead of installb's."
        )
        cls._defineVar(TORCH_INDEX, "", "The package index that installb takes torch from.")

    @classmethod
    def engine_python(cls) -> Path:
        """Give the engine's interpreter."""
        given = cls.getVar(PYTHON)
        return Path(given).expanduser() if given else installation.python_in(Path(cls.getHome()))

    @classmethod
    def getEnviron(cls) -> Environ:
        """Give the environment that the engine runs in."""
        return Environ(installation.without_scipion(os.environ))

    @classmethod
    def validateInstallation(cls) -> list[str]:
        """Say what keeps the engine from running, and the command that mends it."""
        python = cls.engine_python()
        if not cls.getVar(PYTHON) and not Path(cls.getHome(installation.marker_name())).exists():
            state = (
                "is from another version of the plugin" if python.exists() else "is not installed"
            )
            return [f"The emrestore engine {state}. Run: scipion3 installb emrestore"]
        try:
            found = _engine_version(python)
        except (OSError, subprocess.SubprocessError):
            return [
                f"{python} cannot run the emrestore engine. Set {PYTHON} to a Python that has it, "
                "or unset it and run: scipion3 installb emrestore"
            ]
        return [] if found == __version__ else [version_mismatch(__version__, found)]

    @classmethod
    def defineBinaries(cls, env: Any) -> None:
        """Offer the engine to `installb`."""
        command = [sys.executable, "-m", "emrestore_plugin.install"]
        command += [cls.getHome(), cls.getVar(TORCH_INDEX), cls.getCondaActivationCmd() or ""]
        env.addPackage(
            "emrestore",
            version=__version__,
            tar="void.tgz",
            # Any local file stands in for the empty archive, which Scipion would else download.
            url=f"file:{shlex.quote(__file__)}",
            commands=[(shlex.join(command), cls.getHome(installation.marker_name()))],
            default=not cls.getVar(PYTHON),
        )


def _engine_version(python: Path) -> str:
    command = [str(python), "-I", "-m", "emrestore", "--version"]
    done = subprocess.run(
        command, env=Plugin.getEnviron(), capture_output=True, timeout=120, check=True
    )
    return done.stdout.decode().split()[-1]
