"""`emrestore fit`: the Fourier Image Transformer. All is checked here, before torch loads."""

import dataclasses
import math
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from emrestore.bindings.imod.geometry import make_plan
from emrestore.bindings.imod.tables import read_angles
from emrestore.bindings.mrc.header import read_header
from emrestore.commands.batch import Item, fingerprint, identities, run_items
from emrestore.commands.image_files import open_inputs
from emrestore.commands.inputs import load_model, model_digest
from emrestore.commands.model_items import ModelItem, model_place, only_train
from emrestore.commands.reconstruct import check_one_file, check_plan
from emrestore.commands.series import find_series
from emrestore.contract.checks import check_angles, check_voxel_sizes, sizes_agree
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import IMAGE_ENDING, MRC_ENDING, TIFF_ENDING, stem_of
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.fit import (
    FitModelOptions,
    FitReconstructOptions,
    FitSettings,
    FitTrainOptions,
    FitUpsampleOptions,
    UpsamplingOptions,
)
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.options.tomography import GeometryOptions
from emrestore.contract.options.training import CheckOptions
from emrestore.contract.tilt_series import TiltSeries
from emrestore.contract.volumes import describe
from emrestore.io.images import Image
from emrestore.io.model_header import opened

if TYPE_CHECKING:
    from emrestore.commands.session import SessionFiles
    from emrestore.learning.model import Model

_MAX_SLICE_PIXELS, _MAX_RESULT_PIXELS = 2**21, 2**25
_SMALLEST_REFERENCE = 9
_USES = {"fit-trec": "fit train --angles", "fit-sres": "fit train --super-resolution"}


def train(options: FitTrainOptions, outcome: Outcome) -> None:
    """Train TRec for some angles, or SRes."""
    images = open_inputs(options.input, "--input", options, options.kind) if options.input else []
    for image in images:
        planes, rows, columns = image.shape
        is_sliced = image.kind == "volume" and not options.super_resolution
        if min(planes if is_sliced else rows, columns) < _SMALLEST_REFERENCE:
            raise UserError(f"{image.path} has images under {_SMALLEST_REFERENCE} pixels a side.")
    sizes = [image.pixel_size_angstrom for image in images if image.pixel_size_angstrom]
    if sizes and not sizes_agree(sizes):
        raise UserError(
            f"The references have pixels of {min(sizes):g} to {max(sizes):g} Å. Train a model for "
            "each size, or give them all one with --pixel-size-nm."
        )
    angles = read_angles(options.angles).tolist() if options.angles else []
    if options.angles and not 2 <= len(set(angles)) <= len(angles) <= 360:
        raise UserError(f"{options.angles} must hold from 2 to 360 different angles.")
    files = [*(path for image in images for path in image.paths), *filter(None, [options.angles])]
    only_train(_Training(images, angles, options), files, outcome)


class _Training(ModelItem):
    def __init__(self, images: list[Image], angles: list[float], options: FitTrainOptions) -> None:
        sources = {
            "references": [[fingerprint(one.paths), one.kind, one.bar_rows] for one in images],
            "angles": angles,
            "settings": dataclasses.asdict(options.only(FitSettings)),
            "pixel_size_nm": options.pixel_size_nm,
        }
        super().__init__(options, model_place(options.destination), sources)
        self._given = images, angles, options

    def _fit(self, start: "Model | None", files: "SessionFiles") -> tuple["Model", dict[str, Any]]:
        from emrestore.commands.fit_training import train_transformer

        return train_transformer(*self._given, files)


def reconstruct(options: FitReconstructOptions, outcome: Outcome) -> None:
    """Reconstruct each series, in the geometry that `emrestore reconstruct` gives it."""
    path, header = _model(options, "fit-trec")
    found = find_series(options.input, options.even, options.odd, options)
    output, problems, items = options.destination, Problems(), []
    is_file = check_one_file(output, len(found))
    inputs = identities([path, *(file for series in found for file in series.files)])
    settings = {"model": model_digest(path), **dataclasses.asdict(options.only(GeometryOptions))}
    for series in found:
        with problems.gather():
            _check_series(series, header, options)
        result = output if is_file else output / f"{series.name}_fit.mrc"
        sources = {"files": fingerprint(series.files), **settings}
        items.append(
            Item(series.name, result.with_suffix(".result.json"), {"full": result}, sources)
        )
        items[-1].check_place(inputs, options.overwrite, problems)
    problems.raise_any()
    model = cache(partial(load_model, path))

    def work(series: TiltSeries, item: Item) -> dict[str, Any]:
        from emrestore.commands.fit_tomograms import make_tomogram

        return make_tomogram(series, model(), options, item.outputs["full"])

    outcome.items += run_items((i, partial(work, s, i)) for s, i in zip(found, items, strict=True))


