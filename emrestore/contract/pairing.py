"""Finding input files, and pairing halves and masks by name."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Pattern, Sequence

from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import IMAGE_ENDING, MRC_ENDING, find_images
from emrestore.contract.imaging import Imaging

_EVEN, _ODD = r"even|evn|half[-_]?1", r"odd|half[-_]?2"
_HALF = re.compile(f"(?P<even>{_EVEN})|(?P<odd>{_ODD})", re.IGNORECASE)
_SEPARATORS = "_-. "


@dataclass(frozen=True)
class PairPaths:
    """The files of one tomogram."""

    name: str
    even: Path
    odd: Path
    mask: Path | None = None
    imaging: Imaging = field(default_factory=Imaging)

    @property
    def files(self) -> list[Path]:
        """The halves, and the mask if there is one."""
        return [path for path in (self.even, self.odd, self.mask) if path]


def find_volumes(
    inputs: Sequence[Path], flag: str, problems: Problems, ending: Pattern[str] = MRC_ENDING
) -> list[Path]:
    """Expand files, folders and patterns into a sorted list of files."""
    return sorted(find_images(inputs, flag, problems, ending))


def pair_halves(
    even: Sequence[Path],
    odd: Sequence[Path],
    masks: Sequence[Path],
    ending: Pattern[str] = MRC_ENDING,
) -> list[PairPaths]:
    """Pair even halves, odd halves and masks by name, and never by position."""
    problems = Problems()
    evens, odds = (
        find_volumes(even, "--even", problems, ending),
        find_volumes(odd, "--odd", problems, ending),
    )
    mask_files = find_volumes(masks, "--mask", problems)
    problems.raise_any()
    if len(evens) == len(odds) == 1 and even[0].is_file() and odd[0].is_file():
        pairs = [_only_pair(evens[0], odds[0])]
    else:
        pairs = _match(*_sort_out_shared(evens, odds, mask_files), problems)
    for name, count in Counter(pair.name.casefold() for pair in pairs).items():
        if count > 1:
            clash = " and ".join(str(pair.even) for pair in pairs if pair.name.casefold() == name)
            problems.add(f"{clash} would give results of the same name. Rename one pair.")
    pairs = with_masks(pairs, mask_files, problems)
    problems.raise_any()
    return pairs


def pairs_so_far(even: Sequence[Path], odd: Sequence[Path], problems: Problems) -> list[PairPaths]:
    """Pair the halves, or else the images, in folders that are filling. Lone ones are problems."""
    for ending in (MRC_ENDING, IMAGE_ENDING):
        found = (find_volumes(given, "", Problems(), ending) for given in (even, odd))
        evens, odds = ([path for path in paths if ending.search(path.name)] for paths in found)
        if evens or odds:
            with problems.gather():
                return _match(*_sort_out_shared(evens, odds, []), problems)
    return []


def _only_pair(even: Path, odd: Path) -> PairPaths:
    """Pair two files that the user named, unless their names speak of two tomograms."""
    problems = Problems()
    if even != odd and (pairs := _match([even], [odd], problems)):
        return pairs[0]
    label, other = _labels([even])[even], _labels([odd])[odd]
    numbers = [re.findall(r"\d+", _HALF.sub("", text)) for text in (label, other)]
    if _HALF.search(label) and _HALF.search(other) and all(numbers) and numbers[0] != numbers[1]:
        raise UserError(
            f"{even} and {odd} are named as halves of different tomograms. "
            "Give two halves of one tomogram, or rename them if they are."
        )
    return PairPaths(_keys(label)[min(1, len(_keys(label)) - 1)][1] or "tomogram", even, odd)


def _sort_out_shared(
    evens: list[Path], odds: list[Path], masks: list[Path]
) -> tuple[list[Path], list[Path]]:
    """Let one folder hold everything: a file in both lists goes where its last marker says."""
    shared = set(evens) & set(odds)
    labels = _labels(sorted(shared))
    # Of "seven.mrc", "seven_even.mrc" and "seven_odd.mrc", the first is the full tomogram.
    heads = Counter(
        label[: match.start()] for label in labels.values() if (match := _last_marker(label))
    )
    names = {head.rstrip(_SEPARATORS) for head, count in heads.items() if count > 1}
    role = {}
    for path, label in labels.items():
        match = _last_marker(label)
        in_name = match and any(label.startswith(n) and len(n) >= match.end() for n in names)
        role[path] = match.lastgroup if match and not in_name else None
    if shared and not any(role.values()):
        raise UserError(
            f"{min(shared)} is given as both --even and --odd, and no name says which half it is. "
            "Use even/odd, EVN/ODD or half1/half2 in the names, or two folders."
        )
    return (
        [path for path in evens if role.get(path, "even") == "even" and path not in masks],
        [path for path in odds if role.get(path, "odd") == "odd" and path not in masks],
    )


def _last_marker(label: str) -> re.Match[str] | None:
    return next(reversed(list(_HALF.finditer(label))), None)


def _labels(paths: Sequence[Path]) -> dict[Path, str]:
    """Name files by what tells them apart: the stem, and their folders if stems repeat."""
    stems = {path: IMAGE_ENDING.sub("", path.name) for path in paths}
    if len(set(stems.values())) == len(paths):
        return stems
    root = os.path.commonpath([path.parent for path in paths])
    return {path: "_".join([*path.parent.relative_to(root).parts, stems[path]]) for path in paths}


def _keys(label: str) -> list[tuple[str, str]]:
    """Give what a partner's label may equal, each with the name that the pair would then have."""
    keys = [(label.casefold(), label)]
    for match in reversed(list(_HALF.finditer(label))):
        before, after = label[: match.start()], label[match.end() :]
        keys.append((f"{before}/{after}".casefold(), _joined(before, after)))
    return keys


