"""Finding each tomogram's tilt range and CTF."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

from emrestore.bindings.imod import stacks, tables
from emrestore.bindings.imod.defocus import read_defocus
from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.imaging import Ctf, Imaging, TiltRange, checked_range
from emrestore.contract.options.denoising import DewedgeOptions, RestoringOptions
from emrestore.contract.options.wedge import CtfOptions
from emrestore.contract.pairing import PairPaths

_RECONSTRUCTED = re.compile(r"(_full)?[_.](rec|vol)$", re.IGNORECASE)


def check_defocus_file(options: CtfOptions) -> None:
    """Refuse, before any work, a file that is absent or not a defocus file."""
    if options.defocus_file and not options.defocus_file.is_dir():
        read_defocus(options.defocus_file)


def with_ctfs(pairs: Sequence[PairPaths], options: RestoringOptions) -> list[PairPaths]:
    """Give each pair its CTF, if that is to be corrected."""
    given, problems, found = options.defocus_file, Problems(), []
    if not options.has_defocus:
        return list(pairs)
    if given and not given.is_dir() and len(pairs) > 1:
        raise UserError(
            f"{given} is the defocus of one tilt series, but there are {len(pairs)} tomograms. "
            "Give a folder with a NAME.defocus for each."
        )
    for pair in pairs:
        with problems.gather():
            file = _own_file(pair, given, [".defocus"]) if given and given.is_dir() else given
            if given and file is None:
                raise UserError(f"{given} has no {pair.name}.defocus.")
            size = options.voxel_size_angstrom or read_header(pair.even).voxel_size_angstrom
            ctf = ctf_of(options, file, size, str(pair.even))
            found.append(replace(pair, imaging=replace(pair.imaging, ctf=ctf)))
    problems.raise_any()
    return found


def ctf_of(options: CtfOptions, file: Path | None, voxel_size: float | None, name: str) -> Ctf:
    """Put a tomogram's CTF together from the options, and from its defocus file if it has one."""
    if not voxel_size:
        raise UserError(
            f"{name} has no voxel size, which the CTF needs. Give --voxel-size-angstrom."
        )
    values = {field.name: getattr(options, field.name) for field in fields(Ctf)[1:]}
    if file:
        values |= {k: v for k, v in read_defocus(file)._asdict().items() if v is not None}
    return Ctf(voxel_size, **values)


def with_ranges(
    pairs: Sequence[PairPaths], options: DewedgeOptions, of_series: Mapping[str, Imaging]
) -> list[PairPaths]:
    """Give each pair its tilt range: the option's, its tilt series', or that of its angles."""
    problems, found = Problems(), []
    for pair in pairs:
        with problems.gather():
            imaging = of_series.get(pair.name) or Imaging(
                options.tilt_range or _listed_range(pair, options)
            )
            is_trusted = imaging.is_trusted or options.trust_tilt_range
            found.append(replace(pair, imaging=replace(imaging, is_trusted=is_trusted)))
    problems.raise_any()
    return found


def angles_of(pair: PairPaths, options: DewedgeOptions) -> Path | None:
    """Find the angles that go with two halves."""
    if options.angles and not options.angles.is_dir():
        return options.angles
    return _own_file(pair, options.angles or pair.even.parent, [".tlt", ".rawtlt"])


def _listed_range(pair: PairPaths, options: DewedgeOptions) -> TiltRange:
    file = angles_of(pair, options)
    if file is None:
        raise UserError(
            f"{options.angles or pair.even.parent} has no {pair.name}.tlt, so the tilt range of "
            f"{pair.even} is unknown. Give --tilt-range MIN MAX, or --angles."
        )
    angles = tables.read_angles(file)
    return checked_range(min(angles), max(angles), str(file))


def _own_file(pair: PairPaths, folder: Path, endings: Sequence[str]) -> Path | None:
    return stacks.beside(
        folder / pair.name, [pair.name, _RECONSTRUCTED.sub("", pair.name)], endings
    )
