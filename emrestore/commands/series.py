"""Finding the tilt series among a command's inputs, and reading them with the user's options."""

import glob
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from emrestore.bindings import aretomo, relion
from emrestore.bindings.imod import project, stacks, tables
from emrestore.bindings.imod.settings import check_count
from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.options.tomography import GeometryOptions
from emrestore.contract.pairing import pair_halves
from emrestore.contract.tilt_series import Stack, TiltSeries, earlier_split

_DESCRIPTIONS = (".com", ".aln", ".star")


def sort_out(inputs: Sequence[Path], kind: str) -> tuple[list[Path], list[Path]]:
    """Give the files that stand for tilt series, and the inputs that hold none.

    An MRC file counts if `kind` is `tilt-series`, or is `auto` and the file has angles beside it.
    """
    series, rest = [], []
    for given in inputs:
        matches = [given] if given.exists() else sorted(map(Path, glob.glob(str(given))))
        found = [path for match in matches for path in _series_in(match, kind)]
        series += [Path(os.path.abspath(path)) for path in found]
        rest += [given] * (not found)
    # A pattern such as TS_* finds the halves too, which go with their full stack.
    wholes = {path.with_name(path.stem) for path in series}
    kept = [
        p for p in series if (s := stacks.whole_stem(p)) == p.stem or p.with_name(s) not in wholes
    ]
    return list(dict.fromkeys(kept)), rest


def find_series(
    inputs: Sequence[Path], even: Sequence[Path], odd: Sequence[Path], options: GeometryOptions
) -> list[TiltSeries]:
    """Read and check every series. Their images are not looked at yet."""
    paths, rest = sort_out(inputs, "tilt-series")
    problems, found = Problems(), []
    for path in rest:
        cause = "is no project, and holds no tilt series" if path.exists() else "does not exist"
        problems.add(f"--input {path} {cause}. A project has a tilt.com; a stack is an MRC file.")
    problems.raise_any()
    pairs = pair_halves(even, odd, []) if even else []
    if (
        pairs
        and paths
        and (len(pairs) + len(paths) > 2 or paths[0].suffix.lower() in _DESCRIPTIONS)
    ):
        raise UserError(
            "With --even and --odd, --input may only be the full stack of one pair. Halves that "
            "lie beside their stacks need only --input."
        )
    if sum(path.suffix.lower() == ".star" for path in paths) > 1:
        raise UserError("Give one STAR file at a time, since one tomograms.star is written.")
    for pair in pairs:
        with problems.gather():
            found.append(
                _of_stacks(pair.name, next(iter(paths), None), (pair.even, pair.odd), options)
            )
    for path in () if even else paths:
        with problems.gather():
            found += _read(path, options)
    checked = []
    for series in found:
        with problems.gather():
            checked.append(_overruled(series, options))
            stacks.check_images(checked[-1])
    problems.raise_any()
    return _named_apart(checked)


def within_tilt(series: TiltSeries, limit_deg: float | None) -> TiltSeries:
    """Leave out the views beyond a tilt. Refined angles may exceed their step by a degree."""
    settings = series.reconstruction
    beyond = np.flatnonzero(np.abs(settings.angles_deg) > (limit_deg or np.inf) + 1).tolist()
    return replace(series, reconstruction=replace(settings, excluded=settings.excluded | {*beyond}))


def _series_in(path: Path, kind: str) -> list[Path]:
    if kind not in ("auto", "tilt-series"):
        return []
    if not path.is_dir():
        ending = path.suffix.lower()
        is_stack = ending in stacks.STACK_ENDINGS and (kind != "auto" or has_its_angles(path))
        return [path] * (is_stack or ending in _DESCRIPTIONS)
    files = sorted(entry for entry in path.iterdir() if entry.name[0] != "." and entry.is_file())
    return (
        project.tilt_files(path)
        or [file for file in files if file.name.lower() == "tomograms.star"]
        or [file for file in files if file.suffix.lower() == ".aln"]
        or project.projects_in(path)
        or [f for f in files if f.suffix.lower() in stacks.STACK_ENDINGS and has_its_angles(f)]
    )


def has_its_angles(stack: Path) -> bool:
    """Tell a stack from a tomogram of the same name, which has more planes than there are tilts."""
    angles = angles_beside(stack)
    return angles is not None and read_header(stack).shape[0] < 2 * len(tables.read_angles(angles))


def angles_beside(stack: Path) -> Path | None:
    """Find the .tlt or .rawtlt of a stack, or of the stack that it is a half of."""
    return _beside(stack, (".tlt", ".rawtlt"))


def _beside(stack: Path, endings: Sequence[str]) -> Path | None:
    return stacks.beside(stack, [stack.stem, stacks.whole_stem(stack)], endings)