def _joined(before: str, after: str) -> str:
    return (before.rstrip(_SEPARATORS) + after).strip(_SEPARATORS)


def _match(evens: list[Path], odds: list[Path], problems: Problems) -> list[PairPaths]:
    odd_by_key = defaultdict(list)
    for path, label in _labels(odds).items():
        for key, _ in _keys(label):
            odd_by_key[key].append(path)
    pairs = []
    for path, label in _labels(evens).items():
        key, name = next((entry for entry in _keys(label) if entry[0] in odd_by_key), ("", ""))
        partners = odd_by_key.get(key, [])
        if len(partners) == 1:
            pairs.append(PairPaths(name or path.parent.name or "tomogram", path, partners[0]))
        elif partners:
            problems.add(f"{path} could pair with {' or '.join(map(str, partners))}. Give one.")
        else:
            problems.add(_no_partner(path, "odd"))
    uses = Counter(pair.odd for pair in pairs)
    for path in odds:
        if uses[path] > 1:
            problems.add(f"{path} pairs with more than one even half. Give only one of them.")
        elif not uses[path]:
            problems.add(_no_partner(path, "even"))
    return pairs


def _no_partner(path: Path, half: str) -> str:
    return (
        f"{path} has no {half} half. The names of two halves may differ only in even/odd, "
        "EVN/ODD or half1/half2, or be the same in two folders."
    )


def with_masks(pairs: list[PairPaths], masks: list[Path], problems: Problems) -> list[PairPaths]:
    """Give each pair the mask of its name, if there is one."""
    names = {pair.name.casefold() for pair in pairs}
    by_name: dict[str, Path] = {}
    for path, label in _labels(masks).items():
        label = label.casefold()
        before, _, after = label.rpartition("mask")
        candidates = names if len(pairs) == len(masks) == 1 else (label, _joined(before, after))
        name = next((name for name in candidates if name in names), None)
        if name is None:
            problems.add(f"The mask {path} matches no tomogram. Name it NAME_mask.mrc or NAME.mrc.")
        elif by_name.setdefault(name, path) != path:
            problems.add(f"{by_name[name]} and {path} are masks of one tomogram. Give only one.")
    return [PairPaths(p.name, p.even, p.odd, by_name.get(p.name.casefold())) for p in pairs]
