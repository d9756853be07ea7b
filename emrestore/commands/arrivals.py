"""What has arrived in the folders that a command watches, and whether it is still being written."""

import contextlib
import functools
import glob
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from emrestore.bindings import serialem
from emrestore.bindings.imod import stacks
from emrestore.commands.series import angles_beside, sort_out
from emrestore.commands.stamps import stamp
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import IMAGE_ENDING, MOVIE_ENDING, find_images, natural_key
from emrestore.contract.options.base import Options
from emrestore.contract.options.halves import MovieOptions
from emrestore.contract.options.tomography import StackOptions
from emrestore.contract.pairing import pairs_so_far

#: What stands for one item on a command line: an --input, or an --even and an --odd.
Arrival = tuple[Path, ...]


def find_arrivals(options: Options) -> tuple[list[Arrival], list[str]]:
    """List the arrivals, and say what lacks its other half."""
    problems = Problems()
    if even := getattr(options, "even", ()):
        pairs = pairs_so_far(even, getattr(options, "odd", ()), problems)
        return [(pair.even, pair.odd) for pair in pairs], problems.messages
    found = {path for given in getattr(options, "input", ()) for path in _inputs(given, options)}
    return [(path,) for path in sorted(found, key=natural_key)], []


def _inputs(given: Path, options: Options) -> list[Path]:
    """Choose among a folder's files as the command would."""
    matches = [given] if given.exists() else list(map(Path, glob.glob(str(given))))
    folders = [match for match in matches if match.is_dir()]
    files = [*matches, *(file for folder in folders for file in folder.glob("[!.]*"))]
    files = [Path(os.path.abspath(file)) for file in files]
    kind, takes_movies = getattr(options, "kind", "tilt-series"), isinstance(options, MovieOptions)
    if takes_movies and kind != "tilt-series":
        mdocs = [file for file in files if file.suffix.lower() == ".mdoc"]
        if mdocs := [path for path in mdocs if _lists_movies(path, *stamp(path))]:
            return mdocs
    if isinstance(options, StackOptions):
        series = _series(given, files, kind)
        if series or kind == "tilt-series":
            return series
    return find_images([given], "", Problems(), MOVIE_ENDING if takes_movies else IMAGE_ENDING)


def _series(given: Path, files: Sequence[Path], kind: str) -> list[Path]:
    try:
        return sort_out([given], kind)[0]
    except UserError:
        # One stack cannot be read yet. Its own checks will say so, and the others need not wait.
        found = [f for f in files if f.suffix.lower() in stacks.STACK_ENDINGS and angles_beside(f)]
        return sort_out([path for path in found if path.is_file()], "tilt-series")[0]


@functools.lru_cache(2**16)
def _lists_movies(path: Path, *_stamp: int) -> bool:
    try:
        mdoc = serialem.read_mdoc(path)
    except UserError:
        # That of one movie is named after it. Any other is a series whose first lines are to come.
        return not MOVIE_ENDING.search(path.stem) or path.stem.lower().endswith(".mrc")
    return not mdoc.is_of_one_movie and any(one.text("SubFramePath") for one in mdoc.sections)


def is_open_in_serialem(path: Path) -> bool:
    """Tell a stack or an mdoc of a tilt series that SerialEM marks as still being acquired."""
    return Path(f"{str(path).removesuffix('.mdoc')}.openTS").exists()


def being_written(paths: Iterable[Path]) -> set[Path]:
    """Give those of some files that a process has open for writing, as far as Linux shows us."""
    names, found = {os.path.realpath(path): path for path in paths}, set()
    for link in glob.iglob("/proc/[0-9]*/fd/*") if names else ():
        with contextlib.suppress(OSError):
            if (name := os.readlink(link)) in names and os.lstat(link).st_mode & stat.S_IWUSR:
                found.add(names[name])
    return found
