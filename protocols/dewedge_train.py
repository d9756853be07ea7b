"""Training a model that fills the missing wedge."""

from __future__ import annotations

from typing import Any

from emrestore.contract.options.training import TrainingOptions
from emrestore_plugin.forms import add_options
from emrestore_plugin.protocols.cryocare_train import ProtEmrestoreCryocareTrain
from emrestore_plugin.protocols.imaging_input import FillsWedge


class ProtEmrestoreDewedgeTrain(FillsWedge, ProtEmrestoreCryocareTrain):
    """Trains a model that denoises tomograms and fills their missing wedge, from their halves.

    It may start from a model of "cryoCARE train". A stopped run goes on with Continue.
    """

    _label = "dewedge train"

    def _define_method_params(self, form: Any) -> None:
        self._define_range_params(form)
        add_options(form, TrainingOptions, leave_out=["preset"])

    def _define_compute_params(self, form: Any) -> None:
        self._define_ctf_params(form, leave_out=("deconvolution_strength", "snr_falloff"))
        super()._define_compute_params(form)

    def _method_wanted(self, model: Any) -> str:
        return "dewedge" if model.method == "dewedge" else "cryocare"

    def _settings(self) -> dict[str, Any]:
        values = {**super()._settings(), **self._imaging_settings()}
        return {**values, "stage": "model", "fine_tune": values["model"] is not None}

    def _summary(self) -> list[str]:
        lines, figures = super()._summary(), self.figures()
        if figures:
            lines[1] = f"{figures['summary']}."
        return lines

    def _methods(self) -> list[str]:
        figures = self.figures()
        if not figures:
            return []
        through = ", through their CTF" * figures["wedge"]["corrects_ctf"]
        if figures["options"].get("from_scratch") is False:
            through += ", from denoising weights pretrained on simulated cells"
        return [
            "A model was trained to denoise and to fill the missing wedge on the even and odd "
            f"halves of {figures['tomograms']} tomogram(s) at {figures['voxel_size_angstrom']:g} Å "
            f"per voxel{through}, after DeepDeWedge [Wiedemann2024], with emrestore "
            f"{figures['version']} ({figures['steps']} steps)."
        ]
