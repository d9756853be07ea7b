"""What the protocols that reconstruct tomograms share."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from pwem.objects import Transform
from tomo.objects import SetOfTomograms, Tomogram

from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Record, read_record
from emrestore.contract.options.tomography import TomogramOptions
from emrestore.contract.tilt_series import SPLIT_TITLES
from emrestore_plugin.conversion import Series, file_name
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import ProtEmrestoreBase, Work, shortened
from emrestore_plugin.protocols.series_input import ProtEmrestoreSeriesBase


class ProtEmrestoreReconstructingBase(ProtEmrestoreBase):
    """Gives `tomograms` with their half maps, a summary and a methods paragraph."""

    _references = ["Buchholz2019"]
    command = "reconstruct"
    _voxel_size_angstrom: float | None = None

    def _reconstruct(self, name: str, source: Series, **options: Any) -> Any:
        """Run the engine for one series, and describe its tomogram."""
        path = self._tomogram_path(name)
        path.with_suffix(".result.json").unlink(missing_ok=True)
        outcome = run_engine(self, self.command, name, output=path, overwrite=True, **options)
        record = outcome.items[0]
        figures, size = record.figures, record.figures["voxel_size_angstrom"]
        with self._lock:
            earlier = getattr(self, "tomograms", None)
            if earlier is not None and earlier.getSize():
                self._voxel_size_angstrom = earlier.getSamplingRate()
            first = self._voxel_size_angstrom = self._voxel_size_angstrom or size
        if abs(size / first - 1) > 1e-3:
            raise UserError(
                f"{source.getTsId()} has voxels of {size:g} Å, but the set has {first:g} Å. Give "
                "--bin of 2 or more, or one --split for all, or run it on its own."
            )
        tomogram, origin = Tomogram(location=str(path), tsId=source.getTsId()), Transform()
        tomogram.setSamplingRate(size)
        tomogram.setCtfCorrected(source.series.ctfCorrected())
        acquisition = source.series.getAcquisition().clone()
        acquisition.setAngleMin(figures["tilt_range_deg"][0])
        acquisition.setAngleMax(figures["tilt_range_deg"][1])
        tomogram.setAcquisition(acquisition)
        origin.setShifts(*(-size * (index + 0.5) for index in figures["centre_voxel"][::-1]))
        tomogram.setOrigin(origin)
        if "even" in record.outputs:
            # Scipion's plugins store the odd half first.
            tomogram.setHalfMaps([str(path.with_name(f"{name}_{h}.mrc")) for h in ("odd", "even")])
        return tomogram

    def _new_tomograms(self, acquisition: Any) -> Any:
        tomograms = SetOfTomograms.create(self._getPath(), prefix="tomograms")
        earlier = getattr(self, "tomograms", None)
        tomograms.setSamplingRate(
            self._voxel_size_angstrom or (earlier and earlier.getSamplingRate())
        )
        tomograms.setAcquisition(acquisition.clone())
        return tomograms

    def _tomogram_path(self, name: str) -> Path:
        # In a folder of its own, the halves of TS cannot take the name of a series TS_even.
        return Path(self._getExtraPath(name, f"{name}.mrc"))

    def records(self) -> dict[str, Record]:
        """Give the engine's record of each tomogram, by tsId."""
        return {
            ts_id: read_record(self._tomogram_path(file_name(ts_id)).with_suffix(".result.json"))
            for ts_id in self._published("tomograms")
        }

    def _halves_text(self) -> str:
        counts = Counter(record.figures["halves"] for record in self.records().values())
        titles = {key: f"with halves {title}" for key, title in SPLIT_TITLES.items()}
        return ", ".join(f"{n} {titles.get(key, 'without halves')}" for key, n in counts.items())

    def _summary(self) -> list[str]:
        records = self.records()
        lines = [f"{len(records)} tomogram(s): {self._halves_text()}."] * bool(records)
        overlays = [fit for r in records.values() if (fit := r.figures["overlay"]) is not None]
        if overlays:
            lines.append(
                f"The least correlation with a project's own tomogram is {min(overlays):.3f}."
            )
        notes = [
            f"{i}: {note}" for i, record in records.items() for note in record.figures["notes"]
        ]
        return [*lines, *shortened(notes), *self._failure_summary()]

    def _methods(self) -> list[str]:
        return [
            f"Tomograms were reconstructed by weighted back-projection with emrestore "
            f"{record.version}, for cryoCARE [Buchholz2019]: {self._halves_text()}."
            for record in list(self.records().values())[:1]
        ]


class ReconstructsSeries(ProtEmrestoreReconstructingBase, ProtEmrestoreSeriesBase):
    """Gives a tomogram for each of Scipion's tilt series."""

    _possibleOutputs = {"tomograms": SetOfTomograms}
    output_name = "tomograms"

    def _define_tomogram_params(self, form: Any, *more: str) -> None:
        add_options(form, TomogramOptions, only=("thickness", "bin", *more))
        form.getParam("thickness").help.set("The tomograms' thickness, in the tilt series' pixels.")

    def _settings(self) -> dict[str, Any]:
        values = read_options(self, TomogramOptions)
        if TomogramOptions.from_mapping(values).thickness is None:
            raise UserError("Give --thickness.")
        return values

    def _process(self, name: str, work: Work) -> Any:
        files = self._used_views(work).lay_out(Path(self._getExtraPath("series", name)), name)
        return self._reconstruct(name, work.source, **files, **self._settings())

    def _new_set(self, name: str) -> Any:
        if name == self.failed_name:
            return super()._new_set(name)
        return self._new_tomograms(self.tilt_series.get().getAcquisition())
