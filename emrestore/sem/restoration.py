"""Restoring one scan of any size: its filters are chosen once, and applied tile by tile."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import Box, Shape, Volume, box_shape, whole
from emrestore.learning.devices import working_bytes
from emrestore.learning.tiling import Tile, Tiling, apply_tiled
from emrestore.sem.blur import Blur
from emrestore.sem.canvas import (
    PADDING_RUN,
    Filters,
    canvas_shape,
    filled,
    find_padding,
    inside,
    on_canvas,
)
from emrestore.sem.deconvolution import Energy, Prior
from emrestore.sem.noise import NoiseModel, NoNoiseError, estimate_noise, find_spikes
from emrestore.sem.nonlocal_means import NonLocalMeans
from emrestore.sem.registration import Image
from emrestore.sem.spectra import fit_spectra, taper

_BYTES_A_PIXEL = 300
# On the CPU, a tile that stays in the cache is worth its margins.
_CACHED_PIXELS = 420**2
_WHOLE_SIDE = 2048
_TRIAL_SIDE, _TRIAL_MARGIN = 48, 6
# A given noise's SD over the scan's own. It may be further below: fine detail passes for noise.
_GIVEN_NOISE = 1 / 8, 3


def spread_boxes(shape: Shape, side: int, most: int, overlap: int = 1) -> list[Box]:
    """Spread up to `most` boxes along each axis, on which about `overlap` may cover a pixel."""
    axes = []
    for size in shape:
        length = min(side, size)
        count = min(most, math.ceil(overlap * (size - length) / length) + 1)
        starts = np.linspace(0, size - length, count).astype(int).tolist()
        axes.append([slice(start, start + length) for start in starts])
    return list(itertools.product(*axes))


def copied(scan: Volume) -> Iterator[tuple[Box, Image]]:
    """Yield a scan unchanged, in pieces."""
    return apply_tiled(lambda tile: scan[tile.target], Tiling(scan.shape, 1, 0, _WHOLE_SIDE**2))


class Restorer:
    """NLMS-SCD for one `(y, x)` scan, or NLMS-SC if there is no `blur`.

    The work is done on levels less their mean, in units of the noise, whatever the scan's own are.
    """

    # BLAS gains nothing on these small fits, and its threads then spin in the way of torch's.
    @ThreadpoolController().wrap(limits=1, user_api="blas")
    def __init__(
        self,
        scan: Volume,
        blur: Blur | None,
        device: torch.device,
        means: NonLocalMeans = NonLocalMeans(),  # noqa: B008
        smoothing: float = 1.0,
        noise: NoiseModel | None = None,
    ) -> None:
        self._scan, self._device, self._padding = scan, device, _padding_value(scan)
        large = math.prod(scan.shape) > _WHOLE_SIDE**2
        boxes = spread_boxes(scan.shape, _WHOLE_SIDE // 4, 4) if large else [whole(scan.shape)]
        count = min(8000, max(3000, math.prod(scan.shape) // 144))
        own = estimate_noise(map(self._finite, boxes), count)
        measured = self.noise = noise or own

        side = min(512, max(96, 32 * math.ceil(blur.major if blur else 0)))
        blocks, known = self._sample(side, max(3, 576 // side), 2)
        self._offset = float(blocks[known].mean())
        if noise:
            _check_given_noise(noise, own, self._offset)
        # Rounding errors are all the noise of a simulated image, and too little to divide by.
        least = (2e-3 * float(blocks[known].std())) ** 2 + 1e-30
        least = max(least, 1 / 12) if np.array_equal(blocks, blocks.round()) else least
        measured = replace(measured, least_variance=max(measured.least_variance, least))
        weights = known * taper(blocks.shape[1:]) ** 2
        self._unit = math.sqrt((measured.variance(blocks) * weights).mean())
        shifted = measured.variance_at_zero + measured.alpha * self._offset
        moved = replace(measured, variance_at_zero=shifted, alpha=measured.alpha * self._unit)
        moved = moved.scaled(self._unit**-2)
        self.spectra = fit_spectra(self._normalised(blocks), moved, blur, noise is None)
        fitted = self.spectra.noise
        self.noise = replace(
            measured.scaled(self.spectra.noise_variance), along=fitted.along, across=fitted.across
        )

        self._filters = Filters.of(self.spectra, (max(side, 192),) * 2, device)
        self.prior = Prior.suited_to(self._filters, smoothing) if blur else None
        self.means = means if blur else self._tuned(means)
        if not blur and smoothing != 1:
            louder = self.spectra.noise_variance * smoothing
            self.spectra = replace(
                self.spectra, noise=fitted.scaled(smoothing), noise_variance=louder
            )
            self._filters = Filters.of(self.spectra, self._filters.shape, device)
        # The linear filters reach about as far as the inverse of the band that they pass.
        spread = 1 / math.sqrt(self._filters.gain.mean())
        reach = 16 + 6 * blur.major + 2 * spread if blur else 2 + 2 * spread
        self.reach = math.ceil(min(reach, 256)) + (means.search + means.patch) // 2

    def figures(self) -> dict[str, Any]:
        """Describe the noise that was found and the settings that followed."""
        return {
            "noise": asdict(self.noise),
            "lambda": self.prior and self.prior.weight * self.spectra.noise_variance,
            "too_sharp": self.spectra.too_sharp,
        }

    def pieces(self, memory_gb: float | None = None) -> Iterator[tuple[Box, Image]]:
        """Yield boxes that cover the scan, with the result in each."""
        pixels = (
            int(memory_gb * 1e9 if memory_gb else working_bytes(self._device)) // _BYTES_A_PIXEL
        )
        side = math.isqrt(pixels) - 2 * self._border
        if self._device.type == "cpu":
            side = min(side, max(math.isqrt(_CACHED_PIXELS), 12 * self.reach))
        tiling = Tiling(self._scan.shape, 1, self.reach, max(side, 3 * self.reach) ** 2)
        return apply_tiled(self._restore, tiling)

    @property
    def _border(self) -> int:
        return (
            self.reach * 2 // 3 if self.prior else (self.means.search + self.means.patch) // 2 + 2
        )

    def canvas(self, box: Box) -> tuple[Tensor, Tensor, Filters]:
        """Give a box on its canvas, a mask of the pixels that were measured, and the filters."""
        values, known = self._read(box)
        shape = canvas_shape(values.shape, self._border)
        measured = torch.zeros(shape, dtype=torch.bool, device=self._device)
        measured[inside(values.shape, shape)] = torch.from_numpy(known).to(self._device)
        scan = torch.from_numpy(self._normalised(values)).to(self._device)
        return on_canvas(scan, shape), measured, self._filters_for(shape)

    def _restore(self, tile: Tile) -> Image:
        scan, measured, filters = self.canvas(tile.source)
        result = self.means(scan, filters)
        if self.prior and measured.any():
            result = Energy(scan, measured, filters, self.prior).minimum(result)
        place = inside(box_shape(tile.source), scan.shape)
        values, known = (part[place][tile.keep].cpu().numpy() for part in (result, measured))
        restored: Image = values.astype(float) * self._unit + self._offset
        return restored if known.all() else np.where(known, restored, self._scan[tile.target])

    def _filters_for(self, shape: Shape) -> Filters:
        if self._filters.shape != shape:
            self._filters = Filters.of(self.spectra, shape, self._device)
        return self._filters

    def _tuned(self, means: NonLocalMeans) -> NonLocalMeans:
        """Try the filter on a patchwork of small blocks from all over the scan."""
        blocks, known = self._sample(_TRIAL_SIDE, 4, 1)
        counted = np.zeros_like(known)
        middle = np.s_[:, _TRIAL_MARGIN:-_TRIAL_MARGIN, _TRIAL_MARGIN:-_TRIAL_MARGIN]
        counted[middle] = known[middle]
        scan, mask = (
            torch.from_numpy(np.concatenate(list(part))).to(self._device)
            for part in (self._normalised(blocks), counted)
        )
        filters = Filters.of(self.spectra, scan.shape, self._device)
        return means.tuned(scan, mask, filters)

    def _sample(self, side: int, most: int, overlap: int) -> tuple[Image, Image]:
        """Give blocks from all over the scan, and masks of their measured pixels."""
        for count in (most, 4 * most):
            read = (self._read(box) for box in spread_boxes(self._scan.shape, side, count, overlap))
            useful = list(itertools.islice((pair for pair in read if pair[1].any()), most**2))
            if useful:
                blocks, known = map(np.stack, zip(*useful))
                return blocks, known
        raise NoNoiseError

    def _read(self, box: Box) -> tuple[Image, Image]:
        values = self._finite(box)
        missing = find_padding(values, self._padding) | find_spikes(values, self.noise)
        return filled(values, missing), ~missing

    def _finite(self, box: Box) -> Image:
        values = np.asarray(self._scan[box], float)
        if not np.isfinite(values).all():
            raise UserError("The image has pixels that are NaN or infinite. Replace them first.")
        return values

    def _normalised(self, values: Image) -> Image:
        return ((values - self._offset) / self._unit).astype(np.float32)


def _check_given_noise(given: NoiseModel, own: NoiseModel, level: float) -> None:
    said, found = (math.sqrt(noise.variance(np.float64(level))) for noise in (given, own))
    if not _GIVEN_NOISE[0] * found <= said <= _GIVEN_NOISE[1] * found:
        raise UserError(
            f"--noise has an SD of {said:.3g}, but the image's is about {found:.3g}. Measure it on "
            "scans of the same bit depth and settings, or leave --noise out."
        )


def _padding_value(scan: Volume) -> float | None:
    """Give the value that forms the longest runs along the scan's borders, if there are any."""
    rows, columns = whole(scan.shape)
    ends = [(slice(0, 1), slice(size - 1, size)) for size in scan.shape]
    boxes = [(end, columns) for end in ends[0]] + [(rows, end) for end in ends[1]]
    line = np.concatenate([np.ravel(scan[box]) for box in boxes])
    edges = np.flatnonzero(np.r_[True, line[1:] != line[:-1], True])
    longest = np.diff(edges).argmax()
    return float(line[edges[longest]]) if np.diff(edges)[longest] >= 2 * PADDING_RUN else None
