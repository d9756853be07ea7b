"""Small pictures of a result, as JPEG in base 64, by their captions."""

import base64
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from emrestore.contract import plots
from emrestore.contract.image_names import IMAGE_ENDING, OUR_FIGURES
from emrestore.contract.jobs import Record
from emrestore.contract.volumes import centred
from emrestore.io.images.files import ImageFile
from emrestore.io.images.image import open_file

_FIGURE_SIDE, _SLICE_SIDE, _DETAIL_SIDE = 1000, 512, 256


def pictures_of(record: Record) -> dict[str, str]:
    """Give the item's own figures, or else its input beside its result, or else a slice."""
    paths = {role: Path(path) for role, path in record.outputs.items()}
    if own := {role: path for role, path in paths.items() if path.name.endswith(OUR_FIGURES)}:
        return {role.capitalize(): _figure(path) for role, path in own.items()}
    images = [path for path in paths.values() if IMAGE_ENDING.search(path.name)]
    if not images:
        return {}
    result, inputs = (
        open_file(images[0]),
        [*filter(os.path.isfile, record.sources.get("image", ()))],
    )
    if inputs and (source := open_file(Path(inputs[0]))).shape == result.shape:
        return {
            "Before, the middle": _jpeg(_grey(_detail(source), source)),
            "After": _jpeg(_grey(_detail(result), result)),
        }
    caption = f"Section {result.shape[0] // 2}" if result.shape[0] > 1 else "Result"
    return {caption: _jpeg(_grey(_binned(result), result))}


def curve_picture(record: Record) -> dict[str, str]:
    """Draw a model's loss curve, if it has more than a point."""
    if len(record.figures.get("curve", ())) < 2:
        return {}
    from matplotlib.figure import Figure

    figure, png = Figure(figsize=(6, 3), layout="constrained"), io.BytesIO()
    plots.plot_curve(figure.subplots(), record.figures["curve"])
    figure.savefig(png, format="png")
    return {"Loss": _figure(png)}


def _figure(png: Path | io.BytesIO) -> str:
    with PIL.Image.open(png) as opened:
        picture = opened.convert("RGB")
    picture.thumbnail((_FIGURE_SIDE, _FIGURE_SIDE), PIL.Image.Resampling.HAMMING)
    return _jpeg(picture)


def _detail(file: ImageFile) -> NDArray[Any]:
    """Cut out the middle. Shrinking the whole would hide the noise, and what became of it."""
    return file.grey(file.shape[0] // 2, *centred(file.shape[1:], (_DETAIL_SIDE,) * 2))


def _binned(file: ImageFile) -> NDArray[Any]:
    depth, height, width = file.shape
    factor = min(-(-max(height, width) // _SLICE_SIDE), height, width)
    rows, columns, bands = height // factor, width // factor, []
    for first in range(0, rows, 32):
        part = slice(first * factor, min(rows, first + 32) * factor)
        band = file.grey(depth // 2, part, slice(0, columns * factor))
        bands.append(band.reshape(-1, factor, columns, factor).mean((1, 3), dtype=np.float32))
    return np.concatenate(bands)


def _grey(values: NDArray[Any], file: ImageFile) -> PIL.Image.Image:
    values = np.nan_to_num(values.astype(np.float32))[:: 1 if file.starts_at_top else -1]
    low, high = plots.contrast_limits(values)
    levels = (values - low) * (255 / ((high - low) or 1))
    return PIL.Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def _jpeg(picture: PIL.Image.Image) -> str:
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=75)
    return base64.b64encode(jpeg.getvalue()).decode()
