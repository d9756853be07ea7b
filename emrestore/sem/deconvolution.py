"""NLMS-SCD: the MAP estimate under a non-local prior (Roels et al. 2016, equation 6).

The energy is |C⁻¹ (y - H x) / D|² + λ Σ w_ij (x_i - x_j)². With white noise of one variance that is
the paper's; otherwise the misfit is weighed by the paper's own noise model, equation 1.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from emrestore.sem.canvas import (
    Filters,
    box_sum,
    filtered,
    half_window,
    patch_distances,
    similarity,
    stabilised,
)

_SEARCH = 7
_MAX_STEPS = 200
# The error that is left, in standard deviations of the noise.
_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Prior:
    """The prior's settings. How they follow from the spectra was fitted on simulated scans."""

    #: The paper's λ, for weights that add up to about 1 at each pixel.
    weight: float
    h_squared: float
    #: Weights fall with this power of the squared distance between two pixels.
    falloff: float
    #: The squared difference of neighbours in the guide, from noise alone and on average.
    noise_contrast: float
    mean_contrast: float
    #: What a mirrored pixel beyond a border counts for, against a measured one.
    guessed_weight: float

    @classmethod
    def suited_to(cls, filters: Filters, smoothing: float = 1.0) -> "Prior":
        """Match the prior to the specimen's power at the frequencies where noise overtakes it."""
        spectra, gain = filters.spectra, filters.gain
        squared = (filters.ky**2 + filters.kx**2).clamp(min=1e-4)
        turning = gain * (1 - gain) + 1e-12
        turning /= turning.sum()
        power = float((turning * (filters.specimen * squared).log()).sum())
        slope = float((turning * spectra.slope * squared / (squared + spectra.knee**2)).sum())
        steepness = min(1, max(-1, slope - 3))
        band = min(2, max(-2, math.log(gain.mean()) + 2.5))
        contrast = _guide_filter(filters) ** 2 * (2 - filters.ky.cos() - filters.kx.cos())
        signal = filters.specimen * filters.transfer**2 / spectra.noise_variance
        noise_contrast = float((contrast * filters.colour).mean()) + 1e-20
        return cls(
            smoothing * math.exp(1.24 + 0.34 * band + 0.07 * band**2 + 0.11 * steepness - power),
            math.exp(2.02 - 0.22 * band),
            0.05 + 0.95 * band + 0.41 * steepness,
            noise_contrast,
            noise_contrast + float((contrast * signal).mean()),
            # It is as wrong as the specimen is varied. With no weight, the solver would crawl.
            1 / min(500, max(10, float(signal.mean()))),
        )

    def links(self, scan: Tensor, filters: Filters) -> dict[int, Tensor]:
        """Give λ w between each pixel and the one a step further on, for each step."""
        guide = filtered(stabilised(scan, filters.noise), _guide_filter(filters))
        width, offsets = scan.shape[1], half_window(_SEARCH)

        def summed(squares: Tensor) -> Tensor:
            """Average over a patch of 9×9, whose middle 3×3 counts as much as the whole."""
            small = box_sum(squares, 3, width)
            middle = small[3 * (width + 1) : -3 * (width + 1)]
            return box_sum(small, 3, width, 3).add_(middle, alpha=9).div_(162)

        links = dict(patch_distances(guide, offsets, summed, 4))
        floor = 2 * self.noise_contrast
        contrast = torch.full_like(scan.flatten(), floor)
        for step in (1, width):
            contrast[:-step].add_(links[step], alpha=0.5)
        degree = torch.zeros_like(contrast)
        for (y, x), (step, link) in zip(offsets, links.items(), strict=True):
            link.div_(contrast[step:] + contrast[:-step]).mul_(-2 / self.h_squared).add_(1)
            similarity(link).add_(1e-4).mul_((y * y + x * x) ** -self.falloff)
            degree[step:].add_(link)
            degree[:-step].add_(link)
        # Like equation 4, the weights are normalised. Calm regions then get more than busy ones.
        calm = contrast.reciprocal_().mul_(self.mean_contrast + floor).sqrt_()
        scale = calm.mul_(self.weight).div_(degree).sqrt_()
        for step, link in links.items():
            link.mul_(scale[step:]).mul_(scale[:-step])
        return links


def _guide_filter(filters: Filters) -> Tensor:
    """Give Wiener's deconvolution, cut off early. Its patches tell which pixels are alike."""
    noise = filters.spectra.noise_variance * filters.colour
    wiener = filters.transfer / (filters.transfer**2 + noise / filters.specimen)
    return wiener * (filters.gain / (filters.gain + 0.3)).sqrt()


class Energy:
    """Equation 6 on a canvas. Half its gradient at x is `curvature(x) - pull`."""

    def __init__(self, scan: Tensor, measured: Tensor, filters: Filters, prior: Prior) -> None:
        self.links, self._filters = prior.links(scan, filters), filters
        mean_variance, whitening = filters.spectra.noise_variance, filters.colour.rsqrt()
        variance = filters.noise.variance(filtered(scan, filters.gain)).clamp_(mean_variance / 8)
        #: 1 / D²
        self.precision = torch.where(measured, 1, prior.guessed_weight) / variance
        self._response = filters.transfer * whitening
        self.pull = filtered(self.precision * filtered(scan, whitening), self._response)
        self._degree = torch.zeros_like(scan.flatten())
        for step, link in self.links.items():
            self._degree[step:].add_(link)
            self._degree[:-step].add_(link)

    def curvature(self, image: Tensor) -> Tensor:
        """Apply half the energy's Hessian."""
        result = filtered(filtered(image, self._response).mul_(self.precision), self._response)
        values, flat = image.flatten(), result.view(-1)
        flat.addcmul_(self._degree, values)
        for step, link in self.links.items():
            flat[:-step].addcmul_(link, values[step:], value=-1)
            flat[step:].addcmul_(link, values[:-step], value=-1)
        return result

    def minimum(self, start: Tensor) -> Tensor:
        """Descend by conjugate gradients, preconditioned with the Hessian's average in Fourier."""
        inverse, tolerance = 1 / self._average_curvature(), _TOLERANCE**2
        tolerance *= self._filters.spectra.noise_variance
        image, residual = start.clone(), self.pull - self.curvature(start)
        direction, previous = torch.zeros_like(image), 1.0
        for _ in range(_MAX_STEPS):
            error = filtered(residual, inverse)
            if _dot(error, error) <= tolerance * error.numel():
                break
            product = _dot(residual, error)
            direction, previous = error.add_(direction, alpha=product / previous), product
            bent = self.curvature(direction)
            length = product / _dot(direction, bent)
            image.add_(direction, alpha=length)
            residual.sub_(bent, alpha=length)
        return image

    def _average_curvature(self) -> Tensor:
        stencil = torch.zeros_like(self._degree)
        for step, link in self.links.items():
            stencil[step] = link.mean()
        spectrum = torch.fft.rfft2(stencil.view_as(self.pull)).real
        prior: Tensor = 2 * (spectrum[0, 0] - spectrum).clamp_(min=0)
        return self._response**2 / self._filters.spectra.noise_variance + prior


def _dot(first: Tensor, second: Tensor) -> float:
    return float((first * second).sum())