def _read(path: Path, options: GeometryOptions) -> list[TiltSeries]:
    ending = path.suffix.lower()
    if ending not in _DESCRIPTIONS:
        return [_of_stacks(path.stem, path, None, options)]
    if options.angles or options.xf:
        raise UserError(f"{path} has its own angles and transforms. Leave out --angles and --xf.")
    if ending == ".aln":
        return [aretomo.read_series(path, options.bin or 1, options.global_only)]
    if ending == ".com":
        return [project.read_project(path, options.thickness)]
    if options.pixel_size_angstrom:
        raise UserError(f"{path} has its own pixel size. Leave out --pixel-size-angstrom.")
    rows = relion.read_tomograms(path).items()
    return [relion.read_series(name, row, options.bin, options.thickness) for name, row in rows]


def _of_stacks(
    name: str, full: Path | None, pair: tuple[Path, Path] | None, options: GeometryOptions
) -> TiltSeries:
    """Read a full stack, two halves, or all three, with the tables that are given or beside."""
    files = [*filter(None, [full]), *(pair or ())]
    images: Stack = stacks.stack_of(full) if full else ()
    halves = (stacks.stack_of(pair[0]), stacks.stack_of(pair[1])) if pair else None
    # Alternate tilts have tables of their own, and are put back together.
    split = None if full else earlier_split(read_header(files[0]).labels)
    alternate = split == "tilts"
    if halves and alternate:
        if options.angles or options.xf:
            raise UserError(
                f"{files[0]} has its own tables beside it. Leave out --angles and --xf."
            )
        images, halves = halves[0] + halves[1], None
    elif full and not pair:
        halves = stacks.halves_beside(full)

    angles, transforms, notes = [], [], []
    texts: list[Path] = []
    for stack in files if alternate else files[:1]:
        views, listed = read_header(stack).shape[0], options.angles or angles_beside(stack)
        if listed is None:
            raise UserError(f"{stack} has no {stack.stem}.tlt beside it. Give --angles.")
        angles.append(tables.read_angles(listed))
        check_count(listed, len(angles[-1]), stack, views)
        if not options.angles and listed.suffix.lower() == ".rawtlt":
            notes.append(f"The angles are the unrefined ones of {listed.name}.")
        xf = options.xf or (None if stack.suffix.lower() == ".ali" else _beside(stack, [".xf"]))
        if xf:
            transforms.append(tables.read_transforms(xf))
            check_count(xf, len(transforms[-1]), stack, views)
        if not options.xf:
            notes.append(
                f"{stack.name} is " + (f"aligned by {xf.name}." if xf else "taken as aligned.")
            )
        texts += filter(None, [listed, xf])
    if split == "pixels":
        notes.append("These halves are binned by 2 already, and --thickness is in their pixels.")
    if 0 < len(transforms) < len(angles):
        raise UserError(f"Only one of {files[0]} and {files[1]} has an .xf file beside it.")
    settings, alignment = stacks.plain_settings(
        images or stacks.stack_of(files[0]),
        np.concatenate(angles),
        np.concatenate(transforms) if transforms else None,
        options.bin or 1,
    )
    series = TiltSeries(name, files[0], images, settings, alignment, halves, texts=tuple(texts))
    return replace(series, notes=tuple(notes), earlier_split=split)


def _overruled(series: TiltSeries, options: GeometryOptions) -> TiltSeries:
    settings, views = series.reconstruction, len(series.reconstruction.angles_deg)
    version = options.imod_version
    is_binned = series.alignment is None and settings.image_binned > 1
    if is_binned and (options.pixel_size_angstrom or options.bin):
        raise UserError(
            f"{series.source} has only its binned, aligned stack. Leave out --bin and "
            "--pixel-size-angstrom, which are for the raw one."
        )
    settings = replace(
        settings,
        local=None if options.global_only else settings.local,
        thickness=options.thickness or settings.thickness,
        excluded=settings.excluded | tables.view_list(options.exclude, views, "--exclude"),
        imod_version=settings.imod_version if version == "auto" else int(version),
    )
    size = options.pixel_size_angstrom or series.pixel_size_angstrom
    return replace(series, reconstruction=settings, pixel_size_angstrom=size)


def _named_apart(found: list[TiltSeries]) -> list[TiltSeries]:
    """Put their folders' names before the names of series that have the same one."""
    counts = Counter(series.name.casefold() for series in found)
    named = [
        replace(series, name=f"{series.source.parent.name}_{series.name}")
        if counts[series.name.casefold()] > 1
        else series
        for series in found
    ]
    sources: dict[str, Path] = {}
    for series in named:
        if series.name.casefold() in sources:
            raise UserError(
                f"{sources[series.name.casefold()]} and {series.source} would give results of the "
                "same name. Run them one by one."
            )
        sources[series.name.casefold()] = series.source
    return named
