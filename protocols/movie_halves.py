"""Even and odd frames of movies."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pwem.objects import Micrograph, SetOfMicrographs, SetOfMovies

from emrestore_plugin.conversion import file_name, item_id, path_of
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.movies_input import MoviesInput

_HALVES = {"even_micrographs": "even", "odd_micrographs": "odd"}


class ProtEmrestoreMovieHalves(MoviesInput):
    """Aligns each movie, and sums all its frames, its even frames and its odd frames.

    The halves have the same signal and independent noise: give them to "CARE train" as pairs.
    """

    _label = "even/odd frames of movies"
    _possibleOutputs = dict.fromkeys(("micrographs", *_HALVES), SetOfMicrographs)
    output_name = "micrographs"

    def _defineParams(self, form: Any) -> None:
        self._define_movies(form, "SetOfMovies", "Movies")
        self._define_compute_params(form)

    def _offer(self) -> Offer:
        snapshot, camera, work = self._read("movies"), self._camera_files(self._settings()), {}
        for name, movie in snapshot.items.items():
            path = path_of(movie.getFileName())
            problem = "" if path.is_file() else f"{path} does not exist."
            work[name] = Work([path, *camera], movie, problem=problem)
        return Offer(work, snapshot.is_open)

    def _process(self, name: str, work: Work) -> Any:
        # The gain and the mdoc that belong to a movie lie beside it, and not beside Scipion's link.
        self._sum(name, Path(work.files[0]).resolve())
        micrograph = Micrograph(location=str(self._sum_path(name)))
        micrograph.copyObjId(work.source)
        micrograph.setMicName(item_id(work.source))
        micrograph.setSamplingRate(self._sampling_rate())
        micrograph.setAcquisition(self.movies.get().getAcquisition().clone())
        return micrograph

    def _publish(self, output_name: str, result: Any, in_set: bool = True) -> None:
        if output_name == self.output_name:
            for name in _HALVES:
                super()._publish(name, self._half(result, name))
        super()._publish(output_name, result, in_set)

    def _keep_current(self, offer: Offer) -> None:
        super()._keep_current(offer)
        kept = list(self._published().values())
        for name in _HALVES:
            if hasattr(self, name):
                self._refill(name, [self._half(micrograph, name) for micrograph in kept])

    def _half(self, micrograph: Any, output_name: str) -> Any:
        half = micrograph.clone()
        half.setLocation(str(self._sum_path(file_name(item_id(half)), _HALVES[output_name])))
        return half

    def _new_set(self, name: str) -> Any:
        is_input = name == self.failed_name
        output = (SetOfMovies if is_input else SetOfMicrographs).create(
            self._getPath(), prefix=name
        )
        output.copyInfo(self.movies.get())
        if not is_input:
            output.setSamplingRate(self._sampling_rate())
        return output
