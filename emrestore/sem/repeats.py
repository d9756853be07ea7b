"""One field, scanned once or more: its mean, its noise and its blur."""

from collections.abc import Sequence

import numpy as np

from emrestore.contract.errors import UserError
from emrestore.sem.noise import estimate_noise, noise_from_repeats
from emrestore.sem.psf import MeasuredPsf, change_of_width, measure_psf
from emrestore.sem.registration import (
    Image,
    Shift,
    average,
    contrast_ratio,
    overlap,
    register,
    shifted,
)

_WAY_OUT = "Give repeated scans of one field at the same settings, or only one scan."
_MOST_CONTRAST_RATIO = 1.5


class Repeats:
    """Registers and averages scans. `names` are for messages."""

    def __init__(self, names: Sequence[str], scans: Sequence[Image]) -> None:
        self._names, self._scans = names, scans
        self.shifts: list[Shift] = [(0.0, 0.0)]
        for index, scan in enumerate(scans[1:], 1):
            for name, earlier in zip(names, scans[:index]):
                if np.array_equal(scan[0], earlier[0]) and np.array_equal(scan, earlier):
                    raise UserError(f"{names[index]} is a copy of {name}. {_WAY_OUT}")
            found = register(scans[0], scan)
            if not found.registered:
                raise UserError(f"{names[index]} does not show the field of {names[0]}. {_WAY_OUT}")
            here, there = (
                overlap(scan.shape, [np.multiply(found.shift, s).tolist()]) for s in (1, -1)
            )
            if (ratio := contrast_ratio(scans[0][here], scan[there])) > _MOST_CONTRAST_RATIO:
                raise UserError(
                    f"The grey scales of {names[0]} and {names[index]} differ {ratio:.3g}-fold. "
                    f"{_WAY_OUT}"
                )
            self.shifts.append(found.shift)
        self.mean = average(scans, self.shifts)
        try:
            many = len(scans) > 1
            self.noise = noise_from_repeats(scans, self.shifts) if many else estimate_noise(scans)
        except UserError as error:
            raise UserError(f"{names[0]}: {error}") from error

    def psf(self) -> MeasuredPsf:
        """Measure the blur on the mean, and check that each scan has that blur."""
        box = overlap(self._scans[0].shape, self.shifts)
        try:
            psf = measure_psf(self.mean, self.noise, len(self._scans), self._scans[0][box])
        except UserError as error:
            raise UserError(f"{self._names[0]}: {error}") from error
        for name, scan, shift in zip(self._names, self._scans, self.shifts):
            if len(self._scans) > 1:
                change, doubt = change_of_width(shifted(scan, shift)[box], psf)
                if abs(change) > max(0.08, 4 * doubt):
                    raise UserError(
                        f"The edges of {name} are {abs(change):.0%} "
                        f"{'wider' if change > 0 else 'sharper'} than those of the scans' mean, so "
                        f"the focus or the specimen changed. {_WAY_OUT}"
                    )
        return psf
