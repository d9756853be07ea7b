"""Learning to denoise from single noisy images: plain Noise2Void, and with a noise model."""

import math
from typing import cast

import torch
from torch import Tensor

from emrestore.contract.errors import UserError
from emrestore.contract.options.training import MaskingOptions
from emrestore.learning.masking import BlindSpot, replaced
from emrestore.learning.methods.cryocare import recorrupted_error
from emrestore.learning.methods.images import ImageMethod, Paper, Setup
from emrestore.learning.networks.pyramid import PyramidNet, local_mean

# The thesis has no 3D recipe. That one is the 2D one with fewer channels and smaller patches.
_PAPER = {
    2: Paper({"channels": 96, "kernel": 3, "batch_norm": True}, 64, 128, 200, "flip transpose"),
    3: Paper({"channels": 32, "kernel": 3, "batch_norm": True}, 32, 16, 200, "flip transpose"),
}
_HALVES_INSTEAD = {
    2: "Take two exposures or scans of each field, and give them as --even and --odd.",
    3: "Use half tomograms instead: give them as --even and --odd, or give the tilt series as "
    "--input and they are made on the way.",
}


def _scored_mean(errors: Tensor, weights: Tensor) -> Tensor:
    return (errors * weights).sum() / weights.sum().clamp(min=1)


class Plain(ImageMethod):
    """Noise2Void as published: some pixels are replaced, and the network must predict them."""

    name, visits = "noise2void", 150

    def __init__(self, setup: Setup, spot: BlindSpot, scheme: str, radius: int) -> None:
        paper = _PAPER[setup.axes] if setup.is_paper else None
        super().__init__(
            setup, paper, f"plain Noise2Void ({scheme}), hiding {spot}", spot.is_square
        )
        self._spot, self._scheme, self._radius = spot, scheme, radius
        # The thesis scores one pixel in 64. Our recipe has far fewer steps, so it scores more.
        self._spacing = {2: 8, 3: 4}[setup.axes] if paper else {2: 5, 3: 3}[setup.axes]

    def _prepare(self, patches: Tensor, generator: torch.Generator) -> Tensor:
        images, weights = patches.split(1, dim=1)
        masks = self._spot.draw(images, self._spacing, generator)
        inputs = replaced(images, masks, self._scheme, self._radius, generator)
        return torch.cat([inputs, images, weights * masks[0]], dim=1)

    def _error(self, samples: Tensor, fraction: float | None) -> Tensor:
        inputs, images, weights = samples.split(1, dim=1)
        return _scored_mean((self.network(inputs) - images).square(), weights)


class Posterior(ImageMethod):
    """Noise2Void that gives each pixel its own value back, as far as the noise model allows.

    For a hidden pixel the network predicts a mean, and how far the pixel will lie from it. What
    the noise cannot explain of that spread is specimen, and so is that share of the pixel's own
    deviation. The network also learns to give this estimate from an image with nothing hidden, so
    that prediction takes one pass.
    """

    name, visits = "noise2void", 150
    _FIRST_TAUGHT = 0.4
    # No noise is this many standard deviations large, so a small, stark particle survives.
    _MOST_NOISE = 6.0

    def __init__(self, setup: Setup, spot: BlindSpot) -> None:
        super().__init__(
            setup, None, f"Noise2Void with a noise model, hiding {spot}", spot.is_square
        )
        self._spot = spot
        narrow = sum(reach is not None for reach in spot.reach)
        self._spacing = {1: 6, 2: 4, 3: 3}[narrow]

    def _prepare(self, patches: Tensor, generator: torch.Generator) -> Tensor:
        images, weights = patches.split(1, dim=1)
        scored, hidden = self._spot.draw(images, self._spacing, generator)
        return torch.cat([images, hidden, weights * scored], dim=1)

    def _error(self, samples: Tensor, fraction: float | None) -> Tensor:
        images, hidden, weights = samples.split(1, dim=1)
        model = self.setup.noise.model
        mean, doubt = cast(PyramidNet, self.network).with_doubt(images, hidden)
        noise = model.variance(mean.detach())
        doubt = doubt.clamp(-4, 10)
        residual, variance = images - mean, noise * doubt.exp()
        errors = residual.square() / variance + variance.log() - 2 * math.log(model.sd)
        if fraction is not None:
            # The likelihood alone would neglect edges, where the spread is large.
            errors = errors * (doubt.detach() / 2).exp()
        if fraction is None or fraction >= self._FIRST_TAUGHT:
            most = self._MOST_NOISE * noise.sqrt()
            share = torch.minimum((-doubt).exp(), self._most_removed(images, hidden, mean))
            removed = (residual * share).clamp(-most, most)
            errors = errors + (self.network(images) - (images - removed).detach()).square() / noise
        return _scored_mean(errors, weights)

    @torch.no_grad()
    def _most_removed(self, images: Tensor, hidden: Tensor, mean: Tensor) -> Tensor:
        """Limit the share of a pixel's deviation that counts as noise, so that no ripple inverts.

        A blind prediction turns a ripple as fine as its spot upside down, which shows as stripes
        or a checkerboard. The pixel's own value must at least cancel that.
        """
        ripple = self._spot.ripple(images) * (self.setup.noise.model.sd / 2)
        moved = cast(PyramidNet, self.network).with_doubt(images + ripple, hidden)[0]
        return 1 / (1 - ((moved - mean) / ripple).clamp(max=0))


