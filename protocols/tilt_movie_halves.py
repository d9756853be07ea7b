"""Even and odd frames of tilt-series movies."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tomo.objects import SetOfTiltSeries, SetOfTiltSeriesM, TiltImage, TiltSeries

from emrestore.contract.options.halves import DoseOptions
from emrestore_plugin.conversion import Series, path_of
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.movies_input import MoviesInput


class ProtEmrestoreTiltMovieHalves(MoviesInput):
    """Aligns the movie of each tilt, and gives tilt series with even and odd stacks attached.

    Excluded views are left out, but their dose counts. For CTF estimation, turn off dose weighting.
    """

    _label = "even/odd frames of tilt series"
    _possibleOutputs = {"tilt_series": SetOfTiltSeries}
    output_name = "tilt_series"

    def _defineParams(self, form: Any) -> None:
        self._define_movies(form, "SetOfTiltSeriesM", "Tilt-series movies")
        add_options(form, DoseOptions, leave_out=["dose_per_tilt"])
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **read_options(self, DoseOptions)}

    def _offer(self) -> Offer:
        snapshot, camera, work = self._read("movies"), self._camera_files(self._settings()), {}
        for ts_id, series in snapshot.items.items():
            views = [view for view in series.views if view.isEnabled()]
            paths = [path_of(view.getFileName()) for view in views]
            problems = [f"{path} does not exist." for path in paths if not path.is_file()]
            problems += [f"All the views of {ts_id} are excluded."] * (not views)
            work[ts_id] = Work([*paths, *camera], series, views, next(iter(problems), ""))
        return Offer(work, snapshot.is_open)

    def _process(self, name: str, work: Work) -> Any:
        movies = {str(path_of(view.getFileName()).resolve()): view for view in work.detail}
        mdoc = Path(self._getExtraPath("mdocs", f"{name}.mdoc"))
        mdoc.parent.mkdir(exist_ok=True)
        mdoc.write_text(_mdoc_text(work.source, work.detail), "utf-8")
        figures = self._sum(name, mdoc).figures
        series, views = TiltSeries(), []
        series.copyInfo(work.source.series)
        series.setSamplingRate(self._sampling_rate())
        for index, summed in enumerate(figures["views"], 1):
            movie = movies[summed["movie"]]
            view = TiltImage(location=(index, str(self._sum_path(name))))
            view.setTiltAngle(movie.getTiltAngle())
            view.setAcquisitionOrder(movie.getAcquisitionOrder())
            view.setSamplingRate(self._sampling_rate())
            view.setAcquisition((movie.getAcquisition() or series.getAcquisition()).clone())
            view.setOddEven([str(self._sum_path(name, half)) for half in ("odd", "even")])
            views.append(view)
        if figures["dose_weighted"]:
            # As the IMOD plugin does, so that no later protocol weights by the dose again.
            for weighted in (series, *views):
                weighted.getAcquisition().setDoseInitial(0.0)
                weighted.getAcquisition().setAccumDose(0.0)
        _, height, width = figures["shape"]
        series.getOrigin(True).setShifts(
            *(-n / 2 * self._sampling_rate() for n in (width, height, 0))
        )
        return Series(series, views)

    def _new_set(self, name: str) -> Any:
        is_input = name == self.failed_name
        kind = SetOfTiltSeriesM if is_input else SetOfTiltSeries
        output = kind.create(self._getPath(), prefix=name)
        output.copyInfo(self.movies.get())
        if not is_input:
            output.setSamplingRate(self._sampling_rate())
        return output


def _mdoc_text(series: Series, views: list[Any]) -> str:
    """Describe the views to the engine. Scipion's dose per frame is the dose of a whole tilt."""
    acquisition, priors, total = series.series.getAcquisition(), {}, 0.0
    for view in sorted(series.views, key=lambda view: view.getAcquisitionOrder() or 0):
        own = view.getAcquisition() or acquisition
        dose = own.getDosePerFrame() or acquisition.getDosePerFrame() or 0.0
        total = max(total, own.getDoseInitial() or 0.0)
        priors[id(view)], total = (total, dose), total + dose
    blocks = [f"Voltage = {acquisition.getVoltage() or 300}\n"]
    for index, view in enumerate(views):
        prior, dose = priors[id(view)]
        blocks.append(
            f"[ZValue = {index}]\nTiltAngle = {view.getTiltAngle()}\nPriorRecordDose = {prior}\n"
            f"ExposureDose = {dose}\nTimeStamp = {view.getAcquisitionOrder() or index}\n"
            f"SubFramePath = {path_of(view.getFileName()).resolve()}\n"
        )
    return "\n".join(blocks)
