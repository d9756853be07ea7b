"""Learning to denoise a tomogram and to fill its missing wedge, from its halves alone.

The denoiser learns as it does in `denoise`. A second network completes a denoised patch, which is
turned so that measured directions fall into the wedge. The wedge is cut out again, and that network
is scored against the halves, over what was measured alone, as in DeepDeWedge.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emrestore.contract.errors import UserError
from emrestore.contract.imaging import Imaging
from emrestore.contract.options.training import TrainingOptions
from emrestore.contract.volumes import Shape, centred, round_up
from emrestore.learning.methods.cryocare import Recorrupted, unbiased_square
from emrestore.learning.model import Model, new_network
from emrestore.learning.networks.base import Network, cropped
from emrestore.learning.networks.filling import FillingNet
from emrestore.learning.optimisers import muon_and_adam
from emrestore.learning.pairs import HalfPair
from emrestore.learning.patches import WholePatches
from emrestore.learning.training import Point
from emrestore.tomography.deconvolution import boost_response, flip_response, transfer
from emrestore.tomography.wedge import frequencies, measured_share

_AXES = (1, 2, 3)
# The orders of (z, y, x) that move the beam's axis. Each goes with any of eight flips.
_ORDERS = ((2, 1, 0), (1, 0, 2), (1, 2, 0), (2, 0, 1))
_TURN_CHOICES = (4, 4, 4, 8, len(_ORDERS))
_TURNS = math.prod(_TURN_CHOICES)
_TURN_STREAM = 3
_WEIGHT_OF_HIDDEN = 2.0
_TAPER_VOXELS = 4
# The filling is only as good as the denoising, so it has small patches for this share of a run.
_WARM_UP, _WARM_UP_SIDE = 0.4, 32
# Gold would ring through a whole patch's spectrum.
_LIMIT = 8.0


class Turn(NamedTuple):
    """Flips of some `(z, y, x)` axes, a new order of all three, and a small cyclic shift.

    A network's stride folds frequencies into one another. Without the shift, it learns to stow what
    will be cut out in the wedge that it fills, and to read that back: a fine lattice in the result.
    """

    flips: tuple[int, ...] = ()
    order: tuple[int, int, int] = (0, 1, 2)
    shift: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def numbered(cls, number: int) -> "Turn":
        """Give one of the `_TURNS`."""
        *shift, flips, order = map(int, np.unravel_index(number, _TURN_CHOICES))
        axes = tuple(axis for axis in range(3) if flips >> axis & 1)
        return cls(axes, _ORDERS[order], tuple(one - 2 for one in shift))

    def __call__(self, volumes: Tensor) -> Tensor:
        """Turn `(batch, z, y, x)` volumes."""
        flipped = volumes.flip([axis + 1 for axis in self.flips])
        return flipped.permute(0, *(axis + 1 for axis in self.order)).roll(self.shift, _AXES)


class WedgeFilling(Recorrupted):
    """The one recipe. Pairs whose imaging has a CTF are fitted through that CTF."""

    architecture = Recorrupted.architecture | {"name": "filling"}
    patch_kind = WholePatches
    network: FillingNet
    _MOST_SECONDS = 600

    def __init__(
        self,
        pairs: Sequence[HalfPair],
        options: TrainingOptions,
        device: torch.device,
        start: Model | None,
    ) -> None:
        self._rates = (0.003 if start else 0.01, 0.003 if start and start.info.wedge else 0.01)
        self._warm_up = 0 if start else _WARM_UP
        if start and not start.info.wedge:
            start = _around_denoiser(start, options.seed)
        super().__init__(pairs, options, device, start)
        self.fewest_planes = min(self._patches.shape) // self.network.stride

    def _patch_sides(self) -> Shape:
        return (self._side,) * 3

    @property
    def _default_patches(self) -> float:
        return super()._default_patches * self._side / self._short_side

    @property
    def bytes_per_sample(self) -> float:
        """The memory that one patch takes in training."""
        return self._patch_voxels * self.network.training_bytes_per_voxel

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Give each of the two networks its own."""
        both = zip(self.network.parts, self._rates, strict=True)
        return [optimiser for part, rate in both for optimiser in muon_and_adam(part, rate)]

    def draw(self, step: int) -> Tensor:
        """Give patches that share a turn, whose number follows the tomogram's."""
        samples = super().draw(step)
        samples[:, 3, 0, 0, 1] = int(self._rng(_TURN_STREAM, step).integers(_TURNS))
        return samples

    def validation_samples(self) -> Tensor:
        """Give patches that are scored on the held-out rows, with the turns in turn."""
        samples = self._held_out.clone()
        samples[:, 3, 0, 0, 1] = torch.arange(len(samples)) * 717 % _TURNS
        return samples

    def loss(self, samples: Tensor, fraction: float | None) -> Tensor:
        """Add the two networks' squared errors, in a half's variances."""
        numbers, turns = np.array(samples[:, 3, 0, 0, :2].tolist(), int).T
        total = samples.new_zeros(())
        for turn in np.unique(turns).tolist():
            chosen = np.flatnonzero(turns == turn).tolist()
            group, imagings = samples[chosen, :3], [self._pairs[n].imaging for n in numbers[chosen]]
            slab = group if fraction is None else self._slab(group, turn / (_TURNS - 1))
            if fraction is not None and fraction < self._warm_up:
                shape = tuple(group.shape[2:])
                group = cropped(group, centred(shape, [_WARM_UP_SIDE] * 3))
            denoising = self._denoising_loss(self.network.parts[0], slab, fraction)
            filling = self._filling_loss(group, imagings, Turn.numbered(turn))
            total = total + len(chosen) * (denoising + filling)
        # Most of a validation patch is not held out.
        return total / len(samples) / (samples[:, 2].mean() + 1e-6 if fraction is None else 1)

    def _slab(self, samples: Tensor, place: float) -> Tensor:
        """Cut patches down to the rows that a step of `denoise` has."""
        height = samples.shape[3]
        rows = min(height, round_up(self._short_side, self.network.stride))
        return samples.narrow(3, round(place * (height - rows)), rows)

    def _filling_loss(self, samples: Tensor, imagings: Sequence[Imaging], turn: Turn) -> Tensor:
        denoiser, filler = self.network.parts
        even, odd = samples[:, :2].clamp(-_LIMIT, _LIMIT).unbind(1)
        mean, difference, shape = (even + odd) / 2, (even - odd) / 2, tuple(even.shape[1:])
        before, after = (
            _Spectra(
                *map(torch.stack, zip(*(_spectra(i, shape, t, even.device) for i in imagings)))
            )
            for t in (Turn(), Turn(turn.flips, turn.order))
        )
        has_ctf, share = imagings[0].ctf is not None, self._share(1)
        with torch.no_grad():
            denoised = _applied(denoiser.eval(), mean + share * difference)
            denoiser.train()
            if has_ctf:
                both = (denoised, mean, difference)
                denoised, mean, difference = (_filtered(one, before.flip) for one in both)
            guess = _applied(filler, denoised)
            guess = _filtered(guess, before.transfer) if has_ctf else guess
            completed = denoised + _filtered(guess - denoised, 1 - before.measured)
            cut = _filtered(turn(completed), after.measured)
        result = _applied(filler, cut)
        result = _filtered(result, after.transfer) if has_ctf else result
        window = _window(tuple(cut.shape[1:]), cut.device)
        residual = _filtered((result - turn(mean)) * window, after.scored)
        noise = _filtered(turn(difference) * window, after.scored)
        return torch.mean(turn(samples[:, 2]) * unbiased_square(residual, noise, share))

    @torch.no_grad()
    def model(self, curve: Sequence[Point], voxel_size_angstrom: float | None) -> Model:
        """Give the trained model."""
        denoiser, filler = self.network.parts
        denoiser.measure_grid(self._typical_inputs())
        filler.measure_grid(map(denoiser.eval(), self._typical_inputs()))
        wedge = {
            "tilt_ranges_deg": sorted({pair.imaging.tilt_range_deg or () for pair in self._pairs}),
            "corrects_ctf": self._pairs[0].imaging.ctf is not None,
        }
        info = super().model(curve, voxel_size_angstrom).info
        return Model(self.network, replace(info, method="dewedge", wedge=wedge))