class Recorrupting(ImageMethod):
    """For white Gaussian noise: recorruption, with noise drawn from the fitted model.

    Such noise lets the error be estimated with nothing hidden, so every pixel is scored in every
    step. As the added noise shrinks, the loss nears Stein's estimate of the true error.
    """

    name = "noise2void"
    _FIRST_SHARE, _LAST_SHARE = 0.7, 0.1

    def __init__(self, setup: Setup) -> None:
        super().__init__(
            setup, None, "recorruption, since white Gaussian noise needs no blind spot"
        )

    def _prepare(self, patches: Tensor, generator: torch.Generator) -> Tensor:
        images, weights = patches.split(1, dim=1)
        variance = self.setup.noise.model.variance(local_mean(images, weights)) * weights
        noise = torch.randn(images.shape, generator=generator, device=images.device)
        return torch.cat([images, noise * variance.sqrt(), weights], dim=1)

    def _error(self, samples: Tensor, fraction: float | None) -> Tensor:
        images, noise, weights = samples.split(1, dim=1)
        done = 1 if fraction is None else fraction
        share = self._FIRST_SHARE + (self._LAST_SHARE - self._FIRST_SHARE) * done
        errors = recorrupted_error(self.network, images, noise, share)
        return torch.mean(errors * weights) / self.setup.noise.model.sd**2


def choose_noise2void(
    setup: Setup, options: MaskingOptions, name: str
) -> tuple[ImageMethod, list[str]]:
    """Set up the method that the options and the noise call for. Also gives warnings."""
    noise, axes, notes = setup.noise, setup.axes, []
    is_plain = setup.is_paper or options.masking != "auto"
    spot = noise.blind_spot
    if options.blind_spot != "auto" or is_plain:
        shape = options.blind_spot.replace("auto", "pixel")
        spot = BlindSpot.named(shape, options.blind_radius, axes)
        if any((given or 0) < needed for given, needed in zip(spot.reach, noise.reach)):
            notes.append(
                f"The noise is correlated beyond the blind spot, which is {spot}, so some of it "
                "will stay and look like structure. The default preset and masking cover it."
            )
    elif not noise.can_be_hidden or (axes == 3 and noise.share_where_flat < 0.1):
        raise UserError(
            f"The noise of {name} is correlated too far in every direction, as by interpolation "
            "or a low-pass filter, or there is next to none. Noise2Void would return it as "
            f"structure. {_HALVES_INSTEAD[axes]}"
        )
    elif noise.share_where_flat < 0.1:
        notes.append(
            "Little noise was found, so little is removed. If the images were filtered or "
            f"enlarged, give the raw ones. Otherwise: {_HALVES_INSTEAD[axes]}"
        )
    elif axes == 3 and spot.reach.count(None) == 2:
        notes.append(
            "The noise is correlated in 3D, as in a reconstructed tomogram, so whole planes are "
            f"hidden and fine detail is lost. {_HALVES_INSTEAD[axes]}"
        )
    if is_plain:
        scheme = options.masking.replace("auto", "ups")
        return Plain(setup, spot, scheme, options.masking_radius), notes
    if options.blind_spot == "auto" and noise.is_white and noise.is_gaussian:
        return Recorrupting(setup), notes
    return Posterior(setup, spot), notes
