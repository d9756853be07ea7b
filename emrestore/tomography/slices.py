"""Slices across the tilt axis as 2D problems: their projection, and agreement with data."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

from emrestore.contract.geometry import TiltGeometry
from emrestore.contract.tilt_series import RampFilter
from emrestore.contract.volumes import Shape
from emrestore.tomography.filters import ramp_filter, view_weights
from emrestore.tomography.projection import Projector

# What lies beside a slab is taken to be alike over about so many voxels.
_OUTSIDE_GRAIN = 8.0


class Slices:
    """Maps between `(batch, z, x)` slices and their `(batch, view, cell)` sinograms."""

    def __init__(self, lines: NDArray[np.float64], shape: Shape, cells: int) -> None:
        """`lines` is `(view, 3)`: from a pixel's indices `(x, z, 1)` to its detector cell."""
        self.lines, self.shape, self.cells = lines, shape, cells
        self._projector = functools.lru_cache(maxsize=4)(self._new_projector)

    @classmethod
    def centred(cls, angles_deg: Sequence[float], shape: Shape, cells: int) -> "Slices":
        """Turn the slices about their exact centre, which is seen at the detector's."""
        turns = np.deg2rad(angles_deg)
        steps = np.column_stack([np.cos(turns), np.sin(turns)])
        start = (cells - 1) / 2 - steps @ (np.array(shape[::-1]) - 1) / 2
        return cls(np.column_stack([steps, start]), shape, cells)

    @property
    def angles_rad(self) -> NDArray[np.float64]:
        """Each view's tilt."""
        return np.asarray(np.arctan2(self.lines[:, 1], self.lines[:, 0]), np.float64)

    def project(self, slices: Tensor) -> Tensor:
        """Sum slices along each view's rays."""
        result: Tensor = _Linear.apply(slices, self._projector(len(slices)), True)
        return result

    def back_project(self, sinograms: Tensor) -> Tensor:
        """Apply the adjoint of `project`."""
        result: Tensor = _Linear.apply(sinograms, self._projector(len(sinograms)), False)
        return result

    def filtered(self, sinograms: Tensor) -> Tensor:
        """Weigh sinograms so that their back-projection is in the slices' units."""
        order = np.argsort(self.angles_rad)
        weights = np.empty(len(order))
        weights[order] = view_weights(self.angles_rad[order]) * self.gap_rad
        rows = ramp_filter(sinograms, RampFilter(cutoff=None), per_pixel=True)
        return rows * torch.tensor(weights[:, None]).to(rows)

    @property
    def gap_rad(self) -> float:
        """The mean angle between neighbouring views."""
        return float(np.ptp(self.angles_rad)) / max(1, len(self.lines) - 1) or math.pi

    @functools.cached_property
    def _finer(self) -> "Slices":
        x, z, start = self.lines.T
        lines = np.column_stack([x, z, 2 * start - (x + z) / 2])
        return Slices(lines, (2 * self.shape[0], 2 * self.shape[1]), 2 * self.cells - 1)

    def measure(self, slices: Tensor) -> Tensor:
        """Project on a grid twice as fine, so that no method is trained on its own projector."""
        fine = interpolate(slices[:, None], scale_factor=2, mode="bilinear")[:, 0]
        return self._finer.project(fine)[..., ::2] / 2

    def _new_projector(self, batch: int) -> Projector:
        matrices = np.zeros((1, 1, len(self.lines), 2, 4))
        matrices[..., 0, [0, 2, 3]], matrices[..., 1, 1] = self.lines, 1
        shape = self.shape[0], batch, self.shape[1]
        return Projector(TiltGeometry(shape, (batch, self.cells), matrices))


class _Linear(torch.autograd.Function):
    """Projection or back-projection, whose gradient is the other."""

    @staticmethod
    def forward(context: Any, values: Tensor, projector: Projector, projects: bool) -> Tensor:
        context.other = projector, not projects
        apply = projector.project if projects else projector.back_project
        return apply(values.float().transpose(0, 1)).transpose(0, 1).contiguous()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, None, None]:
        return _Linear.apply(gradients[0], *context.other), None, None