def _around_denoiser(start: Model, seed: int) -> Model:
    """Put an untrained second network behind a trained denoiser."""
    if start.info.architecture["name"] != Recorrupted.architecture["name"]:
        raise UserError(
            "A model of the cryocare preset cannot be fine-tuned to fill the wedge. Leave out "
            "--model: training afresh is faster than its U-Net would be."
        )
    architecture = start.info.architecture | {"name": WedgeFilling.architecture["name"]}
    network = new_network(architecture, None, seed)
    network.get_submodule("stages.0").load_state_dict(start.network.state_dict())
    return Model(network, replace(start.info, architecture=architecture))


def _applied(network: Network, volumes: Tensor) -> Tensor:
    result: Tensor = network(volumes[:, None])
    return result[:, 0].float()


class _Spectra(NamedTuple):
    """Factors for the rfft of a turned patch."""

    #: 1 outside the wedge of the unturned tomogram, which is the one that the network is to fill.
    measured: Tensor
    #: The root of the loss's weights. They are 0 in the patch's own, turned wedge.
    scored: Tensor
    #: What sets the phases right, and what then lies between the network's result and the data.
    flip: Tensor
    transfer: Tensor


@functools.lru_cache(maxsize=40)
def _spectra(imaging: Imaging, shape: Shape, turn: Turn, device: torch.device) -> _Spectra:
    tilts, ctf = imaging.tilt_range_deg or (-90, 90), imaging.ctf
    k = frequencies(tuple(shape[axis] for axis in turn.order), device)
    kz, kx = (k[turn.order.index(axis)] * (-1 if axis in turn.flips else 1) for axis in (0, 2))
    measured = measured_share(k[0], k[2], tilts, min(shape))
    known = measured_share(kz, kx, tilts, min(shape))
    scored = (known * (measured + _WEIGHT_OF_HIDDEN * (1 - measured))).sqrt()
    if ctf is None:
        return _Spectra(measured, scored, *[measured.new_ones(1, 1, 1)] * 2)
    radius = torch.stack(k).norm(dim=0) / ctf.voxel_size_angstrom
    flip = flip_response(ctf, radius)
    # The rise to the CTF's first peak reaches too far for the network. A filter undoes it.
    return _Spectra(
        measured, scored, flip, flip * transfer(ctf, radius) * boost_response(ctf, radius)
    )


def _filtered(volumes: Tensor, factors: Tensor) -> Tensor:
    spectra = torch.fft.rfftn(volumes, dim=_AXES) * factors
    result: Tensor = torch.fft.irfftn(spectra, volumes.shape[1:], dim=_AXES)
    return result


@functools.lru_cache(maxsize=8)
def _window(shape: Shape, device: torch.device) -> Tensor:
    """Fade a patch's faces, whose steps would spread the unknown wedge over the spectrum."""
    centres = (torch.arange(side, device=device) + 0.5 for side in shape)
    z, y, x = ((torch.minimum(c, c.flip(0)) / _TAPER_VOXELS).clamp(max=1) for c in centres)
    return z[:, None, None] * y[:, None] * x
