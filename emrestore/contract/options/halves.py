"""The options of `halves`."""

from __future__ import annotations

from dataclasses import dataclass

from emrestore.contract.options.base import (
    DeviceOptions,
    InputOptions,
    OutputOptions,
)
from emrestore.contract.options.tomography import SplitOptions


@dataclass(frozen=True)
class HalvesOptions(DeviceOptions, SplitOptions, OutputOptions, InputOptions):
    """Make even and odd halves from movies or from tilt series."""
