"""Filling the missing wedge with a trained model."""

from __future__ import annotations

from typing import Any

from tomo.objects import SetOfTomograms

from emrestore.contract.errors import UserError
from emrestore_plugin.protocols.cryocare_predict import ProtEmrestoreCryocarePredict
from emrestore_plugin.protocols.imaging_input import FillsWedge


class ProtEmrestoreDewedgePredict(FillsWedge, ProtEmrestoreCryocarePredict):
    """Denoises half tomograms and fills their missing wedge, also while they are being made.

    The wedge is inferred. Use the results for viewing, picking and segmenting, never for averaging.
    """

    _label = "dewedge predict"
    _possibleOutputs = {"dewedged_tomograms": SetOfTomograms}
    output_name, ending = "dewedged_tomograms", "dewedged"

    def _define_model_params(self, form: Any) -> None:
        about = 'From "dewedge train" or "import model", at about the same voxel size and tilts.'
        self._define_model_field(form, about)
        self._define_range_params(form)

    def _method_wanted(self, model: Any) -> str:
        return "dewedge"

    def _settings(self) -> dict[str, Any]:
        if self.model.get().corrects_ctf and not self._corrects_ctf:
            raise UserError("This model corrects the CTF. Give CTF series or a defocus.")
        return super()._settings()

    def _summary(self) -> list[str]:
        count, *rest = super()._summary()
        return [count, "*The missing wedge is inferred.*", *rest]

    def _methods(self) -> list[str]:
        records = list(self.records().values())
        if not records:
            return []
        return [
            f"{len(records)} tomogram(s) were denoised from their even and odd halves, and their "
            "missing wedge was inferred by a neural network, after DeepDeWedge [Wiedemann2024], "
            f"with emrestore {records[0].version}.{self._ctf_sentence()}"
        ]
