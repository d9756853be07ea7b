"""Tomograms from a Fourier Image Transformer."""

from __future__ import annotations

from typing import Any

from emrestore_plugin.protocols.base import Offer, shortened
from emrestore_plugin.protocols.fit_model import AppliesFit
from emrestore_plugin.protocols.reconstructing import ReconstructsSeries

_WARNING = "What no view measured is inferred. Do not average subtomograms from these."


class ProtEmrestoreFitReconstruct(AppliesFit, ReconstructsSeries):
    """Reconstructs tomograms with a Fourier Image Transformer, in back-projection's geometry.

    What lies between the views and in the missing wedge is inferred from the model's references.
    """

    _label = "FIT reconstruct"
    command, method = "fit reconstruct", "fit-trec"

    def _defineParams(self, form: Any) -> None:
        self._define_series_params(form)
        self._define_model(form)
        self._define_tomogram_params(form)
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **self._model_settings()}

    def _offer(self) -> Offer:
        return self._with_model(super()._offer())

    def _summary(self) -> list[str]:
        records = self.records()
        notes = [f"{i}: {note}" for i, one in records.items() for note in one.figures["notes"]]
        return [
            f"{len(records)} tomogram(s).",
            _WARNING,
            *shortened(notes),
            *self._failure_summary(),
        ]

    def _methods(self) -> list[str]:
        return [
            f"Tomograms were reconstructed with a Fourier Image Transformer [Buchholz2021] in "
            f"emrestore {record.version}, which infers the unmeasured frequencies."
            for record in list(self.records().values())[:1]
        ]
