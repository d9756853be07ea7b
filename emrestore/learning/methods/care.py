"""Learning from pairs of images: CARE on fast and slow scans, and cryoCARE on projections."""

import torch
from torch import Tensor

from emrestore.learning.methods.cryocare import recorrupted_error
from emrestore.learning.methods.images import ImageMethod, Paper, Setup


class Supervised(ImageMethod):
    """SEM-CARE: predicting the slow scan from the fast one."""

    name, visits = "care", 100
    _PAPER = Paper({"channels": 32, "kernel": 5}, patch=128, batch=16, epochs=100)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, self._PAPER if setup.is_paper else None, "CARE on registered pairs")

    def _error(self, samples: Tensor, fraction: float | None) -> Tensor:
        fast, slow, weights = samples.split(1, dim=1)
        errors: Tensor = self.network(fast) - slow
        return torch.mean(weights * (errors.abs() if self.setup.is_paper else errors.square()))


class NoisyPairs(ImageMethod):
    """cryoCARE on two noisy images of each field.

    The published recipe is Noise2Noise. Ours recorrupts, as for tomograms, unless the two are
    neighbouring tilts, whose difference holds signal.
    """

    _PAPER = Paper({"channels": 32, "kernel": 3}, patch=128, batch=16, epochs=100)
    _LAST_SHARE = 0.3

    def __init__(self, setup: Setup, same_view: bool) -> None:
        pairs = "even and odd images" if same_view else "neighbouring tilts"
        super().__init__(setup, self._PAPER if setup.is_paper else None, f"cryoCARE on {pairs}")
        self.name = "cryocare-pairs" if same_view else "cryocare-tilts"
        self._recorrupts = same_view and not setup.is_paper
        self.applied_to = "halves" if same_view and setup.is_paper else "mean"

    def _error(self, samples: Tensor, fraction: float | None) -> Tensor:
        first, second, weights = samples.split(1, dim=1)
        done = 1 if fraction is None else fraction
        share = 1 + (self._LAST_SHARE - 1) * done * self._recorrupts
        errors = recorrupted_error(self.network, (first + second) / 2, (first - second) / 2, share)
        return torch.mean(weights * errors)
