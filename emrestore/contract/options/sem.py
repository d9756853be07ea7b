"""The options of `psf` and `deconvolve`."""

from __future__ import annotations

from dataclasses import dataclass

from emrestore.contract.options.base import (
    DeviceOptions,
    InputOptions,
    OutputOptions,
)


@dataclass(frozen=True)
class PsfOptions(OutputOptions, InputOptions):
    """Measure the blur and the noise of SEM images."""


@dataclass(frozen=True)
class DeconvolveOptions(DeviceOptions, OutputOptions, InputOptions):
    """Remove the blur and the noise of SEM images."""
