"""Measures of whether two volumes are halves of one tomogram, and of what kind.

`blocks` are `(block, 2, z, y, x)` standardised samples of the even and the odd volume.
"""

import math

import torch
from torch import Tensor

_AXES = (-3, -2, -1)


def detail_correlation(blocks: Tensor) -> float:
    """Correlate the finest detail of two volumes. It is noise, so true halves give about 0."""
    detail = blocks
    for axis in _AXES:
        if detail.shape[axis] > 2:
            detail = detail.diff(n=2, dim=axis)
    even, odd = detail.transpose(0, 1).flatten(1).double()
    return float(even @ odd / (even.norm() * odd.norm()))


def shared_structure(blocks: Tensor) -> float:
    """Say by how many standard deviations two volumes' phases agree beyond chance.

    The best of several low-pass bands counts. The coordinate planes of Fourier space are left out,
    because they hold what any two tomograms share: the slab, gradients and edge artefacts.
    """
    spectra = torch.fft.rfftn(blocks, dim=_AXES)
    agreement = torch.sgn(spectra[:, 0] * spectra[:, 1].conj()).real.sum(0)
    frequencies = _frequencies(blocks)
    radius = torch.stack(frequencies).norm(dim=0)
    telling = radius > 0
    for frequency, size in zip(frequencies, blocks.shape[-3:], strict=True):
        if size >= 8:
            telling &= frequency != 0
    bands = [agreement[telling & (radius < limit)] for limit in (0.06, 0.12, 0.25, 0.5)]
    return max(float(band.sum()) / math.sqrt(max(1, len(blocks) * len(band)) / 2) for band in bands)


def plain_correlation(volumes: Tensor) -> float:
    """Correlate `(2, z, y, x)` volumes, less their profiles along each axis."""
    for axes in ((1, 2), (1, 3), (2, 3)):
        volumes = volumes - volumes.mean(axes, keepdim=True)
    return float(torch.corrcoef(volumes.flatten(1))[0, 1])


def best_shift(blocks: Tensor) -> tuple[int, ...]:
    """Find the `(z, y, x)` shift between two volumes: zero, unless another is clearly better."""
    spectra = torch.fft.rfftn(blocks, dim=_AXES)
    phases = torch.sgn(spectra[:, 0] * spectra[:, 1].conj()).sum(0)
    correlation = torch.fft.irfftn(phases, s=blocks.shape[-3:])
    if correlation.max() - correlation[0, 0, 0] <= 10 * correlation.std(correction=0):
        return (0, 0, 0)
    peak = torch.unravel_index(correlation.argmax(), correlation.shape)
    return tuple(
        (int(i) + n // 2) % n - n // 2 for i, n in zip(peak, correlation.shape, strict=True)
    )


def mirror_axes(blocks: Tensor) -> frozenset[int]:
    """Find the axes along which a mirror leaves the noise, and so the missing wedge, as it is."""
    power = torch.fft.rfftn(blocks[:, 0] - blocks[:, 1], dim=_AXES).abs().square().sum(0)
    covariance = torch.fft.irfftn(power, s=blocks.shape[-3:])
    for axis, size in enumerate(covariance.shape):
        covariance = covariance.index_select(axis, torch.arange(-3, 4) % size)
    # The limit passes ±60° with its sampling noise, and stops a range such as -42° to 57°.
    changes = [(covariance - covariance.flip(axis)).norm() / covariance.norm() for axis in range(3)]
    return frozenset(axis for axis, change in enumerate(changes) if change < 0.2)


def views_differ(blocks: Tensor, tilt_axis: int) -> bool:
    """Tell halves made of alternate tilts: each has power where the other has none."""
    power = torch.fft.rfftn(blocks, dim=_AXES).abs().square().sum(0).movedim(tilt_axis + 1, 0)
    if len(power) < 4:
        return False
    # Two independent estimates multiply to the square of the true contrast, with no bias.
    first, second = (part.sum(0) for part in power.chunk(2))
    contrast = [(part[0] - part[1]) / part.sum(0).clamp(min=1e-20) for part in (first, second)]
    weight = (first + second).sum(0).sqrt()
    return float((contrast[0] * contrast[1] * weight).sum() / weight.sum()) > 0.04


def _frequencies(blocks: Tensor) -> tuple[Tensor, ...]:
    z, y, x = blocks.shape[-3:]
    axes = torch.fft.fftfreq(z), torch.fft.fftfreq(y), torch.fft.rfftfreq(x)
    return torch.meshgrid(*axes, indexing="ij")
