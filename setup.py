"""Refuses to build from a checkout whose links became files. The metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).parent
# A source distribution holds real folders here, and a checkout holds links to folders.
for link in ("emrestore/bindings", "emrestore_plugin/protocols", "emrestore_plugin/viewers"):
    if not (ROOT / link / "__init__.py").is_file():
        raise SystemExit(
            f"{link} must be a symbolic link to ../{Path(link).name}, or the package would be "
            "built without it. Clone again with: git clone -c core.symlinks=true"
        )

setup()
