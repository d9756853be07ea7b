"""Opening masks and files of positions, pairing them with images, and writing masks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.imod_models import ModelPositions, read_model
from emrestore.bindings.mrc.writing import Layout
from emrestore.bindings.particles import StarPositions, read_star
from emrestore.commands.image_files import open_inputs
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import IMAGE_ENDING, find_images, find_partners, no_partner
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.options.segmentation import LabelOptions
from emrestore.contract.positions import LABELS_ENDING, POSITIONS_ENDING, Grid, Positions
from emrestore.contract.volumes import Box, Shape, Volume
from emrestore.io.atomic import replacing
from emrestore.io.images import Image
from emrestore.io.images.files import MrcFile
from emrestore.io.images.tiff_writing import Form, write_strips
from emrestore.io.volumes import new_mrc
from emrestore.learning.labels import Mask
from emrestore.quality.components import blocks

_DEFLATE = 8

Labels = Image | StarPositions | ModelPositions


def open_labels(given: Sequence[Path], flag: str, options: ImageOptions, kind: str) -> list[Labels]:
    """Open masks, or files of positions. A STAR file may hold those of many images."""
    problems, found = Problems(), list[Labels]()
    paths = find_images(given, flag, problems, LABELS_ENDING)
    masks = [path for path in paths if not POSITIONS_ENDING.search(path.name)]
    for path in paths:
        with problems.gather():
            if path.suffix.lower() == ".star":
                found += read_star(path)
            elif path not in masks:
                found.append(read_model(path))
            elif not IMAGE_ENDING.search(path.name):
                raise UserError(f"{path} is not a mask, a STAR file or an IMOD model (.mod).")
    problems.raise_any()
    whole = ImageOptions(pixel_size_nm=options.pixel_size_nm, data_bar_rows=0)
    return found + (open_inputs(masks, flag, whole, kind) if masks else [])


def paths_of(labels: Labels) -> list[Path]:
    """Give the files behind some labels."""
    return labels.paths if isinstance(labels, Image) else [labels.path]


def pair_labels(labels: Sequence[Labels], names: Sequence[str]) -> list[Labels | None]:
    """Give each input its labels, by name. A STAR file may also name images that are not there."""
    problems, paired = Problems(), list[Labels | None]([None] * len(names))
    partners = find_partners([one.name for one in labels], names)
    stated = [one.stated_name if isinstance(one, StarPositions) else one.name for one in labels]
    partners = [b if a is None else a for a, b in zip(partners, find_partners(stated, names))]
    used = {one.path for one, index in zip(labels, partners) if index is not None}
    for one, index in zip(labels, partners):
        if index is None:
            if one.path not in used:
                problems.add(no_partner(one.name, ("--labels", "--input")))
        elif other := paired[index]:
            problems.add(f"{other.path} and {one.path} both label {names[index]}. Join them.")
        else:
            paired[index] = one
    if len(problems.messages) > 4:
        problems.messages[3:] = [f"{len(problems.messages) - 3} more have no partner."]
    problems.raise_any()
    return paired


def grid_of(image: Image) -> Grid:
    """Describe an image for files of positions."""
    file = image.files[0]
    grid = Grid((image.shape[0], *file.shape[1:]), image.pixel_size_angstrom, None, True)
    if not isinstance(file, MrcFile):
        return grid
    header = file.volume.header
    fields = header.fields
    cells = zip(fields.cella.item(), (fields.mx, fields.my, fields.mz))
    scale = [length / int(count) if length > 0 and count > 0 else 1 for length, count in cells]
    frame = scale, header.imod_origin, header.imod_angles[3:]
    return replace(grid, imod_frame=frame, imod_flips_rows=header.imod_flips_rows)


def positions_of(
    labels: StarPositions | ModelPositions, grid: Grid | None, options: LabelOptions
) -> Positions:
    """Place positions on a grid, with the radius that the user gave."""
    found = labels.on(grid, options.positions_pixel_angstrom)
    return replace(found, radii=np.full(len(found), options.radius)) if options.radius else found


def mask_of(labels: Image, image: Image | None = None) -> Mask:
    """Read an image as labels. Rows that lie on another image's data bar are left out."""
    has_bar = image is not None and labels.shape == grid_of(image).shape
    return Mask(_Numbers(labels, image.shape if image and has_bar else None), str(labels.path))


class _Numbers:
    """The numbers that a file stores, whatever colours its palette gives them."""

    def __init__(self, image: Image, shape: Shape | None) -> None:
        self._image, self.shape, file = image, shape or image.shape, image.files[0]
        # IMOD stores its bytes 128 lower than it shows them.
        is_signed = isinstance(file, MrcFile) and file.dtype == np.int8
        self._is_lowered = is_signed and file.stored(0, slice(0, 1)).min() < -64

    def __getitem__(self, box: Box) -> NDArray[Any]:
        files, planes = self._image.files, []
        for z in range(box[0].start, box[0].stop):
            file, index = (files[0], z) if len(files) == 1 else (files[z], 0)
            samples = file.stored(index, *box[1:])
            if samples.shape[-1] > 2 and file.tones.coloured(samples).any():
                raise UserError(f"{file.path} is in colour. Save the labels as numbers.")
            planes.append(samples[..., 0])
        values = np.stack(planes)
        return values.view(np.uint8) ^ np.uint8(128) if self._is_lowered else values


def mask_ending(image: Image) -> str:
    """Give the extension of an image's mask."""
    return ".mrc" if isinstance(image.files[0], MrcFile) else ".tif"


def write_mask(path: Path, mask: Volume, image: Image, label: str) -> None:
    """Write a mask that overlays an image, with 0 on its data bar."""
    file, shape = image.files[0], grid_of(image).shape

    def read(box: Box) -> NDArray[np.uint8]:
        values = mask[box]
        return np.pad(values, ((0, 0), (0, box[1].stop - box[1].start - values.shape[1]), (0, 0)))

    if not isinstance(file, MrcFile):
        sides = shape[shape[0] == 1 :]
        form = Form(sides, "ZYX"[-len(sides) :], np.dtype(np.uint8), compression=_DEFLATE)
        strips = (read((slice(z, z + 1), rows)) for z in range(shape[0]) for rows in form.strips)
        with replacing(path) as temporary:
            write_strips(temporary, form.calibrated(image.pixel_size_angstrom), strips, label)
        return
    # Programs disagree on the sign of MRC's bytes, so the numbers get 16 bits.
    is_stack = file.volume.header.is_stack
    layout = Layout.like(file.volume, label, dtype=np.int16, is_stack=is_stack)
    if len(image.files) > 1:
        layout = Layout.new(shape, image.pixel_size_angstrom, [label], dtype=np.int16)
    with new_mrc(path, layout) as write:
        for box in blocks(shape, 3):
            write(box, read(box).astype(np.int16))
