"""Whole-frame alignment of a movie, on low frequencies only.

The shifts maximise the likelihood of one specimen under Gaussian noise, with the signal-to-noise
ratio of each ring taken from the movie. A smoothness prior, whose strength also comes from the
movie, steadies frames that are too faint to be placed alone.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emrestore.tomography.drift import smoothed

#: Gives frame `index` as a float32 `(y, x)` tensor.
Frames = Callable[[int], Tensor]
_RINGS = 24
_TAPER = 0.04
#: Larger frames are binned before their transform, so that the band ends by 2/3 of Nyquist.
_MOST_UNBINNED = 2**21
#: In standard deviations: a correlation peak's height, and its lead over staying in place.
_PEAK_SIGMAS, _BETTER_SIGMAS = 5.5, 4.5
_MOST_STEPS, _SETTLED_PIXELS = 20, 0.01


@dataclass(frozen=True)
class Alignment:
    """Where the specimen is in each frame, about its mean position."""

    #: `(frame, 2)` as y and x, in pixels.
    drift: NDArray[np.float64]
    #: The standard error of a position. None if the frames have too little in common to tell.
    error_pixels: float | None


def align(frame: Frames, count: int, band: float) -> Alignment:
    """Measure the drift from frequencies below `band` cycles a pixel."""
    spectra = _Spectra(frame, count, band)
    drift, error = spectra.search(), None
    for _ in range(_MOST_STEPS):
        earlier, (drift, error) = drift, spectra.improve(drift)
        if np.abs(drift - earlier).max() < max(_SETTLED_PIXELS, 0.1 * (error or 0)):
            break
    return Alignment(drift, error)


def phase_ramps(frequencies: Tensor, shifts: NDArray[np.float64]) -> Tensor:
    """Give the `(shift, frequency)` factors that move content back by each shift, along an axis."""
    angles = 2 * math.pi * torch.as_tensor(shifts, device=frequencies.device)[:, None] * frequencies
    return torch.polar(torch.ones_like(angles), angles).to(torch.complex64)


def low_rows(spectrum: Tensor, rows: int) -> Tensor:
    """Keep so many of a spectrum's rows, those of the lowest frequency, in the same order."""
    return torch.cat([spectrum[: (rows + 1) // 2], spectrum[len(spectrum) - rows // 2 :]])


class _Spectra:
    """The frames' Fourier coefficients inside the band."""

    def __init__(self, frame: Frames, count: int, band: float) -> None:
        self.count, finest = count, []
        for index in range(count):
            image = frame(index)
            factor = max(1, int(1 / (3 * band))) if image.numel() > _MOST_UNBINNED else 1
            image = _binned(image, factor)
            if index == 0:
                self._lay_out(image, factor, band)
            image -= image.mean()
            _taper(image)
            spectrum = torch.fft.rfft2(image)
            self.values[index] = low_rows(spectrum[:, : len(self.x)], len(self.y))
            finest.append(spectrum[1:, min(-3, -spectrum.shape[1] // 12) : -1].clone())
        self.pattern = _fixed_pattern(finest)
        self.power = functools.reduce(torch.add, map(_power, self.values))
        self.ring_power = self._by_ring(self.power) / count

    def _lay_out(self, image: Tensor, factor: int, band: float) -> None:
        self.field = np.array(image.shape) * factor
        self.grid = [max(4, 2 * math.ceil(band * side)) for side in self.field]
        device = image.device
        self.y = torch.fft.fftfreq(self.grid[0], self.field[0] / self.grid[0], device=device)
        self.x = torch.fft.rfftfreq(self.grid[1], self.field[1] / self.grid[1], device=device)
        shape = (self.count, len(self.y), len(self.x))
        self.values = image.new_empty(shape, dtype=torch.complex64)
        rings = min(_RINGS, min(self.grid) // 4)
        self.rings = (torch.hypot(self.y[:, None], self.x) * (rings / band)).long().clamp(max=rings)
        # The axes hold the camera's row and column patterns. They join the unused last ring.
        self.rings[0], self.rings[:, 0] = rings, rings
        self.sizes = torch.bincount(self.rings.flatten())[:rings].clamp(min=1)

    def _by_ring(self, values: Tensor) -> Tensor:
        sums = torch.bincount(self.rings.flatten(), values.flatten().double())
        return sums[:-1] / self.sizes

    def _spread(self, by_ring: Tensor) -> Tensor:
        return torch.cat([by_ring, by_ring.new_zeros(1)]).float().take(self.rings)

    def _weights(self, signal: Tensor) -> tuple[Tensor, Tensor]:
        """Give each coefficient's weight, and each ring's noise, for a frame's signal power."""
        floor = 1e-3 * self.ring_power + 1e-5 * self.ring_power.mean() + 1e-30
        noise = torch.maximum(self.ring_power - signal, floor)
        return signal / (noise + self.count * signal) / noise, noise

    def search(self) -> NDArray[np.float64]:
        """Place the frames roughly, from the middle outwards, each against those before it."""
        drift, middle = np.zeros((self.count, 2)), self.count // 2
        # Before alignment, signal shows only as power above the level at the band's edge.
        edge = self.ring_power[-max(1, len(self.sizes) // 4) :].mean()
        signal = self.ring_power - edge * (1 + 1 / (self.count * self.sizes).sqrt())
        fallback = 1e-3 * edge * torch.linspace(1, 0.1, len(signal), device=signal.device) ** 2
        by_ring = self._weights(torch.maximum(signal, fallback))[0]
        weights = self._spread(by_ring / by_ring.max().clamp(min=1e-300))
        total, ramps = self.values[middle].clone(), torch.ones_like(self.values[0])
        for index in sorted(range(self.count), key=lambda index: abs(index - middle))[1:]:
            near = drift[index - int(np.sign(index - middle))]
            cross = (self.values[index] * total.conj() - self.pattern * ramps.conj()) * weights
            drift[index] = self._peak(cross, near)
            along_y, along_x = self._ramps(drift[index : index + 1])
            ramp = along_y.T * along_x
            total.addcmul_(self.values[index], ramp)
            ramps += ramp
        return np.asarray(drift - drift.mean(axis=0))

    def _peak(self, cross: Tensor, near: NDArray[np.float64]) -> NDArray[np.float64]:
        """Give the position of a correlation's peak if it is a sure one, and otherwise `near`."""
        correlation = torch.fft.irfft2(cross, s=self.grid)
        flat = correlation.flatten()
        best = np.array(divmod(int(flat.max(0).indices), self.grid[1]))
        spread = flat[:: 1 + len(flat) // 30_000].abs().median() / 0.6745
        stay = np.rint(near / self.field * self.grid).astype(int) % self.grid
        top, here = (float(correlation[y, x] / spread) for y, x in (best, stay))
        if not (top > _PEAK_SIGMAS and top**2 - max(0, here) ** 2 > _BETTER_SIGMAS**2):
            return near
        around = (best[:, None] + np.arange(-1, 2)) % np.array(self.grid)[:, None]
        lines = torch.stack([correlation[around[0], best[1]], correlation[best[0], around[1]]])
        before, middle, after = lines.double().cpu().numpy().T
        place = best + 0.5 * (after - before) / np.maximum(2 * middle - before - after, 1e-300)
        return np.asarray(((place / self.grid + 0.5) % 1 - 0.5) * self.field)

    def _ramps(self, drift: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
        return phase_ramps(self.y, drift[:, 0]), phase_ramps(self.x, drift[:, 1])

    def improve(self, drift: NDArray[np.float64]) -> tuple[NDArray[np.float64], float | None]:
        """Take one Newton step, and give the new drift with its standard error."""
        count, (along_y, along_x) = self.count, self._ramps(drift)
        total, work = torch.zeros_like(self.values[0]), torch.empty_like(self.values[0])
        for values, y, x in zip(self.values, along_y, along_x):
            total.addcmul_(torch.mul(values, x, out=work), y[:, None])
        ramps = along_y.T @ along_x
        shared = _power(total) - self.power - self.pattern * (_power(ramps) - count)
        shared /= count * (count - 1)
        doubt = self.ring_power / (count * (count - 1) * self.sizes).sqrt()
        by_ring, noise = self._weights(_sure_signal(self._by_ring(shared), doubt))
        weights = self._spread(by_ring)
        # The curvature of one frame's log likelihood, and the variance of its slope.
        curvature = 2 * (count - 1) * self._moments(weights * shared)
        others = (count - 1) * self._spread(self.ring_power) + (count - 1) * (count - 2) * shared
        variance = 2 * self._moments(weights**2 * self._spread(noise) * others)
        turns = [2 * math.pi * axis for axis in (self.y, self.x)]
        columns = torch.stack([along_x, along_x * turns[1]], dim=-1)
        reference = (weights * total).conj().resolve_conj()
        sums = torch.stack(
            [torch.mul(v, reference, out=work) @ c for v, c in zip(self.values, columns)]
        )
        sums -= self.pattern * torch.einsum("yx,fxc->fyc", (weights * ramps).conj(), columns)
        sums *= along_y[..., None]
        slopes = torch.stack([(sums[..., 0] * turns[0]).sum(1), sums[..., 1].sum(1)], dim=1)
        gradient = -2 * slopes.imag.double().cpu().numpy()
        # A specimen of filaments fixes one direction well, and the other hardly at all.
        strengths, axes = np.linalg.eigh(curvature)
        variances = np.einsum("ia,ij,ja->a", axes, variance, axes)
        height = float((weights * shared).sum()) * 2 * (count - 1)
        placed, errors = np.zeros_like(drift), []
        for axis, strength, scatter in zip(axes.T, strengths, variances):
            if not (strength > 0 and scatter > 0 and height * count > 30):
                continue
            # A step stays inside the peak, where the likelihood is still a parabola.
            reach = math.sqrt(height / strength)
            error = math.sqrt(scatter) / strength
            step = gradient @ axis * (count - 1) / (count * strength)
            limit = max(reach, 4 * error)
            path, left = smoothed(drift @ axis + step.clip(-limit, limit), error)
            placed += np.outer(path, axis)
            errors.append(left)
        return placed, math.hypot(*errors) if errors else None

    def _moments(self, values: Tensor) -> NDArray[np.float64]:
        """Give the 2×2 second moments over frequency, in radians a pixel."""
        y, x = self.y, self.x
        mixed = y @ values @ x
        moments = [values.sum(1) @ y**2, mixed, mixed, values.sum(0) @ x**2]
        return np.array((4 * math.pi**2 * torch.stack(moments).reshape(2, 2)).tolist())


def _fixed_pattern(finest: list[Tensor]) -> float:
    """Give the power that all frames share at the finest scale, which is fixed to the camera.

    It would pull every shift to zero, so it is taken out of each correlation.
    """
    third = math.ceil(len(finest) / 3)
    early, late = (torch.stack(part).mean(0) for part in (finest[:third], finest[-third:]))
    far = (early * late.conj()).real
    near = sum((a * b.conj()).real for a, b in itertools.pairwise(finest)) / (len(finest) - 1)

    def sure(values: Tensor) -> float:
        return max(0, float(values.mean() - 2 * values.std() / math.sqrt(values.numel())))

    # Neighbours that share more than distant frames show a specimen at this scale.
    return max(0, sure(far) - 10 * sure(near - far)) if len(finest) > 2 else 0.0


def _sure_signal(signal: Tensor, doubt: Tensor) -> Tensor:
    """Pool each ring with the next ones until their signal is sure, and drop what never is.

    A fine ring that has signal only by chance would get weight, and pull the frames its way.
    """
    values, precisions = signal.cpu().numpy(), doubt.clamp(min=1e-100).cpu().numpy() ** -2
    sure, start = np.zeros_like(values), 0
    for stop in range(1, len(values) + 1):
        pool = slice(start, stop)
        mean = np.average(values[pool], weights=precisions[pool])
        if mean * precisions[pool].sum() ** 0.5 > 3:
            sure[pool], start = mean, stop
    return torch.as_tensor(sure, device=signal.device)


def _power(values: Tensor) -> Tensor:
    return torch.addcmul(values.real.square(), values.imag, values.imag)


def _binned(image: Tensor, factor: int) -> Tensor:
    """Sum blocks of pixels into a new tensor. Strided sums are faster than pooling."""
    height, width = (side // factor * factor for side in image.shape)
    if factor == 1:
        return image.clone()
    rows = image[0:height:factor, :width] + image[1:height:factor, :width]
    for start in range(2, factor):
        rows += image[start:height:factor, :width]
    binned = rows[:, 0::factor] + rows[:, 1::factor]
    for start in range(2, factor):
        binned += rows[:, start::factor]
    return binned


def _taper(image: Tensor) -> None:
    """Fade the borders, whose jump would otherwise be a feature that never moves."""
    for view in (image, image.T):
        width = max(2, round(_TAPER * len(view)))
        ramp = torch.linspace(0, math.pi / 2, width + 2, device=image.device)[1:-1, None].sin() ** 2
        view[:width] *= ramp
        view[-width:] *= ramp.flip(0)
