"""A gain reference and a defect file, checked against the movies and applied to their frames."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.serialem import read_defects
from emrestore.commands.movie_inputs import View
from emrestore.commands.progress import log
from emrestore.contract.errors import UserError
from emrestore.contract.volumes import describe
from emrestore.io.gains import read_gain
from emrestore.io.movies import Movie
from emrestore.tomography.camera import fit_gain, hot_pixels, stand_ins, turned

Image = NDArray[np.float32]
_MOST_BAD = 0.25


def camera_key(view: View) -> tuple[Any, ...]:
    """Give what is the same for the movies that one `Corrections` serves."""
    return view.gain, view.defects, view.movie.shape[1:], view.movie.is_eer


class Corrections:
    """Reads the files of a view, and refuses those that do not fit its frames."""

    def __init__(self, view: View, asked_code: int | None) -> None:
        movie, shape = view.movie, view.movie.shape[1:]
        self._path, self._asked = view.gain, asked_code
        self._reference = read_gain(view.gain) if view.gain else None
        self._defects = read_defects(view.defects, shape, movie.path) if view.defects else None
        self._factors: Image | None = None
        self._is_measured = False
        #: IMOD's code for the gain, and whether the frames are divided by it.
        self.code, self.divides = 0, False
        if self._reference is not None and view.gain:
            self._start_from_headers(self._reference, view.gain, movie)

    @property
    def is_guess(self) -> bool:
        """Whether neither the user nor a movie so far has told how the gain lies."""
        return bool(self._path) and self._asked is None and not self._is_measured

    def _start_from_headers(self, gain: Image, path: Path, movie: Movie) -> None:
        codes = [code for code in range(8) if turned(gain, code).shape == movie.shape[1:]]
        if not codes or self._asked not in (None, *codes):
            turn = f" under --gain-rotation-flip {self._asked}" if codes else ""
            raise UserError(
                f"The gain {path} is {describe(turned(gain, self._asked or 0).shape)}{turn} but "
                f"{movie.path} has frames of {describe(movie.shape[1:])}. Give the gain reference "
                "that was saved with these movies."
            )
        # Early gains for EER are MRC files that hold the inverse, in the EER file's row order.
        self.divides = movie.is_eer and path.suffix.lower() == ".mrc"
        stated = [self._asked, movie.title_code("r/f"), 6 if self.divides else 0]
        self._stated = next((code for code in stated if code in codes), None)
        self.code = self._stated or 0

    def frames(self, movie: Movie) -> tuple[Callable[[int], Image], int]:
        """Load a movie. Gives what makes a corrected frame, and the count of bad pixels."""
        raw, total = movie.load(), np.zeros(movie.shape[1:], np.float32)
        for index in range(movie.shape[0]):
            total += raw(index)
        if not np.isfinite(total).all():
            raise UserError(f"{movie.path} holds values that are not finite.")
        factors = self._gain_for(movie, total)
        bad = np.zeros(total.shape, bool) if self._defects is None else self._defects.copy()
        if factors is not None:
            total *= factors
            bad |= factors == 0
        bad.flat[hot_pixels(total)] = True
        if (count := np.count_nonzero(bad)) > _MOST_BAD * bad.size:
            raise UserError(f"Over a quarter of the pixels of {movie.path} are marked as defects.")
        targets, sources = stand_ins(bad, np.random.default_rng(0))

        def frame(index: int) -> Image:
            image = np.array(raw(index), np.float32, order="C")
            if factors is not None:
                image *= factors
            pixels = image.reshape(-1)
            pixels[targets] = pixels[sources[index // 2 % len(sources)]]
            return image

        return frame, int(count)

    def _gain_for(self, movie: Movie, total: Image) -> Image | None:
        if self._reference is None:
            return None
        if not self._is_measured:
            self._measure(movie, self._reference, total)
        if self._factors is None:
            gain = np.ascontiguousarray(turned(self._reference, self.code))
            self._factors = gain
            if self.divides:
                self._factors = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
        return self._factors

    def _measure(self, movie: Movie, gain: Image, total: Image) -> None:
        """See how the gain lies on the frames. A wrong way would print it into both halves."""
        fit, path = fit_gain(total, gain), self._path
        if fit.is_absent:
            raise UserError(
                f"The pattern of the gain {path} does not show in {movie.path}, however it is "
                "turned. Either the movie is already gain-corrected, and needs --no-gain, or "
                "the gain is of another camera."
            )
        if self._asked is not None and fit.rules_out(self._asked):
            raise UserError(
                f"The gain {path} lies on {movie.path} under the code {fit.best}, and not "
                f"{self._asked}. Leave out --gain-rotation-flip."
            )
        if not fit.is_found and self._stated is None:
            raise UserError(
                f"The gain {path} needs a quarter turn to lie on {movie.path}, which is too faint "
                "to show which. Give --gain-rotation-flip."
            )
        if fit.is_found:
            if self._stated is None or fit.rules_out(self._stated):
                self.code = fit.best
            self.divides, self._is_measured, self._factors = fit.shares[fit.best] < 0, True, None
        if self._factors is None:
            log.info(
                "%s by %s, with rotation and flip %d (%s).",
                "Dividing" if self.divides else "Multiplying",
                path,
                self.code,
                "measured" if fit.is_found else "the movie is too faint to confirm that",
            )
