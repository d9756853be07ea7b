"""cryoCARE prediction."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from pyworkflow.object import Float
from tomo.objects import SetOfTomograms

from emrestore.contract.jobs import Record, read_record
from emrestore.contract.options.base import PredictionOptions
from emrestore.contract.options.training import CheckOptions
from emrestore_plugin.conversion import file_name
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.imaging_input import CorrectsCtf


class ProtEmrestoreCryocarePredict(CorrectsCtf):
    """Denoises even and odd half tomograms with a trained model, also while they are being made.

    Use the results for viewing, picking and segmenting. Average the raw data, not these.
    """

    _label = "cryoCARE predict"
    _possibleOutputs = {"denoised_tomograms": SetOfTomograms}
    _references = ["Buchholz2019"]
    output_name, command, ending = "denoised_tomograms", "denoise", "denoised"

    def _defineParams(self, form: Any) -> None:
        self._define_halves_params(form)
        self._define_model_params(form)
        add_options(form, CheckOptions, leave_out=["voxel_size_angstrom"])
        add_options(form, PredictionOptions)
        self._define_ctf_params(form)
        self._define_compute_params(form)

    def _define_model_params(self, form: Any) -> None:
        about = 'From "cryoCARE train" or "import model", at about the same voxel size.'
        self._define_model_field(form, about)

    def _settings(self) -> dict[str, Any]:
        values, model = checked_options(self, PredictionOptions), self.model.get()
        values.update(self._check_settings(model), model=model.getFileName())
        return {**values, **self._imaging_settings()}

    def _new_set(self, name: str) -> Any:
        tomograms = super()._new_set(name)
        if name == self.output_name and self._corrects_ctf:
            tomograms.setCtfCorrected(True)
        return tomograms

    def _offer(self) -> Offer:
        return self._offer_pairs().also_reading(self.model.get().getFileName())

    def _process(self, name: str, work: Work) -> Any:
        links = self._link(work)
        # Without its record, the engine does not keep an earlier result.
        self._result_path(name).with_suffix(".result.json").unlink(missing_ok=True)
        files = {"even": links.even, "odd": links.odd, "output": self._result_path(name)}
        outcome = run_engine(self, self.command, name, overwrite=True, **files, **self._settings())
        tomogram, snr = work.source.clone(), outcome.items[0].figures["snr"]
        tomogram.setLocation(str(self._result_path(name)))
        tomogram.setHalfMaps([])
        tomogram.setCtfCorrected(tomogram.ctfCorrected() or self._corrects_ctf)
        tomogram._emrestore_snr_before_db = Float(snr and snr["before"]["db"])
        tomogram._emrestore_snr_after_db = Float(snr and snr["after"]["db"])
        return tomogram

    def _warnings(self) -> list[str]:
        gpus = len(self.getGpuList()) if self.usesGpu() else 0
        if gpus > max(1, self.numberOfThreads.get() - 1):
            return [f"Some GPUs will be idle. Give {gpus + 1} threads to use all {gpus}."]
        return []

    def _result_path(self, name: str) -> Path:
        return Path(self._getExtraPath(f"{name}_{self.ending}.mrc"))

    def volumes(self, ts_id: str) -> tuple[Path, Path, Path]:
        """Give a tomogram's even half, odd half and result."""
        name, halves = file_name(ts_id), Path(self._getExtraPath("halves"))
        even, odd = (next(halves.glob(f"{name}_{half}.mrc*")) for half in ("even", "odd"))
        return even, odd, self._result_path(name)

    def records(self) -> dict[str, Record]:
        """Give the engine's record of each denoised tomogram, by tsId."""
        return {
            ts_id: read_record(self._result_path(file_name(ts_id)).with_suffix(".result.json"))
            for ts_id in self._published()
        }

    def _summary(self) -> list[str]:
        figures = [record.figures for record in self.records().values()]
        lines = [f"{len(figures)} tomogram(s) {self.ending}."]
        measured = [one["snr"] for one in figures if one["snr"]]
        if measured:
            before, after, gains = (
                [snr[k]["db"] for snr in measured] for k in ("before", "after", "gain")
            )
            lines.append(
                f"Median SNR {statistics.median(before):.1f} dB before, "
                f"{statistics.median(after):.1f} dB after."
            )
        if len(measured) > 1:
            lines.append(f"Gains run from {min(gains):.1f} to {max(gains):.1f} dB.")
        notes = dict.fromkeys(note for one in figures for note in one["notes"])
        advice = "For viewing, picking and segmenting. Average the raw data."
        return [*lines, *notes, advice, *self._failure_summary()]

    def _methods(self) -> list[str]:
        records = list(self.records().values())
        if not records:
            return []
        return [
            f"{len(records)} tomogram(s) were denoised from their even and odd halves, after "
            f"cryoCARE [Buchholz2019], with emrestore {records[0].version}.{self._ctf_sentence()}"
        ]

    def _ctf_sentence(self) -> str:
        ctf = next(iter(self.records().values())).figures.get("ctf")
        ways = {"loss": "by the network", "filter": "by a Wiener-like filter"}
        return f" The CTF was corrected {ways[ctf['corrected_by']]}." if ctf else ""
