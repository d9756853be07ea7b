"""`emrestore score`."""

import dataclasses
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from emrestore.commands.batch import Item, fingerprint, identities, run_items
from emrestore.commands.image_files import open_inputs
from emrestore.commands.progress import log, tell
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import match_names
from emrestore.contract.jobs import Outcome, Record
from emrestore.contract.options.batch import BatchOptions
from emrestore.contract.options.scoring import ScoreOptions
from emrestore.contract.score_plots import length_text, score_text
from emrestore.contract.volumes import Shape, describe
from emrestore.io.atomic import write_bytes
from emrestore.io.images import Image
from emrestore.quality.scores import SSIM_WINDOW, Comparison, score


def run(options: ScoreOptions, outcome: Outcome) -> None:
    """Score each input against its reference."""
    if options.labels:
        from emrestore.commands import score_labels

        return score_labels.run(options, outcome)
    problems, sides = Problems(), []
    for given, flag in ((options.input, "--input"), (options.reference, "--reference")):
        with problems.gather():
            sides.append(open_inputs(given, flag, options, options.kind))
    problems.raise_any()
    pairs = _paired(*sides)
    inputs = identities(path for side in sides for image in side for path in image.paths)
    items = [_item(*pair, options, options.output or Path()) for pair in pairs]
    for pair, item in zip(pairs, items, strict=True):
        with problems.gather():
            _common_shape(*pair)
        if options.output:
            item.check_place(inputs, options.overwrite, problems)
    problems.raise_any()
    both = list(zip(pairs, items, strict=True))
    jobs = [(item, partial(_score, *pair, options, item.outputs["plot"])) for pair, item in both]
    printed = (unsaved(pair[0].name, partial(_score, *pair, options, None)) for pair in pairs)
    for record in run_items(jobs) if options.output else printed:
        outcome.items.append(record)
        if record.status == "done":
            tell(f"{record.name}: {score_text(record.figures)}")
    scores = [record.figures for record in outcome.items if record.status == "done"]
    if len(scores) > 1 and all(one["psnr_db"] is not None for one in scores):
        psnr, ssim = (statistics.fmean(one[key] for one in scores) for key in ("psnr_db", "ssim"))
        tell(f"Mean of {len(scores)}: PSNR {psnr:.2f} dB, SSIM {ssim:.4f}")


def unsaved(name: str, work: Callable[[], dict[str, Any]]) -> Record:
    """Give the record of a score that is only printed."""
    try:
        return Record(name, "done", figures=work())
    except UserError as error:
        return Record(name, "failed", str(error))


def _paired(images: list[Image], references: list[Image]) -> list[tuple[Image, Image]]:
    if len(references) == 1:
        return [(image, references[0]) for image in images]
    names = [[one.name for one in side] for side in (images, references)]
    partners = match_names(names[0], names[1], ("--input", "--reference"))
    return [(image, references[index]) for image, index in zip(images, partners, strict=True)]


def _item(image: Image, reference: Image, options: ScoreOptions, output: Path) -> Item:
    plot = output / f"{image.name}.score.png"
    files = {"input": fingerprint(image.paths), "reference": fingerprint(reference.paths)}
    unused = {"output", "overwrite", *BatchOptions.types()}
    sources = {k: v for k, v in dataclasses.asdict(options).items() if k not in unused} | files
    return Item(image.name, plot.with_suffix(".json"), {"plot": plot}, sources)


def _common_shape(image: Image, reference: Image) -> Shape:
    """Give the shape that is compared: all but the rows that either side's data bar covers."""
    if image.shape != reference.shape and _with_bar(image) != _with_bar(reference):
        raise UserError(
            f"{image.path} is {describe(image.shape)} but its reference {reference.path} is "
            f"{describe(reference.shape)}. Only data on one grid can be compared."
        )
    shape = min(image.shape, reference.shape)
    if min(shape[1:]) < SSIM_WINDOW:
        raise UserError(f"{image.path} is under {SSIM_WINDOW} pixels a side, too small to score.")
    return shape


def _with_bar(image: Image) -> Shape:
    return image.shape[0], image.shape[1] + image.bar_rows, image.shape[2]


def _score(
    image: Image, reference: Image, options: ScoreOptions, plot: Path | None
) -> dict[str, Any]:
    names = str(image.path), str(reference.path)
    pair = Comparison(image, reference, _common_shape(image, reference), names)
    data_range = options.data_range or (255.0 if reference.files[0].has_8_bits else None)
    figures = score(pair, image.kind == "volume", data_range, options.match_intensity)
    sizes = [size for side in (reference, image) if (size := side.pixel_size_angstrom)]
    if sizes and not np.isclose(sizes[0], sizes[-1], rtol=0.01):
        texts = [length_text(size) for size in sizes]
        log.warning("%s has pixels of %s, but %s has %s.", names[1], texts[0], names[0], texts[1])
    figures |= {"pixel_size_angstrom": next(iter(sizes), None), "shape": pair.shape}
    if plot:
        from emrestore.quality.score_report import score_png

        origin = "upper" if image.files[0].starts_at_top else "lower"
        write_bytes(plot, score_png(image.name, pair, figures, origin))
    return figures
