"""Finding movies and their tilt series, with all the checks that need no frame."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from emrestore.bindings import serialem
from emrestore.bindings.imod.tables import check_views
from emrestore.bindings.mrc.header import read_header
from emrestore.commands.progress import log
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import (
    MOVIE_ENDING,
    MRC_ENDING,
    find_images,
    natural_key,
    stem_of,
    unique_names,
)
from emrestore.contract.options.base import flag
from emrestore.contract.options.halves import HalvesOptions
from emrestore.contract.volumes import describe
from emrestore.io.gains import GAIN_ENDING
from emrestore.io.movies import Movie

_MOVIE_OR_MDOC = re.compile(rf"{MOVIE_ENDING.pattern}|\.mdoc$", re.IGNORECASE)
_NOT_MOVIES = re.compile(r"\.(st|ali|rec|map)$", re.IGNORECASE)
_DEFECT_NAME = re.compile(r"defect.*\.txt$", re.IGNORECASE)


@dataclass(frozen=True)
class View:
    """A movie, and what corrects it."""

    movie: Movie
    gain: Path | None
    defects: Path | None
    angle_deg: float = 0.0
    #: At the middle of the exposure, in electrons per Å². 0 means no dose weighting.
    dose: float = 0.0


@dataclass
class Source:
    """What gives one result: a movie, or an mdoc and its movies in acquisition order."""

    path: Path
    views: list[View]
    pixel_size_angstrom: float | None
    notes: list[str]
    is_series: bool = False
    voltage_kv: float = 300.0
    tilt_axis_deg: float | None = None
    #: The microscope's own stack, which is not read but must not be replaced.
    stacks: list[Path] = field(default_factory=list)
    name: str = field(default="", init=False)

    @property
    def files(self) -> list[Path]:
        """All that the result is made from."""
        used = [path for v in self.views for path in (v.movie.path, v.gain, v.defects) if path]
        return list(dict.fromkeys([self.path, *used]))


def find_sources(inputs: Sequence[Path], options: HalvesOptions) -> list[Source]:
    """Open the tilt series and the single movies among the inputs."""
    problems, finder = Problems(), _Finder(options)
    named = {Path(os.path.abspath(path)) for path in inputs if path.is_file()}
    series: dict[Path, serialem.Mdoc] = {}
    singles: dict[Path, serialem.Section | None] = {}
    for given in inputs:
        paths = find_images([given], "--input", problems, _MOVIE_OR_MDOC)
        mdocs, movies = _sort_files(paths, named, finder, problems)
        series |= {mdoc.path: mdoc for mdoc in mdocs}
        singles |= {path: section or singles.get(path) for path, section in movies.items()}
    sources = []
    for path in sorted(series, key=natural_key):
        with problems.gather():
            sources.append(finder.series(series[path]))
    taken = {view.movie.path for source in sources for view in source.views}
    for path in sorted(singles.keys() - taken, key=natural_key):
        with problems.gather():
            movie = Movie(path, options.eer_fractions)
            if movie.shape[0] > 1 or path in named or singles[path]:
                sources.append(finder.single(movie, singles[path]))
            else:
                log.info("Leaving out %s, which is one image.", path)
    if not (sources or problems.messages):
        problems.add("--input holds no movie.")
    problems.raise_any()
    _refuse_unused(sources, any(singles.values()), options)
    doubtful = [s.path for s in sources if MRC_ENDING.search(s.path.name)]
    if doubtful and options.kind == "auto":
        more = f" and {len(doubtful) - 1} more" * (len(doubtful) > 1)
        log.info("Taking %s%s as movie frames. --kind says otherwise.", doubtful[0], more)
    # TS_01.mrc.mdoc is the series TS_01.
    stems = [s.path.with_name(s.path.stem) if s.is_series else s.path for s in sources]
    stems = [p if MOVIE_ENDING.search(p.name) else p.with_name(f"{p.name}.mrc") for p in stems]
    for source, name in zip(sources, unique_names(stems), strict=True):
        source.name = name
    return sources


def _sort_files(
    paths: Sequence[Path], named: set[Path], finder: "_Finder", problems: Problems
) -> tuple[list[serialem.Mdoc], dict[Path, serialem.Section | None]]:
    """Give one input's tilt series, and its single movies with the blocks that name them."""
    movies = [path for path in paths if path.suffix.lower() != ".mdoc"]
    series, blocks, stacks = [], [], set()
    for path in (path for path in paths if path.suffix.lower() == ".mdoc"):
        with problems.gather():
            mdoc = serialem.read_mdoc(path)
            if mdoc.is_of_one_movie:
                # Among movies it only describes one of them.
                if not movies:
                    _refuse_frame_series(mdoc)
                    blocks.append(mdoc.sections[0])
                continue
            if mdoc.sections[0].kind != "frameset":
                stacks.update(mdoc.stacks)
            if path not in named and not any(s.text("SubFramePath") for s in mdoc.sections):
                log.warning("Leaving out %s and its stack, since it names no movies.", path)
            elif mdoc.is_series:
                series.append(mdoc)
            else:
                blocks += mdoc.sections
    # A folder with tilt series also holds their movies, stacks and montages.
    folders = {mdoc.path.parent for mdoc in series}
    singles: dict[Path, serialem.Section | None] = dict.fromkeys(
        path for path in movies if path.parent not in folders and path not in stacks
    )
    for block in (block for block in blocks if block.path.parent not in folders):
        with problems.gather():
            singles[finder.movie_of(block)] = block
    return series, singles


