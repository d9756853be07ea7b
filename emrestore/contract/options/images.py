"""The options of every command that reads or writes images."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Optional

from emrestore.contract.options.base import InputOptions, Options, OutputOptions, option


@dataclass(frozen=True)
class ImageOptions(Options):
    """What an image's file may not say."""

    pixel_size_nm: Optional[float] = option(
        None,
        "The images' pixel size. By default it is read from each file.",
        within=(1e-3, 1e6),
        unit="nm",
        label="Pixel size",
    )
    data_bar_rows: Optional[int] = option(
        None,
        "Height of the data bar at the bottom of each image, which is left as it is. 0 means "
        "none. By default it is read from the vendor's tags, or found in the image.",
        within=(0, 2**16),
        unit="rows",
        advanced=True,
        label="Data bar",
    )


@dataclass(frozen=True)
class ImageResultOptions(ImageOptions):
    """How restored images are stored."""

    result_type: Literal["auto", "same", "float32"] = option(
        "auto",
        "same is the input's type, rounded and clipped. float32 makes a TIFF of a PNG. auto is "
        "float32 for MRC, and same for TIFF and PNG.",
        advanced=True,
    )


@dataclass(frozen=True)
class ConvertOptions(ImageOptions, OutputOptions, InputOptions):
    """Rewrite images as MRC files, for Scipion."""
