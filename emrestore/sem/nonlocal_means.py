"""NLMS-SC: non-local means for signal-dependent, correlated noise (Roels et al. 2016, eq. 4).

Patches are compared once the noise is white and of one variance, and the scan's own values are
averaged. Two things are added. The comparison leaves out frequencies that hold only noise. And a
pixel's own vote is its Wiener estimate, which is the better one in texture, where no patch repeats.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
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

# In units of the squared distance that noise gives two equal patches, which is itself forgiven.
_H_SQUARED = 24
_OWN_WEIGHTS = 2.0 ** np.arange(-5, 11)
# Sharp outlines on plain ground want the smaller h.
_STRENGTHS = (1.0, 0.5)
_PROBE = 0.05


@dataclass(frozen=True)
class NonLocalMeans:
    """The filter's settings."""

    patch: int = 5
    search: int = 11
    #: A factor on h.
    strength: float = 1.0
    #: The weight of a pixel's own vote. A neighbour with an equal patch has 1.
    own_weight: float = 64.0

    def __call__(self, scan: Tensor, filters: Filters) -> Tensor:
        """Filter a canvas."""
        return _mean(*self._votes(scan, filters), self.own_weight)

    def tuned(self, scan: Tensor, counted: Tensor, filters: Filters) -> "NonLocalMeans":
        """Find the least error over the `counted` pixels, by Stein's unbiased estimate of it."""
        white = np.random.default_rng(0).standard_normal(scan.shape, np.float32)
        noise = filtered(torch.from_numpy(white).to(scan), filters.colour.sqrt())
        noise *= filters.noise.variance(filtered(scan, filters.gain)).sqrt()
        risks = {}
        for strength in _STRENGTHS:
            trial = replace(self, strength=strength)
            votes = trial._votes(scan, filters), trial._votes(scan + _PROBE * noise, filters)
            for weight in _OWN_WEIGHTS.tolist():
                result, probed = (_mean(*each, weight) for each in votes)
                risk = (result - scan) ** 2 + 2 / _PROBE * noise * (probed - result)
                risks[replace(trial, own_weight=weight)] = float((risk * counted).sum())
            best = min(risks, key=risks.__getitem__)
            # In texture, where a pixel's own vote prevails, h matters little.
            if best.own_weight > 16:
                break
        return best

    def _votes(self, scan: Tensor, filters: Filters) -> tuple[Tensor, Tensor, Tensor]:
        """Give each pixel's own vote, its neighbours' weighted sum, and the sum of the weights."""
        guide = filtered(stabilised(scan, filters.noise), (filters.gain / filters.colour).sqrt())
        h_squared = _H_SQUARED * self.strength**2
        guide /= (2 * filters.gain.mean() * self.patch**2 * h_squared).sqrt()
        values, start = scan.flatten(), scan.new_tensor(1 + 1 / h_squared)
        total, weights = torch.zeros_like(values), torch.zeros_like(values)
        summed = partial(box_sum, side=self.patch, width=scan.shape[1])
        offsets = half_window(self.search)
        for step, distance in patch_distances(guide, offsets, summed, self.patch // 2):
            weight = similarity(torch.sub(start, distance, out=distance))
            total[:-step].addcmul_(weight, values[step:])
            total[step:].addcmul_(weight, values[:-step])
            weights[:-step].add_(weight)
            weights[step:].add_(weight)
        return filtered(scan, filters.gain), total.view_as(scan), weights.view_as(scan)


def _mean(own: Tensor, total: Tensor, weights: Tensor, own_weight: float) -> Tensor:
    return total.add(own, alpha=own_weight).div_(weights + own_weight)
