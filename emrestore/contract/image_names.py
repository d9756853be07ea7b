"""Finding image files, naming them, and pairing them by name."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, Pattern, Sequence

from emrestore.contract.errors import Problems, UserError

_MRC = r"(mrcs?|rec|map|st|ali)(\.gz|\.bz2)?"
_TIFF = r"(ome\.)?(tiff?|btf|tf8)"
MRC_ENDING = re.compile(rf"\.{_MRC}$", re.IGNORECASE)
TIFF_ENDING = re.compile(rf"\.{_TIFF}$", re.IGNORECASE)
IMAGE_ENDING = re.compile(rf"\.({_MRC}|{_TIFF}|png)$", re.IGNORECASE)
MOVIE_ENDING = re.compile(rf"\.({_MRC}|{_TIFF}|eer)$", re.IGNORECASE)
#: The label of an MRC file whose rows are in a TIFF file's order.
FROM_THE_TOP = "Rows run from the top, as in the imported image"
#: The label of an MRC file that holds an 8-bit image in 16 bits.
EIGHT_BITS = "The imported image had 8 bits"
_BAR_LABEL = re.compile(r"Data bar: the last (\d+) rows")
OUR_FIGURES = (".report.png", ".score.png")


def bar_label(rows: int) -> str:
    """Word the label by which an imported image or a result keeps the height of its data bar."""
    return f"Data bar: the last {rows} rows"


def labelled_bar_rows(labels: Sequence[str]) -> int:
    """Read the height that `bar_label` last recorded, or 0."""
    return next((int(match[1]) for match in map(_BAR_LABEL.search, labels[::-1]) if match), 0)


def safe_name(name: str) -> str:
    """Give a name one of its own that is safe in Scipion's paths, where , @ and : are syntax."""
    safe = re.sub(r"[^A-Za-z0-9_+-]", "_", name)[:80]
    return safe if safe == name else f"{safe}_{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}"


def natural_key(path: Path | str) -> list[Any]:
    """Sort so that slice_2 comes before slice_10, in any letter case."""
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [[int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)]


def ending_of(path: Path) -> str:
    """Give a file's whole extension, such as `.ome.tif` or `.mrc.gz`."""
    match = IMAGE_ENDING.search(path.name)
    return match[0] if match else path.suffix


def stem_of(path: Path) -> str:
    """Give a file's name without its whole extension."""
    return path.name[: len(path.name) - len(ending_of(path))]


def find_images(
    inputs: Sequence[Path], flag: str, problems: Problems, ending: Pattern[str] = IMAGE_ENDING
) -> list[Path]:
    """Expand files, folders and patterns into a list of files in natural order."""
    found: set[Path] = set()
    for given in inputs:
        matches = [given] if given.exists() else [Path(match) for match in glob.glob(str(given))]
        files = [given] if given.is_file() else _with_ending(matches, ending)
        if not files:
            inside = [file for match in matches if match.is_dir() for file in match.iterdir()]
            files = _with_ending(inside, ending)
        if not files:
            others = {MRC_ENDING: "", IMAGE_ENDING: ", TIFF or PNG"}.get(ending, ", TIFF or EER")
            cause = f"holds no MRC{others} file"
            problems.add(
                f"{flag} {given} {cause if matches else 'does not exist and matches no file'}."
            )
        found.update(Path(os.path.abspath(file)) for file in files)
    return sorted(found, key=natural_key)


def _with_ending(paths: Sequence[Path], ending: Pattern[str]) -> list[Path]:
    return [
        path
        for path in paths
        if ending.search(path.name)
        and not (path.name.startswith(".") or path.name.endswith(OUR_FIGURES) or path.is_dir())
    ]


def unique_names(paths: Sequence[Path]) -> list[str]:
    """Name files by their stems, with their folders or extensions where stems repeat."""
    names = [stem_of(path) for path in paths]
    if _repeats(names):
        root = os.path.commonpath([path.parent for path in paths])
        names = ["_".join([*path.parent.relative_to(root).parts, stem_of(path)]) for path in paths]
    twice = _repeats(names)
    names = [
        name + ending_of(path).replace(".", "_") * (name.casefold() in twice)
        for name, path in zip(names, paths)
    ]
    twice = _repeats(names)[:1]
    if twice:
        clash = [str(path) for name, path in zip(names, paths) if name.casefold() in twice]
        raise UserError(f"{' and '.join(clash)} would give results of the same name. Rename one.")
    return names


def _repeats(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(name.casefold() for name in names).items() if count > 1]


def match_names(firsts: Sequence[str], seconds: Sequence[str], flags: tuple[str, str]) -> list[int]:
    """Give the index in `seconds` of each first name's partner, or refuse those without one."""
    partners, problems = find_partners(firsts, seconds), Problems()
    for name, partner in zip(firsts, partners):
        if partner is None:
            problems.add(no_partner(name, flags))
    problems.raise_any()
    return [partner or 0 for partner in partners]


def find_partners(firsts: Sequence[str], seconds: Sequence[str]) -> list[int | None]:
    """Pair names that are the same, once the words that all of one side share are left out."""
    if len(firsts) == len(seconds) == 1:
        return [0]
    left, right = [_words(name) for name in firsts], [_words(name) for name in seconds]
    own_left, own_right = _shared(left), _shared(right)
    both = own_left & own_right
    exact = _positions(right)
    loose = _positions([_without(words, own_right - both) for words in right])
    # A lone name shares all its words with itself, even those that tell the other side's apart.
    foreign = own_left.difference(*right)
    return [
        exact.get(
            words,
            loose.get(_without(words, own_left - both), loose.get(_without(words, foreign))),
        )
        for words in left
    ]


def no_partner(name: str, flags: tuple[str, str]) -> str:
    """Word the error of a name that `find_partners` left alone."""
    return (
        f"{name} in {flags[0]} has no partner in {flags[1]}. Give partners the same name in two "
        "folders, or names that differ only in a word such as _noisy and _clean."
    )


def _positions(keys: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], int]:
    counts = Counter(keys)
    return {key: position for position, key in enumerate(keys) if counts[key] == 1}


def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", name.casefold()))


def _shared(names: Sequence[tuple[str, ...]]) -> set[str]:
    """Give the words that every name has. Numbers tell items apart, so they never count."""
    return {word for word in names[0] if not word.isdigit() and all(word in n for n in names)}


def _without(words: tuple[str, ...], left_out: set[str]) -> tuple[str, ...]:
    return tuple(word for word in words if word not in left_out)
