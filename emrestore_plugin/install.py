"""What `installb` runs: `python -m emrestore_plugin.install HOME TORCH_INDEX CONDA_ACTIVATION`."""

import subprocess
import sys
from pathlib import Path

from emrestore_plugin.installation import install

if __name__ == "__main__":
    try:
        install(Path(sys.argv[1]), *sys.argv[2:])
    except subprocess.CalledProcessError:
        sys.exit(
            "The engine was not installed; the cause is above. If neither conda nor micromamba "
            "was found, set CONDA_ACTIVATION_CMD in scipion.conf."
        )
