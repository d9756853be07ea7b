"""The options of the commands that stand in for cryoCARE's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional

from emrestore.contract.errors import Problems
from emrestore.contract.options.base import DeviceOptions, Options, OutputOptions, option
from emrestore.contract.options.batch import ClusterOptions


@dataclass(frozen=True)
class CryocareExtractOptions(Options):
    """Check and list the training tomograms of cryoCARE's train_data_config.json."""

    conf: Optional[Path] = option(None, "Required. cryoCARE's JSON configuration.")

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.conf is None:
            problems.add("--conf is required.")


@dataclass(frozen=True)
class CryocarePredictOptions(ClusterOptions, DeviceOptions, CryocareExtractOptions):
    """Denoise as cryoCARE's predict_config.json asks."""


@dataclass(frozen=True)
class CryocareTrainOptions(CryocarePredictOptions):
    """Train as cryoCARE's train_config.json asks."""

    preset: Literal["default", "cryocare"] = option(
        "default", "default is emrestore's own network and recipe. cryocare is the published one."
    )


@dataclass(frozen=True)
class CryocareScriptsOptions(OutputOptions):
    """Write programs with the names of cryoCARE's three, for RELION's denoise job to call."""
