"""SerialEM's mdoc and defect files. Tomo5 writes mdoc files too."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from emrestore.contract.errors import UserError
from emrestore.contract.text import SMALL_MIB, read_text
from emrestore.contract.volumes import Shape, describe

_DATE_FORMATS = ("%d-%b-%y %H:%M:%S", "%d-%b-%Y %H:%M:%S", "%Y-%m-%d %H:%M:%S")
# That of a montage has a block for each of thousands of pieces.
_MDOC_MIB = 16
_SAME_ANGLE_DEG = 0.25
_DEFECT_VALUES = {"usablearea": 4, "partialbadcolumn": 4, "partialbadrow": 4, "badpixels": 2}
_DEFECT_LISTS = ("badcolumns", "badrows", "camerasizex", "camerasizey", *_DEFECT_VALUES)
_DEFECT_NOTES = ("rotationandflip", "wasscaled", "k2type", "falcontype", "numtoavgsuperres")


@dataclass
class Section:
    """One block of an mdoc file. A key that it lacks is looked up at the top of the file."""

    path: Path
    #: "zvalue" or "frameset", for instance. The top of the file has "".
    kind: str
    line: int
    top: "Section | None" = None
    entries: dict[str, tuple[int, str]] = field(default_factory=dict)

    def text(self, key: str) -> str:
        """Give a value, or "" if there is none."""
        return self._entry(key)[1]

    def numbers(self, key: str) -> list[float]:
        """Give a value's numbers."""
        line, text = self._entry(key)
        with contextlib.suppress(ValueError):
            if all(map(math.isfinite, values := [float(word) for word in text.split()])):
                return values
        raise UserError(
            f"{self.path}, line {line}: {key} is {text!r}, which is not a number such as -3.5."
        )

    def number(self, key: str) -> float | None:
        """Give a value that is one number, or None if there is none."""
        values = self.numbers(key)
        if len(values) > 1:
            line, text = self._entry(key)
            raise UserError(f"{self.path}, line {line}: {key} is {text!r}, and not one number.")
        return next(iter(values), None)

    def _entry(self, key: str) -> tuple[int, str]:
        inherited = self.top.entries if self.top else {}
        return self.entries.get(key.casefold()) or inherited.get(key.casefold(), (self.line, ""))


@dataclass(frozen=True)
class Mdoc:
    """An mdoc file."""

    path: Path
    titles: list[str]
    sections: list[Section]

    @property
    def is_of_one_movie(self) -> bool:
        """Whether it goes with a movie, and not with a tilt series."""
        return [section.kind for section in self.sections].count("frameset") == 1

    @property
    def is_series(self) -> bool:
        """Whether it is of a tilt series, and not of one movie or of several at one angle."""
        if self.is_of_one_movie or len(self.sections) == 1:
            return not self.is_of_one_movie
        angles = [section.number("TiltAngle") for section in self.sections]
        known = [angle for angle in angles if angle is not None]
        if len(known) < len(angles):
            return bool(known) or self.sections[0].kind != "frameset"
        return max(known) - min(known) > _SAME_ANGLE_DEG

    @property
    def stacks(self) -> list[Path]:
        """Where the microscope's own stack may be."""
        stem = self.path.stem
        names = [stem, f"{stem}.mrc", PureWindowsPath(self.sections[0].text("ImageFile")).name]
        return [self.path.parent / name for name in names if name]

    @property
    def tilt_axis_deg(self) -> float | None:
        """The angle in SerialEM's title. Tomo5's is another quantity."""
        match = re.search(r"Tilt\s+axis\s+angle\s*=\s*(-?\d+\.?\d*)", "\n".join(self.titles), re.I)
        return float(match[1]) if match else None


def read_mdoc(path: Path) -> Mdoc:
    """Read the blocks of an mdoc file. Values are checked when they are asked for."""
    top = section = Section(path, "", 1)
    titles, sections = [], []
    for number, line in enumerate(read_text(path, _MDOC_MIB).splitlines(), 1):
        line = line.strip()
        key, equals, value = (part.strip() for part in line.partition("="))
        name = key.strip("[ \t").casefold()
        if not equals or line.startswith("#"):
            continue
        if name == "t":
            titles.append(value.rstrip("]"))
        elif line.startswith("["):
            sections.append(section := Section(path, name, number, top))
        elif name in ("tiltangle", "subframepath") and name in section.entries:
            raise UserError(f"{path}, line {number}: a second {key} needs a [ZValue = n] above it.")
        else:
            section.entries[name] = number, value
    if not sections:
        raise UserError(f"{path} has no [ZValue = n] block, so it is not an mdoc file.")
    return Mdoc(path, titles, sections)


