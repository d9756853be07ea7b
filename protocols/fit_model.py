"""What the protocols that apply a Fourier Image Transformer share."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from pyworkflow.protocol import params

from emrestore.contract.options.fit import FitModelOptions
from emrestore_plugin.conversion import path_of, read_set
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase


class AppliesFit(ProtEmrestoreBase):
    """Has a model of one `method`. The spectrum viewer shows such runs."""

    _references = ["Buchholz2021"]
    method: str

    def _define_model(self, form: Any) -> None:
        form.addParam(
            "model",
            params.PointerParam,
            pointerClass="EmrestoreModel",
            important=True,
            label="Model",
            help='From "FIT train" or "import model".',
        )
        add_options(form, FitModelOptions, leave_out=["model"])

    def _model_settings(self) -> dict[str, Any]:
        self.model.get().check_method(self.method)
        return {**read_options(self, FitModelOptions), "model": self.model.get().getFileName()}

    def _with_model(self, offer: Offer) -> Offer:
        model = Path(self.model.get().getFileName())
        work = {name: replace(one, files=[*one.files, model]) for name, one in offer.work.items()}
        return Offer(work, offer.is_open)

    def results(self) -> dict[str, Path]:
        """Give each result's file, by name."""
        output = getattr(self, self.output_name, None)
        items = {} if output is None else read_set(output).items
        return {name: path_of(item.getFileName()) for name, item in items.items()}