def _refuse_unused(sources: Sequence[Source], has_blocks: bool, options: HalvesOptions) -> None:
    views = [view for source in sources for view in source.views]
    has_series = any(source.is_series for source in sources)
    for name, is_used, use in (
        ("dose_per_tilt", has_series, "the mdoc of a tilt series"),
        ("frames", has_series or has_blocks, "finding the movies of an mdoc"),
        ("eer_fractions", any(view.movie.is_eer for view in views), "EER movies"),
        ("gain_rotation_flip", any(view.gain for view in views), "movies with a gain"),
    ):
        if not is_used and getattr(options, name) != getattr(HalvesOptions, name):
            raise UserError(f"{flag(name)} is for {use}, and has no use here. Leave it out.")


def has_movies(folder: Path, options: HalvesOptions) -> bool:
    """Tell whether a folder, and no eTomo project, has an mdoc whose first movie can be found."""
    if folder.is_dir() and not any(folder.glob("tilt*.com")):
        for path in folder.glob("*.mdoc"):
            with contextlib.suppress(UserError):
                return bool(_Finder(options).movie_of(serialem.read_mdoc(path).sections[0]))
    return False


class _Finder:
    def __init__(self, options: HalvesOptions) -> None:
        self._options, self._listing = options, functools.cache(_listing)

    def single(self, movie: Movie, block: serialem.Section | None) -> Source:
        """Describe a movie, with what the block that names it or an mdoc of its own says."""
        movie.check()
        if _NOT_MOVIES.search(movie.path.name) and self._options.kind != "movie":
            raise UserError(
                f"{movie.path} is not named as a movie, and has no angles beside it. Give "
                "--angles for a tilt series, or add --kind movie."
            )
        if mdoc := _own_mdoc(movie):
            if not mdoc.is_of_one_movie and self._options.kind != "movie":
                raise UserError(
                    f"{movie.path} is a tilt series, and not a movie. Give {mdoc.path} to use its "
                    "movies, or add --kind tilt-series to split it without them."
                )
            _refuse_frame_series(mdoc)
        notes: list[str] = []
        section = block or (mdoc.sections[0] if mdoc else None)
        _check_frame_counts([(movie, section)] if section else [], notes)
        view = View(movie, *self._corrections(movie, block, notes))
        size = self._pixel_size(movie, section, notes)
        return Source(movie.path, [view], size, notes)

    def series(self, mdoc: serialem.Mdoc) -> Source:
        """Describe a tilt series."""
        problems, sections, movies = Problems(), mdoc.sections, []
        check_views(mdoc.path, len(sections))
        for section in sections:
            with problems.gather():
                if section.number("TiltAngle") is None:
                    raise UserError(
                        f"{mdoc.path}, line {section.line}: the block has no TiltAngle."
                    )
                movies.append(Movie(self.movie_of(section), self._options.eer_fractions))
                movies[-1].check()
        if len(problems.messages) > 3:
            more = len(problems.messages) - 2
            problems.messages[2:] = [f"{mdoc.path} has {more} more blocks with such problems."]
        problems.raise_any()
        _check_alike(mdoc.path, movies)
        notes: list[str] = []
        _check_frame_counts(list(zip(movies, sections, strict=True)), notes)
        size = self._pixel_size(movies[0], sections[0], notes)
        order = serialem.acquisition_order(sections)
        doses = self._doses(mdoc, order, size, notes)
        views = [
            View(
                movies[i],
                *self._corrections(movies[i], sections[i], notes),
                sections[i].number("TiltAngle") or 0.0,
                doses[i],
            )
            for i in order or range(len(sections))
        ]
        voltage = sections[0].number("Voltage") or 300.0
        notes = list(dict.fromkeys(notes))
        stacks = [path for path in mdoc.stacks if os.path.isfile(path) and not _is_our_sum(path)]
        return Source(mdoc.path, views, size, notes, True, voltage, mdoc.tilt_axis_deg, stacks)

    def movie_of(self, section: serialem.Section) -> Path:
        """Find a block's movie, which has mostly been moved from where the microscope put it."""
        mdoc, written = section.path, section.text("SubFramePath").strip('"')
        if not written:
            raise UserError(
                f"{mdoc}, line {section.line}: the block names no movie in a SubFramePath. To "
                "split a tilt series without movies, give its stack with --kind tilt-series."
            )
        here, given = mdoc.parent, PureWindowsPath(written)
        folders = [here, here / given.parent.name, here / "frames", here.parent / "frames"]
        folders = [here / given.parent.as_posix()] * (not given.drive) + folders
        folders += [here.parent / given.parent.name]
        # Movies are often compressed afterwards, and Tomo5 names an MRC file for an EER one.
        stem = stem_of(Path(given.name))
        names = [given.name, *(stem + end for end in (".eer", ".tif", ".tiff", ".mrc", ".mrcs"))]
        places = [self._options.frames] if self._options.frames else folders
        if found := self._find(names, places):
            return found
        raise UserError(
            f"{mdoc} names the movie {given.name}, which is not in "
            f"{self._options.frames or f'{here} or its folder frames'}. "
            "Give the movies' folder with --frames."
        )

    def _find(self, names: Sequence[str], folders: Sequence[Path]) -> Path | None:
        for name in names:
            for folder in folders:
                if os.path.isfile(folder / name):
                    return Path(os.path.abspath(folder / name))
                if found := self._listing(folder).get(name.casefold()):
                    return found
        return None

    def _corrections(
        self, movie: Movie, section: serialem.Section | None, notes: list[str]
    ) -> tuple[Path | None, Path | None]:
        """Give the gain and the defect file: the user's, or those that were saved with a movie."""
        options, own = self._options, _own_mdoc(movie)
        blocks = ([section] if section else []) + (own.sections[:1] if own else [])
        folders = [movie.path.parent, *(block.path.parent for block in blocks)]

        def names(key: str, pattern: re.Pattern[str]) -> list[str]:
            lines = [*(block.text(key).strip('"') for block in blocks), *movie.titles]
            # Other programs' titles have a colon after their name.
            lines = [line.strip() for line in lines if ": " not in line]
            return [PureWindowsPath(line).name for line in lines if pattern.search(line)]

        gains = [] if options.no_gain else names("GainReference", GAIN_ENDING)
        gain = options.gain or self._find(gains, folders)
        if gains and not gain:
            raise UserError(
                f"{movie.path} was saved with the gain {gains[0]}, which is not beside it. Give it "
                "with --gain, or add --no-gain."
            )
        lists = names("DefectFile", _DEFECT_NAME)
        defects = options.defects or self._find(lists, folders)
        if lists and not defects:
            notes.append(f"It names {lists[0]}, which was not found. Give it with --defects.")
        return gain, defects

    def _pixel_size(
        self, movie: Movie, section: serialem.Section | None, notes: list[str]
    ) -> float | None:
        if self._options.pixel_size_angstrom or not section:
            return self._options.pixel_size_angstrom or movie.pixel_size_angstrom
        size, sides = section.number("PixelSpacing"), section.numbers("ImageSize")
        size = size if size and size > 0 and size != 1 else None
        if size and len(sides) == 2 and min(sides) > 0:
            # An mdoc describes the microscope's own sums, which may be binned from the frames.
            ratios = [a / b for a, b in zip(sorted(movie.shape[1:]), sorted(sides))]
            binning = round(ratios[0]) if ratios[0] > 0.75 else 1 / round(1 / ratios[0])
            if all(abs(ratio / binning - 1) < 0.03 for ratio in ratios):
                return size / binning
        own = movie.pixel_size_angstrom
        if size and own and abs(own / size - 1) > 0.01:
            both = f"PixelSpacing is {size:g} Å but the movie's header has {own:g} Å"
            ratio = max(own / size, size / own)
            if abs(ratio / round(ratio) - 1) < 0.01:
                raise UserError(
                    f"{section.path}: {both}, and no ImageSize tells which was binned. Give the "
                    "frames' size with --pixel-size-angstrom."
                )
            notes.append(f"{both}. The first is used, unless you give --pixel-size-angstrom.")
        return size or own

    def _doses(
        self, mdoc: serialem.Mdoc, order: list[int] | None, size: float | None, notes: list[str]
    ) -> list[float]:
        options, count = self._options, len(mdoc.sections)
        if not options.dose_weighting:
            return [0.0] * count
        doses = serialem.doses(mdoc.sections, order or range(count), options.dose_per_tilt)
        if not any(doses):
            notes.append("It has no doses, so it is not dose-weighted. Give --dose-per-tilt.")
        elif not size:
            notes.append("Without --pixel-size-angstrom it is not dose-weighted.")
        elif order is None and count > 1:
            raise UserError(
                f"{mdoc.path} does not tell in which order the doses were given: it needs "
                "PriorRecordDose, or a DateTime such as 30-Nov-15 15:21:38, in every block. Mend "
                "it, or add --no-dose-weighting."
            )
        else:
            return doses
        return [0.0] * count