def acquisition_order(sections: Sequence[Section]) -> list[int] | None:
    """Give the blocks' indices from the first exposure to the last, or None if nothing tells."""
    priors = [section.number("PriorRecordDose") for section in sections]
    stamps = [section.number("TimeStamp") for section in sections]
    for keys in (priors, [_seconds(section.text("DateTime")) for section in sections], stamps):
        known = [key for key in keys if key is not None]
        # Two exposures may share a second, but a dose that repeats was not recorded.
        if len(known) == len(keys) and len(set(known)) > (len(keys) - 1 if keys is priors else 1):
            return sorted(range(len(known)), key=known.__getitem__)
    # Blocks that are not sorted by angle are still as they were written.
    angles = [section.number("TiltAngle") or 0.0 for section in sections]
    steps = np.diff(angles)
    if np.any(steps > _SAME_ANGLE_DEG) and np.any(steps < -_SAME_ANGLE_DEG):
        return list(range(len(sections)))
    # One block without a prior dose is the first, if the others leave just the room for it.
    known = [prior for prior in priors if prior is not None]
    if known and len(set(known)) == len(known) == len(priors) - 1:
        room = 1.5 * (sections[priors.index(None)].number("ExposureDose") or 0.0)
        if 0 < min(known) < room:
            return sorted(range(len(priors)), key=lambda index: priors[index] or 0.0)
    return None


def doses(sections: Sequence[Section], order: Sequence[int], per_tilt: float | None) -> list[float]:
    """Give each block's dose at the middle of its exposure, in electrons per Å²."""
    own = [per_tilt or section.number("ExposureDose") or 0.0 for section in sections]
    priors = [None if per_tilt else section.number("PriorRecordDose") for section in sections]
    known = [prior for prior in priors if prior is not None]
    if len(set(known)) < len(known):
        priors = [None] * len(sections)
    # Prior doses do without exposure doses, but only if they have no gap after the first.
    needs_own = any(own) or (any(priors) and None in [priors[index] for index in order[1:]])
    middles, last, total = [0.0] * len(sections), 0.0, 0.0
    for index in order:
        prior = total if (stated := priors[index]) is None else stated
        if prior < last or (needs_own and own[index] <= 0):
            cause = "a PriorRecordDose out of order" if prior < last else "no ExposureDose above 0"
            raise UserError(
                f"{sections[index].path}, line {sections[index].line}: the block has {cause}, so "
                "the doses do not add up. Mend it, or give --dose-per-tilt or --no-dose-weighting."
            )
        middles[index], last, total = prior + own[index] / 2, prior, prior + own[index]
    return middles


def _seconds(text: str) -> float | None:
    for date_format in _DATE_FORMATS:
        with contextlib.suppress(ValueError):
            return (datetime.strptime(text, date_format) - datetime(1970, 1, 1)).total_seconds()
    return None


def read_defects(path: Path, shape: Shape, movie: Path) -> NDArray[np.bool_]:
    """Mark a defect file's pixels on frames of a `(y, x)` shape, in IMOD's row order."""
    entries = _defect_entries(path)
    sizes = {name: values[0] for name, values in entries if name.startswith("camerasize")}
    if len(sizes) < 2:
        raise UserError(f"{path} lacks CameraSizeX or CameraSizeY, so it is not a defect file.")
    camera = (sizes["camerasizey"], sizes["camerasizex"])
    if not any(camera == (shape[0] * scale, shape[1] * scale) for scale in (0.25, 0.5, 1, 2, 4)):
        raise UserError(
            f"{path} is for a camera of {describe(camera)} but {movie} has frames of "
            f"{describe(shape)}. Give the defect file that was saved with these movies."
        )
    bad, scale = np.zeros(shape, bool), shape[0] / camera[0]

    def mark(top: int, bottom: int, left: int, right: int) -> None:
        ends = ((top, bottom), (left, right))
        bad[tuple(slice(math.floor(a * scale), math.ceil(b * scale)) for a, b in ends)] = True

    for name, values in entries:
        if name == "badcolumns":
            for x in values:
                mark(0, camera[0], x, x + 1)
        elif name == "badrows":
            for y in values:
                mark(y, y + 1, 0, camera[1])
        elif name == "badpixels":
            for x, y in zip(values[0::2], values[1::2]):
                mark(y, y + 1, x, x + 1)
        elif name == "partialbadcolumn":
            mark(values[2], values[3] + 1, values[0], values[0] + values[1])
        elif name == "partialbadrow":
            mark(values[0], values[0] + values[1], values[2], values[3] + 1)
        elif name == "usablearea":
            top, left, bottom, right = values[:4]
            mark(0, top, 0, camera[1])
            mark(0, camera[0], 0, left)
            mark((bottom or camera[0]) + 1, camera[0], 0, camera[1])
            mark(0, camera[0], (right or camera[1]) + 1, camera[1])
    # The file counts rows from the top.
    return bad[::-1]


def _defect_entries(path: Path) -> list[tuple[str, list[int]]]:
    entries = []
    for number, line in enumerate(read_text(path, SMALL_MIB).splitlines(), 1):
        name, *words = line.partition("#")[0].replace(",", " ").split() or [_DEFECT_NOTES[0]]
        if name.casefold() in _DEFECT_NOTES:
            continue
        if name.casefold() not in _DEFECT_LISTS:
            raise UserError(
                f"{path}, line {number}: {name} is not a key of a SerialEM defect file."
            )
        group = _DEFECT_VALUES.get(name.casefold(), 1)
        if not words or len(words) % group or not all(re.fullmatch(r"\d{1,9}", w) for w in words):
            what = f"whole numbers in groups of {group}" if group > 1 else "whole numbers"
            raise UserError(f"{path}, line {number}: {name} takes {what}.")
        entries.append((name.casefold(), [int(word) for word in words]))
    return entries