def _check_series(
    series: TiltSeries, header: dict[str, Any], options: FitReconstructOptions
) -> None:
    check_plan(series, options.bin)
    plan, settings = (
        make_plan(dataclasses.replace(series, trimming=None), options.bin),
        series.reconstruction,
    )
    planes, _, width = plan.geometry.shape
    if planes * width > _MAX_SLICE_PIXELS or min(planes, width, plan.geometry.image_shape[1]) < 2:
        raise UserError(
            f"{series.source} has slices of {planes}×{width}. FIT takes from 2 voxels a side to "
            f"{_MAX_SLICE_PIXELS:,} in all. Change --bin."
        )
    angles = settings.angles_deg[series.used] + settings.angle_offset_deg
    check_angles(angles, np.array(header["options"]["angles_deg"]), str(series.source))
    is_known = (
        series.pixel_size_angstrom or read_header(series.stacks[0][0].path).voxel_size_angstrom
    )
    _check_size(str(series.source), plan.voxel_size_angstrom if is_known else None, header, options)


def upsample(options: FitUpsampleOptions, outcome: Outcome) -> None:
    """Enlarge each image, or each plane of a stack."""
    path, header = _model(options, "fit-sres")
    images, output = open_inputs(options.input, "--input", options, "images"), options.destination
    inputs = identities([path, *(file for image in images for file in image.paths)])
    settings = [
        dataclasses.asdict(options.only(group)) for group in (UpsamplingOptions, ImageOptions)
    ]
    problems, items = Problems(), []
    is_file = bool(IMAGE_ENDING.search(output.name))
    if is_file and (
        len(images) > 1 or output.suffix.lower() not in (".mrc", ".mrcs", ".tif", ".tiff")
    ):
        raise UserError(
            f"--output {output} must be a folder, or for one input an MRC or TIFF file."
        )
    for image in images:
        if math.prod(image.shape[1:]) * options.factor**2 > _MAX_RESULT_PIXELS:
            problems.add(
                f"{image.path} is {describe(image.shape[1:])}, and would be over the limit of "
                f"{_MAX_RESULT_PIXELS:,} pixels. Crop it."
            )
        with problems.gather():
            size = image.pixel_size_angstrom
            _check_size(f"{image.path}, enlarged,", size and size / options.factor, header, options)
        ending = ".mrc" if MRC_ENDING.search(image.paths[0].name) else ".tif"
        result = output if is_file else output / f"{image.name}_upsampled{ending}"
        sources = {
            "image": fingerprint(image.paths),
            "model": model_digest(path),
            "options": settings,
        }
        record = result.with_name(f"{stem_of(result)}.result.json")
        items.append(Item(image.name, record, {"result": result}, sources))
        items[-1].check_place(inputs, options.overwrite, problems)
    problems.raise_any()
    model = cache(partial(load_model, path))

    def work(image: Image, result: Path) -> dict[str, Any]:
        from emrestore.commands.fit_images import enlarge

        return enlarge(image, model(), options, result, bool(TIFF_ENDING.search(result.name)))

    both = zip(images, items, strict=True)
    outcome.items += run_items((i, partial(work, image, i.outputs["result"])) for image, i in both)


def _model(options: FitModelOptions, method: str) -> tuple[Path, dict[str, Any]]:
    path = cast(Path, options.model)
    with opened(path, "numpy") as (_, header):
        if header["method"] != method:
            raise UserError(f"{path} is a {header['method']} model. Give one from {_USES[method]}.")
        return path, header


def _check_size(
    name: str, size: float | None, header: dict[str, Any], options: FitModelOptions
) -> None:
    checks = CheckOptions(allow_other_voxel_size=options.allow_other_voxel_size)
    check_voxel_sizes({name: size, "the model": header["voxel_size_angstrom"]}, checks)
