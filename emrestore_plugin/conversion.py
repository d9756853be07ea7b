"""Between Scipion's sets and the engine's files."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyworkflow.utils import createLink
from pyworkflow.utils.retry_streaming import retry_on_sqlite_lock

from emrestore.contract.errors import UserError
from emrestore.contract.pairing import PairPaths


@dataclass(frozen=True)
class Snapshot:
    """A set's enabled items by tsId, at one moment. `size` counts all its rows."""

    items: dict[str, Any]
    is_open: bool
    size: int


@retry_on_sqlite_lock()
def read_set(scipion_set: Any, earlier: Snapshot | None = None) -> Snapshot:
    """Read a set that another run may still be writing, over a connection of its own."""
    if earlier and not earlier.is_open:
        return earlier
    fresh = type(scipion_set)(filename=scipion_set.getFileName())
    try:
        # The state is read first: a set that closes meanwhile is then read once more.
        fresh.loadAllProperties()
        is_open = fresh.isStreamOpen()
        if earlier and is_open and fresh.getSize() == earlier.size:
            return earlier
        rows = [item.clone() for item in fresh.iterItems() if item.isEnabled()]
        items = {item.getTsId() or Path(item.getFileName()).stem: item for item in rows}
        if len(items) < len(rows):
            ids = [item.getTsId() for item in rows]
            twice = next(ts_id for ts_id in ids if ids.count(ts_id) > 1)
            raise UserError(f"The tsId {twice} occurs twice in one set. Make a subset without it.")
        return Snapshot(items, is_open, fresh.getSize())
    finally:
        fresh.close()


def file_name(ts_id: str) -> str:
    """Give a tsId a name of its own that is safe in Scipion's paths, where , @ and : are syntax."""
    safe = re.sub(r"[^A-Za-z0-9_+-]", "_", ts_id)[:80]
    return safe if safe == ts_id else f"{safe}_{hashlib.sha256(ts_id.encode()).hexdigest()[:6]}"


def path_of(location: str) -> Path:
    """Drop the format hint from a Scipion location such as `tomogram.rec:mrc`."""
    return Path(re.sub(r":mrcs?$", "", location))


def half_maps(tomogram: Any) -> tuple[Path, Path]:
    """Give a tomogram's even and odd halves. Plugins store them in either order."""
    names = sorted(tomogram.getHalfMaps(asList=True))
    if not names:
        raise UserError(
            f"{tomogram.getTsId()} has no half maps. Reconstruct it with even/odd halves, give "
            'two sets, or attach them with "emrestore - import even/odd tomograms".'
        )
    if len(names) != 2:
        raise UserError(
            f"The half maps of {tomogram.getTsId()} are not two paths: {','.join(names)}. "
            "Scipion cannot store a comma in them."
        )
    return path_of(names[0]), path_of(names[1])


def link_halves(pair: PairPaths, folder: Path) -> PairPaths:
    """Link a pair's files as `NAME_even.mrc`, `NAME_odd.mrc` and `NAME_mask.mrc`."""
    links = []
    for role, source in zip(("even", "odd", "mask"), pair.files):
        if not source.is_file():
            raise UserError(f"{source} does not exist.")
        packing = source.suffix if source.suffix.lower() in (".gz", ".bz2") else ""
        link = folder / f"{pair.name}_{role}.mrc{packing}"
        folder.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        # Links within the project are relative, so that it can be moved.
        (os.symlink if source.is_absolute() else createLink)(str(source), str(link))
        links.append(link)
    return PairPaths(pair.name, *links)
