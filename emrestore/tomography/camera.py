"""The camera's faults: how its gain reference lies on the frames, and its bad pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.contract.volumes import centred

Image = NDArray[np.float32]
_MOST_COMPARED = 2048
_HOT_SIGMAS, _BLOCK = 6, 16
_STAND_INS = 8


def turned(image: NDArray[Any], rotation_flip: int) -> NDArray[Any]:
    """Apply IMOD's code: from 4 a left-right flip, then quarter turns counter-clockwise."""
    return np.rot90(image[:, ::-1] if rotation_flip >= 4 else image, -(rotation_flip % 4))


@dataclass(frozen=True)
class GainFit:
    """How much of a gain reference's pattern a movie shows, for each code that fits its size.

    1 means that multiplying removes the pattern, -1 that dividing does, and 0 that it is absent.
    """

    shares: dict[int, float]
    error: float

    @property
    def best(self) -> int:
        """The code under which the pattern shows most."""
        return max(self.shares, key=lambda code: abs(self.shares[code]))

    @property
    def is_found(self) -> bool:
        """Whether the pattern surely shows under the best code."""
        return abs(self.shares[self.best]) > max(0.25, 5 * self.error)

    @property
    def is_absent(self) -> bool:
        """Whether the pattern would surely have shown, and does under no code."""
        return abs(self.shares[self.best]) + 3 * self.error < 0.25

    def rules_out(self, code: int) -> bool:
        """Tell whether the best code is surely better than this one."""
        lead = abs(self.shares[self.best]) - abs(self.shares.get(code, 0))
        return self.is_found and lead > max(0.2, 3 * self.error)


def fit_gain(total: Image, gain: Image) -> GainFit:
    """Compare the sum of the raw frames with a gain, in detail too fine for a specimen to have."""
    sides = [min(side, _MOST_COMPARED) // 2 * 2 for side in total.shape]
    box = centred(total.shape, sides)
    codes = [code for code in range(8) if turned(gain, code).shape == total.shape]
    level, shares, error = float(total[box].mean()), dict.fromkeys(codes, 0.0), np.inf
    if not level > 0:
        return GainFit(shares, error)
    seen = _finest(total[box]) / level
    for code in codes:
        part = turned(gain, code)[box]
        pattern = _finest(part) / -max(float(part.mean()), 1e-30)
        if power := float(np.square(pattern).sum(dtype=np.float64)):
            shares[code] = float((seen * pattern).sum(dtype=np.float64)) / power
            error = float((seen - shares[code] * pattern).std()) / power**0.5
    return GainFit(shares, error)


def _finest(image: Image) -> Image:
    """Give the difference of the diagonals of each 2×2 block, with outliers cut back."""
    detail = image[0::2, 0::2] + image[1::2, 1::2] - image[0::2, 1::2] - image[1::2, 0::2]
    limit = 1.5 * np.quantile(np.abs(detail.ravel()[:: 1 + detail.size // 50_000]), 0.99)
    return np.asarray(detail.clip(-limit, limit))


def hot_pixels(total: Image) -> NDArray[np.intp]:
    """Give the flat indices of pixels of a sum that are far too bright, or dead."""
    sample = total[:: 1 + len(total) // 256]
    steps = np.abs(sample[:, 2:] - sample[:, :-2])
    noise = float(np.square(np.minimum(steps, 2 * np.quantile(steps, 0.999))).mean() / 2)
    mean = float(np.minimum(sample, np.quantile(sample, 0.999)).mean())
    # Few counts have a long tail, which grows with the value of one electron.
    electron = noise / mean if mean > 0 and sample.min() >= 0 else 0.0

    def margin(level: NDArray[Any]) -> NDArray[Any]:
        variance = np.maximum(noise, electron * level)
        return np.asarray(_HOT_SIGMAS * (np.sqrt(variance) + electron))

    height, width = total.shape
    starts, found = np.arange(0, width, _BLOCK), []
    widths = np.diff(starts, append=width)
    for top in range(0, height, _BLOCK):
        band = total[top : top + _BLOCK]
        level = np.add.reduceat(band.mean(axis=0), starts) / widths
        suspects = band > (level + margin(level)).astype(np.float32).repeat(widths)
        if electron and level.max() > _HOT_SIGMAS**2 * electron:
            suspects |= band == 0
        found.append(top * width + np.flatnonzero(suspects))
    suspects = np.concatenate(found)
    if len(suspects) > total.size / 20:
        # That is a specimen or a blank area, and no fault of the camera.
        suspects = suspects[total.flat[suspects] != 0][: total.size // 20]
    y, x = np.divmod(suspects, width)
    offsets = np.arange(-2, 3)
    rows = (y[:, None, None] + offsets[:, None]).clip(0, height - 1)
    around = total[rows, (x[:, None, None] + offsets).clip(0, width - 1)].reshape(len(y), 25)
    level = np.median(around, axis=1)
    scatter = 1.48 * np.median(np.abs(around - level[:, None]), axis=1)
    excess = np.abs(total[y, x] - level)
    return np.asarray(suspects[(excess > margin(level)) & (excess > _HOT_SIGMAS / 2 * scatter)])


def stand_ins(
    bad: NDArray[np.bool_], rng: np.random.Generator
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Give the flat indices of the bad pixels, and several rows of good pixels near each.

    A neighbour from the same frame has the right noise, and leaves the halves independent.
    """
    targets = np.flatnonzero(bad)
    y, x = (np.tile(axis, _STAND_INS) for axis in np.divmod(targets, bad.shape[1]))
    sources, waiting, reach = np.empty_like(y), np.arange(len(y)), 1.0
    while len(waiting):
        steps = rng.integers(-int(reach), int(reach) + 1, (2, len(waiting)))
        rows = (y[waiting] + steps[0]).clip(0, bad.shape[0] - 1)
        columns = (x[waiting] + steps[1]).clip(0, bad.shape[1] - 1)
        sources[waiting] = rows * bad.shape[1] + columns
        waiting, reach = waiting[bad[rows, columns]], min(reach * 1.2, max(bad.shape))
    return targets, sources.reshape(_STAND_INS, -1)
