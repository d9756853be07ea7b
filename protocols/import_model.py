"""Import of a trained model."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from pyworkflow.protocol import params

from emrestore.contract.errors import UserError
from emrestore.contract.options.base import ARCHIVE_ENDINGS
from emrestore.contract.options.training import CheckOptions
from emrestore_plugin.engine import run_engine
from emrestore_plugin.objects import EmrestoreModel
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase, Work

FROM_FILE, FROM_RUN = range(2)


class ProtEmrestoreImportModel(ProtEmrestoreBase):
    """Copies a model into the project: emrestore's .safetensors, or cryoCARE's .tar.gz.

    It needs neither TensorFlow nor the model's training data.
    """

    _label = "import model"
    _possibleOutputs = {"model": EmrestoreModel}
    output_name = "model"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        form.addParam(
            "model_from",
            params.EnumParam,
            choices=["a file", "a scipion-em-cryocare run"],
            default=FROM_FILE,
            display=params.EnumParam.DISPLAY_HLIST,
            label="Model from",
            help="Choosing a run of this project needs the scipion-em-cryocare plugin. Without "
            "it, give the run's folder as the file.",
        )
        form.addParam(
            "model_file",
            params.PathParam,
            condition=f"model_from == {FROM_FILE}",
            important=True,
            label="Model file",
            help="A .safetensors, a .tar.gz, or the folder of a scipion-em-cryocare training run.",
        )
        form.addParam(
            "cryocare_model",
            params.PointerParam,
            pointerClass="CryocareModel",
            condition=f"model_from == {FROM_RUN}",
            important=True,
            label="cryoCARE model",
            help="The output of scipion-em-cryocare's training or load-model protocol.",
        )
        form.addParam(
            "voxel_size_angstrom",
            params.FloatParam,
            allowsNull=True,
            label="Voxel size (Å, optional)",
            help="cryoCARE's models do not record the voxel size that they were trained at. With "
            "it, prediction can refuse tomograms at another scale. emrestore's models have theirs.",
        )

    def _settings(self) -> dict[str, Any]:
        checked = CheckOptions(voxel_size_angstrom=self.voxel_size_angstrom.get())
        return {"voxel_size_angstrom": checked.voxel_size_angstrom}

    def _offer(self) -> Offer:
        from_run = self.model_from.get() == FROM_RUN
        given = self.cryocare_model.get().getPath() if from_run else self.model_file.get("").strip()
        if not given:
            raise UserError("Give a model file.")
        path = Path(given).expanduser()
        found = [*path.glob("*.tar.gz"), *path.glob("extra/*.tar.gz")] if path.is_dir() else [path]
        if len(found) != 1 or not found[0].is_file():
            raise UserError(f"{path} is neither a model file, nor a folder with one .tar.gz.")
        return Offer({"model": Work(found)})

    def _process(self, name: str, work: Work) -> EmrestoreModel:
        (source,) = work.files
        outcome = run_engine(self, "doctor", name, model=source)
        figures = outcome.model.figures if outcome.model else {}
        figures["voxel_size_angstrom"] = (
            figures["voxel_size_angstrom"] or self.voxel_size_angstrom.get()
        )
        copy = self._getExtraPath(
            "model.tar.gz" if source.name.lower().endswith(ARCHIVE_ENDINGS) else "model.safetensors"
        )
        shutil.copyfile(source, copy)
        return EmrestoreModel.from_figures(copy, figures)

    def _summary(self) -> list[str]:
        return [str(self.model)] if self.hasAttribute("model") else self._failure_summary()

    def _methods(self) -> list[str]:
        if not self.hasAttribute("model"):
            return []
        return [f"A trained {self.model.method_name} model [{self.model.reference}] was imported."]
