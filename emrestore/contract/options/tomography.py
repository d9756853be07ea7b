"""The options of `reconstruct` and `export`."""

from __future__ import annotations

from dataclasses import dataclass

from emrestore.contract.options.base import (
    Options,
)


@dataclass(frozen=True)
class SplitOptions(Options):
    """How a tilt series without frames is cut in two."""