class Agreement:
    """Moves slices towards their measured sinograms, as far as the noise warrants.

    The specimen is either an object that lies wholly in the slices, perhaps within their inscribed
    circle, or a slab that goes on beyond their sides.
    """

    def __init__(
        self, slices: Slices, is_slab: bool, is_round: bool, device: torch.device, batch: int
    ) -> None:
        self.slices = slices
        self.support = (circle(slices.shape) if is_round else torch.ones(slices.shape)).to(device)
        #: `(view, cell)`: each ray's length in the slices, and in an endless slab.
        self.lengths = slices.project(self.support.expand(batch, -1, -1))[0]
        cosines = np.maximum(np.abs(slices.lines[:, :1]), 0.1)
        self.slab_lengths = torch.tensor(is_slab * slices.shape[0] / cosines).to(self.lengths)
        outside = (self.slab_lengths - 1.1 * self.lengths).clamp(min=0)
        self._outside_variance = outside * _OUTSIDE_GRAIN
        self._length = float((self.lengths**2).sum() / self.lengths.sum())
        self._padded = 2 ** math.ceil(math.log2(1.25 * slices.cells))
        # A ray's own length weighs a frequency, and so do the views that overlap at it.
        frequency = torch.fft.rfftfreq(self._padded, device=device)
        overlap = 1 / (frequency * slices.gap_rad + 1 / (len(slices.lines) * self._length))
        blur = (2 + torch.cos(2 * math.pi * frequency)) / 3
        self._gains = blur * (overlap**2 + self._length**2).sqrt()

    def correction(
        self, estimate: Tensor, sinograms: Tensor, noise: Tensor, trust: Tensor, steps: int
    ) -> Tensor:
        """Give what to add to an estimate, after some steps of conjugate gradients.

        With the projector A, that is Aᵀ (A Aᵀ + M)⁻¹ (sinograms - A estimate). The diagonal M is
        the rays' variance over the estimate's. Its three parts, from each slice's `noise`, from the
        projector's own error and from what lies outside, are scaled by the exponents in `trust`.
        """
        slices, scales = self.slices, trust.exp()
        even = scales[0] * noise[:, None, None] ** 2 + scales[1] * 0.01 * self._length
        variance = even + scales[2] * self._outside_variance
        balance = ((self._length + even) / (self.lengths + variance)).clamp(max=4).sqrt().detach()
        gains = 1 / (self._gains + even.detach())

        def conditioned(rows: Tensor) -> Tensor:
            spectra = torch.fft.rfft(rows * balance, self._padded) * gains
            return torch.fft.irfft(spectra, self._padded)[..., : slices.cells] * balance  # type: ignore[no-any-return]

        def dot(first: Tensor, second: Tensor) -> Tensor:
            return (first * second).sum((1, 2), keepdim=True) + 1e-20

        residual, total = sinograms - slices.project(estimate * self.support), 0 * estimate
        direction, previous = 0 * residual, None
        for step in range(steps):
            shaped = conditioned(residual)
            size = dot(residual, shaped)
            direction = shaped if previous is None else shaped + size / previous * direction
            smeared, previous = slices.back_project(direction) * self.support, size
            rate = size / (dot(smeared, smeared) + dot(direction, variance * direction))
            total = total + rate * smeared
            if step < steps - 1:
                residual = residual - rate * (slices.project(smeared) + variance * direction)
        return total


def circle(shape: Shape) -> Tensor:
    """Give 1 on the pixels of the largest centred circle, and 0 on the others."""
    z, x = (torch.arange(size) - (size - 1) / 2 for size in shape)
    return (torch.hypot(z[:, None], x) <= (min(shape) - 1) / 2 + 1e-3).float()


def noise_level(sinograms: Tensor) -> Tensor:
    """Estimate each sinogram's noise SD, from its fourth differences along the detector."""
    differences = sinograms.diff(n=min(4, sinograms.shape[-1] - 1))
    return differences.flatten(1).abs().mean(1) * math.sqrt(math.pi / 2 / 70)


def noise_over_signal(sinograms: Tensor) -> Tensor:
    """Estimate each sinogram's noise SD over that of the rest, up to 10."""
    share = (noise_level(sinograms) / sinograms.flatten(1).std(1).clamp(min=1e-30)).clamp(max=0.995)
    return share / (1 - share**2).sqrt()


def flatness(sinograms: Tensor) -> Tensor:
    """Give each sinogram's mean over its spread, which is high on a bright background."""
    values = sinograms.flatten(1)
    return values.mean(1).abs() / values.std(1).clamp(min=1e-30)
