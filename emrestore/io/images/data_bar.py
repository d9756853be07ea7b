"""Finding a data bar that no tag tells of. A doubtful one is taken as part of the picture."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_ROWS, _LEAST_WIDTH = 8, 128
#: Letters cross a row in at least so many strokes.
_STROKES = 6


def searched_rows(height: int, width: int) -> int:
    """Give how many of an image's last rows `bar_rows` needs to see."""
    return min(height, width, 4096) // 3


def bar_rows(bottom: NDArray[Any]) -> int:
    """Give the height of the data bar, from the last `searched_rows` of an image."""
    if bottom.dtype.kind == "f" or len(bottom) < 3 * _LEAST_ROWS or bottom.shape[1] < _LEAST_WIDTH:
        return 0
    return _panel(bottom) or _lettering(bottom)


def _panel(bottom: NDArray[Any]) -> int:
    """Find a drawn panel: a straight top edge, then lettering on a ground without noise."""
    repeats = (bottom[:, 1:] == bottom[:, :-1]).mean(axis=1)
    for top in np.flatnonzero(repeats[:-_LEAST_ROWS] > 0.9):
        if top == 0 or (repeats[top - 1] > 0.9 and _same_tone(bottom[top - 1], bottom[top])):
            continue
        panel = bottom[top:]
        tones, counts = np.unique(panel, return_counts=True)
        if np.sort(counts)[-3:].sum() < 0.8 * panel.size or (repeats[top:] < 0.5).sum() > 4:
            continue
        ground = float(tones[counts.argmax()])
        contrast = max(ground - float(tones[0]), float(tones[-1]) - ground)
        ink = np.abs(panel - ground) > 0.5 * contrast
        # A mask or a drawing is as free of noise above the edge as below it.
        if _has_letters(ink) and repeats[:top].min() < 0.8:
            return len(panel)
    return 0


def _same_tone(row: NDArray[Any], other: NDArray[Any]) -> bool:
    return bool(np.median(row) == np.median(other))


def _lettering(bottom: NDArray[Any]) -> int:
    """Find a scale bar, and letters beside or below it, drawn over the picture in pure white."""
    full = np.iinfo(bottom.dtype).max
    white = bottom == full
    ruled = np.flatnonzero(_longest_runs(white) > bottom.shape[1] / 20)
    if not len(ruled) or ruled[-1] - ruled[0] > len(bottom) / 10:
        return 0
    top = int(ruled[0])
    # Ticks and letters may rise above the scale bar.
    while top and (white[top - 1] & white[top]).sum() >= _STROKES:
        top -= 1
    if top < len(bottom) / 3 or white[:top].mean() > 0.1 * white[top:].mean():
        return 0
    # Saturated parts of a picture fade out over several pixels, and lettering does not.
    beyond = bottom[top:, 2:][white[top:, :-2] & ~white[top:, 1:-1]]
    is_sharp = beyond.size and np.median(beyond) < 0.6 * full
    return len(bottom) - top if is_sharp and _has_letters(white[top:]) else 0


def _strokes(ink: NDArray[np.bool_]) -> NDArray[Any]:
    return np.asarray((ink[:, 1:] & ~ink[:, :-1]).sum(axis=1))


def _has_letters(ink: NDArray[np.bool_]) -> bool:
    return bool((_strokes(ink) >= _STROKES).sum() >= 5)


def _longest_runs(ink: NDArray[np.bool_]) -> NDArray[Any]:
    columns = np.arange(ink.shape[1], dtype=np.int32)
    last_gap = np.maximum.accumulate(np.where(ink, np.int32(-1), columns), axis=1)
    return np.asarray((columns - last_gap).max(axis=1))