def _own_mdoc(movie: Movie) -> serialem.Mdoc | None:
    path = movie.path.with_name(f"{movie.path.name}.mdoc")
    return serialem.read_mdoc(path) if path.is_file() else None


def _is_our_sum(path: Path) -> bool:
    with contextlib.suppress(UserError):
        return any(re.match(r"emrestore \S+: all frames", x) for x in read_header(path).labels)
    return False


def _listing(folder: Path) -> dict[str, Path]:
    if not (os.path.isdir(folder) and os.access(folder, os.R_OK)):
        return {}
    return {path.name.casefold(): Path(os.path.abspath(path)) for path in folder.iterdir()}


def _refuse_frame_series(mdoc: serialem.Mdoc) -> None:
    if mdoc.is_of_one_movie and len(mdoc.sections) > 2:
        raise UserError(
            f"{mdoc.path} describes several tilts in one movie. Cut it into a movie for each tilt."
        )


def _check_frame_counts(blocks: Sequence[tuple[Movie, serialem.Section]], notes: list[str]) -> None:
    """Refuse a movie with fewer frames than were recorded, unless its whole series is so."""
    counts = [(movie.stored_frames, block.number("NumSubFrames") or 0) for movie, block in blocks]
    is_regrouped = len(counts) > 1 and len(set(counts)) == 1
    for (movie, block), (found, stated) in zip(blocks, counts, strict=True):
        if found < stated and not is_regrouped:
            raise UserError(
                f"{movie.path} has {found} frames, but {block.path} gives it {stated:g}. Copy it "
                "again, or wait until it is written. If frames were left out or summed on "
                "purpose, correct NumSubFrames."
            )
        # Tomo5 counts an EER file's fractions, or puts 1.
        if found < stated or (found > stated > 1 and not movie.is_eer):
            notes.append(f"NumSubFrames is {stated:g}, but {found} frames were found and summed.")


def _check_alike(mdoc: Path, movies: Sequence[Movie]) -> None:
    first, seen = movies[0], set()
    for movie in movies:
        if movie.path in seen:
            raise UserError(f"{mdoc} names the movie {movie.path} twice. Remove one block.")
        if movie.shape[1:] != first.shape[1:]:
            raise UserError(
                f"{first.path} has frames of {describe(first.shape[1:])} but {movie.path} has "
                f"{describe(movie.shape[1:])}, so {mdoc} cannot be one tilt series."
            )
        seen.add(movie.path)
