"""Noise2Void training."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from emrestore.contract.options.training import MaskingOptions
from emrestore_plugin.forms import add_options, checked_options
from emrestore_plugin.protocols.base import Offer
from emrestore_plugin.protocols.training_base import Example, TrainsOnImages


class ProtEmrestoreNoise2voidTrain(TrainsOnImages):
    """Trains a denoiser on single noisy images or volumes, with no pairs and no ground truth.

    It measures the noise and shapes its blind spot to cover it. Where there are two halves or a
    slow scan, cryoCARE and CARE do better.
    """

    _label = "Noise2Void train"
    _references = ["Krull2019"]

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        self._define_images(form)
        self._define_in_3d(form)
        self._define_training(form, leave_out=["trust_halves"])
        add_options(form, MaskingOptions)
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        values = checked_options(self, MaskingOptions)
        return {
            **super()._settings(),
            **values,
            "method": "noise2void",
            "kind": self._chosen_kind(),
        }

    def _examples(self) -> Offer:
        offer = self._offer_images()
        work = {n: replace(w, detail=Example({"input": w.files})) for n, w in offer.work.items()}
        return Offer(work, offer.is_open)
