"""Telling what a 3D file holds."""

import re
from pathlib import Path

from emrestore.commands.progress import log


def kind_of(path: Path, planes: int, marked_as_stack: bool, asked: str) -> str:
    """Give `images`, `volume` or `tilt-series` for a file, as `--kind` asks or by a guess."""
    if planes == 1:
        return "images"
    if asked != "auto":
        return asked
    is_mrc = re.search(r"\.(mrc|rec|map)(\.gz|\.bz2)?$", path.name, re.IGNORECASE)
    kind = "volume" if is_mrc and not marked_as_stack else "images"
    log.info("Taking %s as %s. --kind says otherwise.", path, kind)
    return kind
