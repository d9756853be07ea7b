"""What the protocols that apply a Fourier Image Transformer share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from emrestore.contract.options.fit import FitModelOptions
from emrestore_plugin.conversion import path_of
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase


class AppliesFit(ProtEmrestoreBase):
    """Has a model of one `method`. The spectrum viewer shows such runs."""

    _references = ["Buchholz2021"]
    method: str

    def _define_model(self, form: Any) -> None:
        self._define_model_field(form, 'From "FIT train" or "import model".')
        add_options(form, FitModelOptions, leave_out=["model"])

    def _model_settings(self) -> dict[str, Any]:
        self.model.get().check_method(self.method)
        return {**read_options(self, FitModelOptions), "model": self.model.get().getFileName()}

    def _with_model(self, offer: Offer) -> Offer:
        return offer.also_reading(self.model.get().getFileName())

    def results(self) -> dict[str, Path]:
        """Give each result's file, by name."""
        return {name: path_of(item.getFileName()) for name, item in self._published().items()}
