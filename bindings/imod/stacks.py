"""Tilt series as stacks with files beside them: halves, angles and transforms."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.imod.geometry import aligned_shape
from emrestore.bindings.imod.tables import IDENTITY, check_views
from emrestore.bindings.mrc.header import read_header
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import Layout, writing
from emrestore.contract.errors import UserError
from emrestore.contract.tilt_series import (
    Alignment,
    Reconstruction,
    Section,
    Stack,
    TiltSeries,
    earlier_split,
)
from emrestore.contract.volumes import describe, whole

MAX_IMAGE_PIXELS = 2**27
STACK_ENDINGS = (".mrc", ".st", ".mrcs", ".ali")
SAME_EXPOSURE = 0.6
# In pure noise, a half correlates at 0.71 with the whole, and less if only one is dose-weighted.
_HALF_OF_EXPOSURE = 0.45
_THUMBNAIL_SIDE, _VIEWS_COMPARED = 48, 5
_HALF_NAME = re.compile(r"(?i)(.*)_(?:even|evn|odd)([ab]?)")


def stack_of(path: Path, as_stored: bool = False) -> Stack:
    """List a file's images."""
    views = read_header(path).shape[0]
    check_views(path, views)
    return tuple(Section(path, number, as_stored) for number in range(views))


def beside(path: Path, stems: Sequence[str], endings: Sequence[str]) -> Path | None:
    """Find the first file of these names in a file's folder, in any letter case."""
    files = {file.name.lower(): file for file in path.parent.iterdir() if file.is_file()}
    names = (f"{stem}{ending}".lower() for stem in stems for ending in endings)
    return next((files[name] for name in names if name in files), None)


def whole_stem(path: Path) -> str:
    """Give the name of the stack that a file is, or is a half of."""
    half = _HALF_NAME.fullmatch(path.stem)
    return half[1] + half[2] if half else path.stem


def halves_beside(stack: Path, as_stored: bool = False) -> tuple[Stack, Stack] | None:
    """Find a stack's even and odd frames, under IMOD's or AreTomo's names."""
    stem, found = stack.stem, []
    # An aligned TS.ali is not the stack that TS_even.mrc is a half of.
    endings = (".ali",) if stack.suffix.lower() == ".ali" else STACK_ENDINGS[:3]
    for marks in (("_even", "_evn"), ("_odd",)):
        stems = [stem + mark for mark in marks]
        # Of two axes, the letter stays last.
        stems += [stem[:-1] + mark + stem[-1] for mark in marks if stem[-1:] in ("a", "b")]
        found.append(beside(stack, stems, endings))
    # A split of this very stack is not its frames.
    split = earlier_split(read_header(stack).labels)
    even, odd = (f if f and earlier_split(read_header(f).labels) == split else None for f in found)
    if even and odd:
        return stack_of(even, as_stored), stack_of(odd, as_stored)
    if even or odd:
        raise UserError(f"{even or odd} lies beside {stack}, but its other half does not.")
    return None


def plain_settings(
    stack: Stack,
    angles_deg: NDArray[np.float64],
    transforms: NDArray[np.float64] | None,
    binning: int,
) -> tuple[Reconstruction, Alignment | None]:
    """Give eTomo's usual settings, with the tilt axis through the images' centre."""
    settings = Reconstruction(angles_deg, image_binned=binning)
    if transforms is None and binning == 1:
        return settings, None
    if transforms is None:
        transforms = np.array([IDENTITY] * len(stack))
    shape = aligned_shape(read_header(stack[0].path).shape[1:], transforms, binning)
    return settings, Alignment(transforms, binning, shape=shape)


