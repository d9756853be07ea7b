"""Restoration of electron-microscopy images. The public API loads on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emrestore.commands.api import (
        deconvolve,
        denoise,
        dewedge,
        export,
        filter,  # noqa: A004
        fit_reconstruct,
        fit_train,
        fit_upsample,
        halves,
        psf,
        reconstruct,
        score,
        segment,
        simulate,
        train,
    )
    from emrestore.commands.arrays import (
        denoise_arrays,
        dewedge_arrays,
        load_model,
        save_model,
        train_arrays,
    )
    from emrestore.commands.image_arrays import denoise_image, train_images
    from emrestore.commands.scans import deconvolve_image
    from emrestore.commands.segment_arrays import filter_image, segment_image
    from emrestore.contract.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "UserError",
    "deconvolve",
    "deconvolve_image",
    "denoise",
    "denoise_arrays",
    "denoise_image",
    "dewedge",
    "dewedge_arrays",
    "export",
    "filter",
    "filter_image",
    "fit_reconstruct",
    "fit_train",
    "fit_upsample",
    "halves",
    "load_model",
    "psf",
    "reconstruct",
    "save_model",
    "score",
    "segment",
    "segment_image",
    "simulate",
    "train",
    "train_arrays",
    "train_images",
]

_HOMES = {
    "emrestore.contract.errors": ("UserError",),
    "emrestore.commands.api": (
        "deconvolve",
        "denoise",
        "dewedge",
        "export",
        "filter",
        "fit_reconstruct",
        "fit_train",
        "fit_upsample",
        "halves",
        "psf",
        "reconstruct",
        "score",
        "segment",
        "simulate",
        "train",
    ),
    "emrestore.commands.arrays": (
        "denoise_arrays",
        "dewedge_arrays",
        "load_model",
        "save_model",
        "train_arrays",
    ),
    "emrestore.commands.image_arrays": ("denoise_image", "train_images"),
    "emrestore.commands.scans": ("deconvolve_image",),
    "emrestore.commands.segment_arrays": ("filter_image", "segment_image"),
    # Scipion's installer takes a distribution's alphabetically first package for its plugin.
    "emrestore_plugin": ("Plugin",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'emrestore' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
