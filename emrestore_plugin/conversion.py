"""Between Scipion's sets and the engine's files."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

from pyworkflow.object import Set
from pyworkflow.utils import createLink
from pyworkflow.utils.retry_streaming import retry_on_sqlite_lock
from tomo.objects import CTFTomoSeries, SetOfCTFTomoSeries, TiltSeriesBase

from emrestore.contract.errors import UserError
from emrestore.contract.image_names import safe_name
from emrestore.contract.pairing import PairPaths


@dataclass(frozen=True)
class Snapshot:
    """A set's enabled items by `item_id`, at one moment. `size` counts all its rows."""

    items: dict[str, Any]
    is_open: bool
    size: int


class Series:
    """A tilt series with its views in memory, disabled ones too. It stands in for a set's item."""

    def __init__(self, series: Any, views: Sequence[Any]) -> None:
        self.series, self.views = series, list(views)

    def clone(self) -> Series:
        """Copy the series and its views."""
        series = type(self.series)()
        series.copyInfo(self.series)
        return Series(series, [view.clone(copyEnable=True) for view in self.views])

    def getTsId(self) -> str:
        """Give the series' name."""
        return str(self.series.getTsId())

    def getFileName(self) -> str:
        """Give the first view's file."""
        return str(self.views[0].getFileName())

    def getObjDict(self) -> list[Any]:
        """Give all that is stored of it."""
        views = [[view.isEnabled(), view.getObjDict()] for view in self.views]
        return [self.clone().series.getObjDict(), views]


def item_id(item: Any) -> str:
    """Name an item: by its tsId, or a micrograph or a movie by its own name."""
    name = item.getTsId() if hasattr(item, "getTsId") else getattr(item, "getMicName", str)()
    return name or Path(item.getFileName()).stem


def append(scipion_set: Any, item: Any) -> None:
    """Add an item to a set. Micrographs and movies keep their ids, by which CTFs find them."""
    if not isinstance(item, Series):
        if hasattr(item, "getTsId"):
            item.cleanObjId()
        scipion_set.append(item)
        return
    copy = item.clone()
    scipion_set.append(copy.series)
    for view in copy.views:
        view.cleanObjId()
        copy.series.append(view)
    copy.series.write()
    scipion_set.update(copy.series)


def _rows(scipion_set: Any) -> Iterator[Any]:
    if not isinstance(scipion_set, SetOfCTFTomoSeries):
        yield from scipion_set.iterItems()
        return
    # Its own iterator needs the tilt series, which a set that is opened by its file lacks.
    for series in Set.iterItems(scipion_set):
        scipion_set._setItemMapperPath(series)
        yield series


def _in_memory(item: Any) -> Any:
    if isinstance(item, CTFTomoSeries):
        return Series(item.clone(), [ctf.clone() for ctf in item.iterItems()])
    if not isinstance(item, TiltSeriesBase):
        return item.clone()
    return Series(item, [view.clone(copyEnable=True) for view in item.iterItems()]).clone()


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
        rows = [_in_memory(item) for item in _rows(fresh) if item.isEnabled()]
        # A tilt series is in its set a moment before its views are.
        unfilled = [row for row in rows if isinstance(row, Series) and not row.views]
        rows = [row for row in rows if not (isinstance(row, Series) and not row.views)]
        items = {item_id(item): item for item in rows}
        if len(items) < len(rows):
            ids = [item_id(item) for item in rows]
            twice = next(ts_id for ts_id in ids if ids.count(ts_id) > 1)
            raise UserError(f"The name {twice} occurs twice in one set. Make a subset without it.")
        return Snapshot(items, is_open, fresh.getSize() - len(unfilled))
    finally:
        fresh.close()


def file_name(ts_id: str) -> str:
    """Give a tsId a name of its own that is safe in Scipion's paths."""
    return safe_name(ts_id)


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
        packing = source.suffix if source.suffix.lower() in (".gz", ".bz2") else ""
        links.append(link(source, folder / f"{pair.name}_{role}.mrc{packing}"))
    return PairPaths(pair.name, links[0], links[1], next(iter(links[2:]), None))


def link(source: Path, path: Path) -> Path:
    """Make `path` a link to a file, and give it back."""
    if not source.is_file():
        raise UserError(f"{source} does not exist.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    # Links within the project are relative, so that it can be moved.
    (os.symlink if source.is_absolute() else createLink)(str(source), str(path))
    return path