def write_stack(path: Path, parts: Sequence[Stack], pixel_size_angstrom: float | None) -> None:
    """Write the sum of some stacks as one file, with the rows and values that IMOD gets."""
    volumes = {file: MrcVolume(file) for file in {one.path for part in parts for one in part}}
    header = volumes[parts[0][0].path].header
    types = {np.dtype(np.uint8) if v.dtype.itemsize == 1 else v.dtype for v in volumes.values()}
    if other := next((v for v in volumes.values() if v.shape[1:] != header.shape[1:]), None):
        raise UserError(f"The images of {parts[0][0].path} and {other.path} differ in size.")
    # IMOD 4 reads no half-precision files.
    keeps_type = len(parts) == len(types) == 1 and next(iter(types)).kind != "f"
    layout = Layout.new(
        (len(parts[0]), *header.shape[1:]),
        pixel_size_angstrom or header.voxel_size_angstrom,
        header.labels,
        dtype=types.pop() if keeps_type else np.float32,
        imod_origin=header.imod_origin,
        is_stack=True,
    )
    with writing(path, layout) as write:
        for index, sections in enumerate(zip(*parts)):
            images = [volumes[one.path].imod_image(one.number, one.as_stored) for one in sections]
            image = np.sum(images, axis=0, dtype=layout.dtype)
            write((slice(index, index + 1), *whole(image.shape)), image[None])


def likeness(first: Sequence[Section], second: Sequence[Section]) -> NDArray[np.float64]:
    """Correlate each image with each other at low resolution, whatever their binning.

    Two sums of the same exposure are above `SAME_EXPOSURE`, since even their noise agrees.
    """
    sections = [*first, *second]
    volumes = {path: MrcVolume(path) for path in {section.path for section in sections}}
    side = max(2, min(_THUMBNAIL_SIDE, *(min(v.shape[1:]) // 2 for v in volumes.values())))
    vectors = []
    for path, number, as_stored in sections:
        image = volumes[path].imod_image(number, as_stored)
        for _ in range(2):
            edges = np.linspace(0, len(image), side + 1).round().astype(int)
            sums = np.add.reduceat(image, edges[:-1].clip(max=len(image) - 1), dtype=np.float32)
            image = (sums / np.maximum(np.diff(edges), 1)[:, None]).T
        # Differences leave out the shading that all views share.
        detail = np.nan_to_num(np.diff(np.diff(image, axis=0), axis=1)).ravel().astype(np.float64)
        vectors.append(detail / max(float(np.linalg.norm(detail)), 1e-30))
    return np.array(vectors[: len(first)]) @ np.array(vectors[len(first) :]).T


def check_halves_belong(series: TiltSeries) -> None:
    """Refuse even and odd frames that are not those of the full stack, view by view."""
    sample = series.used[:: -(-len(series.used) // _VIEWS_COMPARED)]
    for half in series.halves if series.halves and series.full else ():
        alike = likeness([series.full[view] for view in sample], [half[view] for view in sample])
        if np.median(alike.diagonal()) < _HALF_OF_EXPOSURE:
            raise UserError(
                f"{half[0].path} does not show the views of {series.full[0].path}, in the same "
                "order and orientation. Make the halves again, or move them away."
            )


def check_images(series: TiltSeries) -> None:
    """Refuse stacks that do not match, and a series with too few views."""
    first, *others = series.stacks
    for stack in others:
        if len(stack) != len(first):
            raise UserError(
                f"{first[0].path} has {len(first)} images but {stack[0].path} has {len(stack)}."
            )
    if series.halves and series.halves[0][0].path.samefile(series.halves[1][0].path):
        raise UserError(f"{series.halves[0][0].path} is given as both the even and the odd half.")
    sections = [section for stack in series.stacks for section in stack]
    shapes = {path: read_header(path).shape for path in {section.path for section in sections}}
    size = shapes[first[0].path][1:]
    for path, number, _ in sections:
        if shapes[path][1:] != size:
            raise UserError(
                f"{first[0].path} has images of {describe(size)} but {path} has "
                f"{describe(shapes[path][1:])}."
            )
        if not 0 <= number < shapes[path][0]:
            raise UserError(f"{series.source} asks for image {number + 1}, which {path} lacks.")
    aligned = (series.alignment and series.alignment.shape) or size
    if max(size[0] * size[1], aligned[0] * aligned[1]) > MAX_IMAGE_PIXELS:
        raise UserError(
            f"The images of {series.source} are over the limit of {MAX_IMAGE_PIXELS:,} pixels."
        )
    if len(set(series.reconstruction.angles_deg[series.used])) < 2:
        raise UserError(f"{series.source} has fewer than two tilt angles that are not excluded.")
