"""Opening the images that a command is given, and placing and writing their results."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.commands.batch import Item, fingerprint
from emrestore.commands.kinds import kind_of
from emrestore.commands.progress import log
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import (
    IMAGE_ENDING,
    MRC_ENDING,
    TIFF_ENDING,
    ending_of,
    find_images,
    stem_of,
    unique_names,
)
from emrestore.contract.options.images import ImageOptions, ImageResultOptions
from emrestore.contract.volumes import Box
from emrestore.io.images import Image
from emrestore.io.images.files import ImageFile, MrcFile
from emrestore.io.images.image import open_file
from emrestore.io.images.png import PngFile

# Rounding adds an error of 0.29 levels, which matters to a result with less contrast than this.
_LEAST_INTEGER_SPREAD = 2.0


def open_inputs(
    inputs: Sequence[Path], flag: str, options: ImageOptions, kind: str = "auto"
) -> list[Image]:
    """Open files, folders and patterns in natural order, and report all their problems.

    Each file is one image. For the kind "volume", the 2D files of a folder are one together.
    """
    problems = Problems()
    groups: dict[Path, list[ImageFile]] = defaultdict(list)
    for path in find_images(inputs, flag, problems):
        with problems.gather():
            file = open_file(path)
            groups[path.parent if kind == "volume" and file.shape[0] == 1 else path].append(file)
    problems.raise_any()
    # A folder's name has no extension to lose.
    named = [
        files[0].path if len(files) == 1 else place.with_name(f"{place.name or 'slices'}.tif")
        for place, files in groups.items()
    ]
    images = []
    for files, name in zip(groups.values(), unique_names(named)):
        with problems.gather():
            images.append(image := Image(files, name, options))
            first = files[0]
            is_stack = not isinstance(first, MrcFile) or first.volume.header.is_stack
            image.kind = kind_of(image.path, image.shape[0], is_stack, kind)
            if image.kind == "volume" and not first.has_one_axis:
                raise UserError(
                    f"{image.path} has channels or time points as well as slices. Split it, or "
                    "take its planes one by one with --kind images."
                )
    problems.raise_any()
    if options.data_bar_rows is None:
        _tell_of_bars(images)
    return images


def _tell_of_bars(images: Sequence[Image]) -> None:
    for rows, count in Counter(image.bar_rows for image in images if image.bar_rows).items():
        first = next(image.path for image in images if image.bar_rows == rows)
        which = f"{first} and {count - 1} more" if count > 1 else first
        log.info(
            "Taking the last %d rows of %s as a data bar. --data-bar-rows says otherwise.",
            rows,
            which,
        )


def result_item(
    image: Image,
    tag: str,
    output: Path,
    sources: dict[str, Any],
    options: ImageResultOptions,
    only: bool,
) -> Item:
    """Describe an image's result, `NAME_tag` in its own format. `only` means no other input."""
    endings = [_result_ending(file, options) for file in image.files]
    main = output / f"{image.name}_{tag}{endings[0]}"
    if IMAGE_ENDING.search(output.name):
        if not only or len(image.files) > 1:
            raise UserError(f"--output {output} is one file, but there are more. Give a folder.")
        if _format(output) != _format(main) or output.suffix.lower() in (".gz", ".bz2"):
            raise UserError(
                f"--output {output} has another format than the result of {image.path}. Give a "
                f"folder, or a name that ends in {endings[0]}."
            )
        main = output
    paths = [main]
    if len(image.files) > 1:
        folder = main.with_name(stem_of(main))
        paths = [folder / (stem_of(path) + end) for path, end in zip(image.paths, endings)]
    own = dataclasses.asdict(options.only(ImageResultOptions))
    return Item(
        image.name,
        main.with_name(f"{stem_of(main)}.result.json"),
        dict(zip(_roles(image), paths, strict=True)),
        {"image": fingerprint(image.paths), "kind": image.kind, **own, **sources},
    )


def write_result(
    item: Item,
    pieces: Iterable[tuple[Box, NDArray[Any]]],
    image: Image,
    options: ImageResultOptions,
    label: str,
) -> None:
    """Write the boxes that cover `image.shape` where `result_item` placed them."""
    dtype, spreads = _result_type(image.files[0], options), [0.0]

    def watched() -> Iterable[tuple[Box, NDArray[Any]]]:
        for box, values in pieces:
            if dtype.kind != "f" and max(spreads) < _LEAST_INTEGER_SPREAD:
                spreads.append(float(values[:, ::4, ::4].std()))
            yield box, values

    image.write([item.outputs[role] for role in _roles(image)], watched(), dtype, label)
    if 0.01 < max(spreads) < _LEAST_INTEGER_SPREAD:
        log.warning(
            "The result of %s spans few grey levels, so rounding it to %s loses detail. "
            "--result-type float32 keeps it.",
            image.path,
            dtype,
        )


def _roles(image: Image) -> list[str]:
    return ["result", *(f"slice {index}" for index in range(2, len(image.files) + 1))]


def _result_type(file: ImageFile, options: ImageResultOptions) -> np.dtype[Any]:
    is_float = options.result_type == "float32" or (
        options.result_type == "auto" and isinstance(file, MrcFile)
    )
    return np.dtype(np.float32) if is_float else file.dtype


def _result_ending(file: ImageFile, options: ImageResultOptions) -> str:
    ending = ending_of(file.path)
    if isinstance(file, MrcFile):
        return "." + ending.split(".")[1]
    if isinstance(file, PngFile) and _result_type(file, options) == file.dtype:
        return ".png"
    return ending if TIFF_ENDING.search(ending) else ".tif"


def _format(path: Path) -> tuple[bool, bool]:
    return bool(MRC_ENDING.search(path.name)), bool(TIFF_ENDING.search(path.name))
