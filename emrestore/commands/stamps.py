"""Noticing that a file has changed or gone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


class Fingerprint(dict[str, list[int]]):
    """Some input files, by real path, each with its size and time."""


def fingerprint(paths: Iterable[Path]) -> Fingerprint:
    """Describe input files well enough to notice a change."""
    return Fingerprint({str(path.resolve()): stamp(path) for path in paths})


def files_in(sources: Any) -> dict[Path, list[int]]:
    """Gather the fingerprints that lie anywhere in an item's sources."""
    if isinstance(sources, Fingerprint):
        return {Path(name): then for name, then in sources.items()}
    parts = sources.values() if isinstance(sources, dict) else sources
    if not isinstance(sources, dict | list | tuple):
        return {}
    return {path: then for part in parts for path, then in files_in(part).items()}


def stamp(path: Path) -> list[int]:
    """Give a file's size and time, or nothing if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]
