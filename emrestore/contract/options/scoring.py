"""The options of `score`."""

from __future__ import annotations

from dataclasses import dataclass

from emrestore.contract.options.base import (
    InputOptions,
    OutputOptions,
)


@dataclass(frozen=True)
class ScoreOptions(OutputOptions, InputOptions):
    """Compare images or volumes with a reference."""
