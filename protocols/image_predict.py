"""Applying a Noise2Void or CARE model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pwem.objects import SetOfImages

from emrestore.contract.jobs import Record, read_record
from emrestore.contract.options.base import PredictionOptions
from emrestore.contract.options.training import CheckOptions
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options, read_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.images_input import RestoresImages

_TILT_ADVICE = "Use denoised tilts to look and to align. Reconstruct from the raw ones."


class ProtEmrestoreImagePredict(RestoresImages):
    """Denoises micrographs, tilt series or volumes with a Noise2Void or CARE model.

    It follows a set that is still growing. Reconstruct and average from the raw data, not these.
    """

    _label = "denoise images"
    _possibleOutputs = {"denoised": SetOfImages}
    _references = ["Krull2019", "Buchholz2021"]
    output_name = "denoised"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        self._define_images(form)
        self._define_model_field(
            form,
            'From "Noise2Void train", "CARE train" or "import model". A model for images '
            "restores a stack plane by plane.",
        )
        add_options(form, CheckOptions, leave_out=["voxel_size_angstrom", "trust_halves"])
        add_options(form, PredictionOptions)
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        values, model = checked_options(self, PredictionOptions), self.model.get()
        checks = read_options(self, CheckOptions)
        checks["voxel_size_angstrom"] = self.images.get().getSamplingRate() or None
        model.check_suits(CheckOptions.from_mapping(checks), self._kind())
        return {**values, **checks, "model": model.getFileName(), "kind": self._kind()}

    def _offer(self) -> Offer:
        return self._offer_images().also_reading(self.model.get().getFileName())

    def _process(self, name: str, work: Work) -> Any:
        result = self._result_file(name, "denoised", work)
        files = {"input": work.files[0], "output": result}
        run_engine(self, "denoise", name, overwrite=True, **files, **self._settings())
        return self._restored(work, result)

    def _records(self) -> list[Record]:
        paths = sorted(Path(self._getExtraPath()).glob("*_denoised.result.json"))
        return [record for record in map(read_record, paths) if record.status == "done"]

    def _summary(self) -> list[str]:
        notes = dict.fromkeys(note for one in self._records() for note in one.figures["notes"])
        advice = [_TILT_ADVICE] * (self._kind() == "tilt-series")
        count = self._published_count()
        return [f"{count} item(s) denoised.", *notes, *advice, *self._failure_summary()]

    def _methods(self) -> list[str]:
        records = self._records()
        if not records:
            return []
        model = self.model.get()
        return [
            f"{len(records)} item(s) were denoised with a {model.method_name} model "
            f"[{model.reference}], in emrestore {records[0].version}."
        ]
