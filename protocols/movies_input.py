"""What the two protocols for movies share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyworkflow.protocol import params

from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Record, read_record
from emrestore.contract.options.halves import MovieOptions
from emrestore_plugin.conversion import file_name, path_of
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import ProtEmrestoreBase


class MoviesInput(ProtEmrestoreBase):
    """Adds a field for a set of movies, and the options of aligning and summing them."""

    failed_name = "failed_movies"

    def _define_movies(self, form: Any, pointer_class: str, label: str) -> None:
        form.addSection("Input")
        form.addParam(
            "movies",
            params.PointerParam,
            pointerClass=pointer_class,
            important=True,
            label=label,
            help="MRC, TIFF or EER. The gain given at their import is the default.",
        )
        add_options(form, MovieOptions, leave_out=["pixel_size_angstrom"])

    def _settings(self) -> dict[str, Any]:
        movies, values = self.movies.get(), read_options(self, MovieOptions)
        if movies.getDark():
            raise UserError(
                f"The movies have the dark reference {movies.getDark()}, which cannot be applied "
                "here. Subtract it first, or import them without it."
            )
        if movies.getGain() and not (values["gain"] or values["no_gain"]):
            values["gain"] = str(path_of(movies.getGain()))
        values = {**values, "gain": values["gain"] or None, "kind": "movie"}
        values["pixel_size_angstrom"] = movies.getSamplingRate()
        MovieOptions.from_mapping({name: values[name] for name in MovieOptions.types()})
        for path in self._camera_files(values):
            if not path.is_file():
                raise UserError(f"{path} does not exist.")
        return values

    def _camera_files(self, settings: dict[str, Any]) -> list[Path]:
        return [Path(settings[name]).expanduser() for name in ("gain", "defects") if settings[name]]

    def _sum(self, name: str, source: Path) -> Record:
        """Write `NAME.mrc` with `NAME_even.mrc` and `NAME_odd.mrc`, in a folder of their own."""
        # Without its record, the engine does not keep an earlier result.
        self._sum_path(name).with_suffix(".halves.json").unlink(missing_ok=True)
        files = {"input": source, "output": self._sum_path(name)}
        outcome = run_engine(self, "halves", name, overwrite=True, **files, **self._settings())
        return outcome.items[0]

    def _sum_path(self, name: str, half: str = "") -> Path:
        return Path(
            self._getExtraPath("sums", name, f"{name}_{half}.mrc" if half else f"{name}.mrc")
        )

    def _sampling_rate(self) -> float:
        return float(self.movies.get().getSamplingRate() * self.bin.get())

    def records(self) -> dict[str, Record]:
        """Give the engine's record of each result, by name."""
        return {
            name: read_record(self._sum_path(file_name(name)).with_suffix(".halves.json"))
            for name in self._published()
        }

    def _summary(self) -> list[str]:
        records = self.records()
        views = [view for record in records.values() for view in record.figures["views"]]
        lines = [f"{len(views)} movie(s) summed, with even and odd halves."]
        lines += dict.fromkeys(
            "Gain: {file}, rotation and flip {rotation_flip}.".format(**view["gain"])
            for view in views
            if view["gain"]
        )
        notes = [f"{name}: {n}" for name, one in records.items() for n in one.figures["notes"]]
        return [*lines, *notes[:10], *self._failure_summary()]

    def _methods(self) -> list[str]:
        records = list(self.records().values())
        if not records:
            return []
        aligned = f"aligned on frequencies below {self.alignment_band.get():g} cycles a pixel and "
        weighted = " Each tilt was weighted by its dose." * records[0].figures["dose_weighted"]
        return [
            f"Frames were {aligned * bool(self.align.get())}summed into even and odd halves with "
            f"emrestore {records[0].version}.{weighted}"
        ]
