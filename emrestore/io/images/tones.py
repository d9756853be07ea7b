"""Between the samples that a file stores and grey values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.contract.errors import UserError


def to_type(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert a result. Integers are rounded and clipped, and never wrap around."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UserError("The result is not finite, so it was not kept.")
    if values.dtype == dtype:
        return values
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        return (values.clip(-most, most) if dtype.itemsize == 2 else values).astype(dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    # float32 cannot hold the ends of a wider type's range.
    rounded = np.rint(values.astype(np.float32 if dtype.itemsize < 4 else np.float64))
    greatest = most if dtype.itemsize < 8 else np.nextafter(float(most), 0)
    converted: NDArray[Any] = rounded.clip(least, greatest).astype(dtype)
    return converted


class Tones:
    """Grey stored as it is, as equal red, green and blue, or through a palette.

    Samples are `(y, x, samples)`. Coloured pixels are annotations, which a result keeps.
    """

    def __init__(self, samples: int, palette: NDArray[np.uint8] | None = None) -> None:
        self.samples = samples
        #: The `(entries, 3)` palette of a result.
        self.palette = palette
        self._levels: NDArray[np.uint8] | None = None
        self._is_grey = np.ones(256, bool)
        if palette is None:
            return
        is_grey = (palette == palette[:, :1]).all(axis=1)
        used = palette.any(axis=1)
        # ImageJ's HiLo table colours only the two ends, to show which pixels are saturated.
        ramp = np.arange(1, 255)[:, None]
        if len(palette) == 256 and (palette[1:-1] == ramp).all() and not is_grey[[0, -1]].any():
            return
        # Otherwise it is a false-colour table, and the index is the measurement.
        if len(palette) <= 256 and 2 * (is_grey & used).sum() >= used.sum():
            self._levels = np.zeros(256, np.uint8)
            self._levels[: len(palette)] = palette.mean(axis=1).round()
            self._is_grey[: len(palette)] = is_grey
            if is_grey.all():
                # A palette may hold only the greys that were needed, and a result needs all.
                self.palette = np.arange(256, dtype=np.uint8)[:, None].repeat(3, axis=1)
            greys = np.flatnonzero(is_grey)
            nearest = np.abs(np.arange(256)[:, None] - self._levels[greys].astype(int)).argmin(1)
            self._entries = (np.arange(256) if is_grey.all() else greys[nearest]).astype(np.uint8)

    def grey(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Give the grey values."""
        if self._levels is not None:
            return np.asarray(self._levels[stored[..., 0]])
        return stored[..., 1 if self.samples > 2 else 0]

    def coloured(self, stored: NDArray[Any]) -> NDArray[np.bool_]:
        """Mark the pixels that are not grey."""
        if self._levels is not None:
            return np.asarray(~self._is_grey[stored[..., 0]])
        colours = stored[..., : 3 if self.samples > 2 else 1]
        return np.asarray((colours != colours[..., :1]).any(axis=-1))

    def stored(self, grey: NDArray[Any], original: NDArray[Any]) -> NDArray[Any]:
        """Give the samples that show `grey`, with the original's annotations and opacity."""
        samples = np.array(original, grey.dtype)
        shown = grey if self._levels is None else self._entries[grey]
        colours = samples[..., : 3 if self.samples > 2 else 1]
        np.copyto(colours, shown[..., None], where=~self.coloured(original)[..., None])
        return samples

    @property
    def is_plain(self) -> bool:
        """Whether the one sample is the grey value."""
        return self.samples == 1 and self._levels is None
