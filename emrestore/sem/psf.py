"""Measuring the PSF on edges (Roels et al. 2016, section III)."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from emrestore.contract.errors import UserError
from emrestore.contract.options.sem import MAX_SIGMA_PX
from emrestore.sem.blur import APERTURE_VARIANCE, Blur, blurred
from emrestore.sem.edge_fit import Detector, EdgeFit, Step, airy_step, gaussian_step
from emrestore.sem.edges import Edges, Outline, cut_edges, outline
from emrestore.sem.noise import NoiseModel
from emrestore.sem.registration import Image

_WAY_OUT = (
    "The PSF is measured on sharp steps between two even levels, such as a milled cross or a knife "
    "edge. Padding and overlays are none, and may hide real ones: crop them off. "
    "Without such an image, give deconvolve a --sigma."
)
_LEAST_EDGES = 3
_MOST_CLIPPED = 0.7
# The fit goes no lower. A pixel's own aperture is 0.29.
_LEAST_VARIANCE = 0.04
# Texture, as a share of an edge's height: on 40% of a target's edges, and on any that is used.
_TARGET_TEXTURE, _MAX_TEXTURE = 0.04, 0.1
# How much steeper than the image at large an edge must be. Random texture reaches 2.
_LEAST_PROMINENCE = 3.2


@dataclass(frozen=True)
class Width:
    """A model's width, pooled over edges."""

    sigma: float
    error: float
    blur: Blur
    #: How many of an ellipse's three numbers the edges' directions determine.
    directions: int
    #: The width that each edge would choose, and its weight.
    each: Image
    weights: Image


@dataclass(frozen=True)
class MeasuredPsf:
    """The fits, and what they were made on."""

    gaussian: Width
    airy: Width
    edges: Edges
    dropped: Edges
    #: Distances from the edge in pixels, and the mean level there, from 0 to 1.
    profile: tuple[Image, Image]
    #: For each model: its levels at those distances, and its RMS miss as a share of the step.
    fitted: dict[str, tuple[Image, float]]
    detector: Detector
    #: The share of one level's pixels that is clipped, if too large to allow for. Otherwise zero.
    clipped: float
    #: False if the edges are only outlines in a specimen, whose own softness counts as blur.
    on_target: bool


def measure_psf(image: Image, noise: NoiseModel, scans: int, first: Image) -> MeasuredPsf:
    """Measure the blur of `image`, the mean of `scans` with this `noise` that lie on `first`."""
    detector = Detector(noise, scans)
    found = outline(image, float(detector.noise_density(image).mean()))
    if found is None:
        raise _refusal("no two levels stand out from the noise")
    on_target = _settled(image, first, found, detector, on_target=True)
    chosen = on_target or _settled(image, first, found, detector, on_target=False)
    if chosen is None:
        raise _refusal("no outline is a step with an even level on each side")
    fit, dropped, sigma = chosen
    if not on_target and _prominence(image, found, fit.edges, sigma) < _LEAST_PROMINENCE:
        raise _refusal("no outline stands out from the texture")

    edges, limits, clipped = _clipping(fit, first, sigma)
    detector = replace(detector, limits=limits)
    widths, misses = {}, {}
    models: dict[str, Step] = {"airy": airy_step, "gaussian": gaussian_step}
    for name, step in models.items():
        fit = EdgeFit(image, edges, step, detector)
        widths[name] = _pooled(fit, sigma, 8)
        places, levels, missed = fit.profile(max(0.25, sigma / 4))
        misses[name] = places, missed
    gaussian, airy = widths["gaussian"], widths["airy"]
    if gaussian.sigma**2 < 1.1 * _LEAST_VARIANCE:
        raise _refusal("the edges are sharper than a pixel, as drawn ones are")
    if gaussian.error > 0.15 * gaussian.sigma:
        raise _refusal("the edges are too few, faint or unlike each other to agree on a width")
    if on_target and airy.sigma > 1:
        airy = _without_neighbours(airy, found, fit.edges, noise)
    fitted = {
        name: (levels - np.interp(places, at, missed), math.sqrt(np.mean(missed**2)))
        for name, (at, missed) in misses.items()
    }
    profile = places, levels
    return MeasuredPsf(
        gaussian, airy, fit.edges, dropped, profile, fitted, detector, clipped, bool(on_target)
    )


def by_direction(psf: MeasuredPsf) -> list[tuple[float, float, float, int]]:
    """Give the direction in degrees, sigma, its error and the number of edges, in steps of 15°."""
    degrees, rows = (np.degrees(psf.edges.directions) + 7.5) % 180 - 7.5, []
    for start in np.arange(-7.5, 172.5, 15):
        chosen = (degrees >= start) & (degrees < start + 15)
        if chosen.sum() >= _LEAST_EDGES:
            sigma, error = _robust_mean(psf.gaussian.each[chosen], psf.gaussian.weights[chosen])
            rows.append((float(degrees[chosen].mean()), sigma, error, int(chosen.sum())))
    return rows


def change_of_width(scan: Image, psf: MeasuredPsf) -> tuple[float, float]:
    """Tell by what share one registered scan's edges are wider than the mean's, with its error."""
    fit = EdgeFit(scan, psf.edges, gaussian_step, replace(psf.detector, scans=1))
    width = _pooled(fit, psf.gaussian.sigma, 3)
    return _robust_mean((width.each - psf.gaussian.each) / psf.gaussian.sigma, width.weights)


def _robust_mean(values: Image, weights: Image) -> tuple[float, float]:
    terms, covariance, _ = _robust_fit(np.ones((len(values), 1)), values, weights)
    return float(terms[0]), math.sqrt(covariance[0, 0])


def _refusal(cause: str) -> UserError:
    return UserError(f"There are no usable edges: {cause}. {_WAY_OUT}")


def _settled(
    image: Image, first: Image, found: Outline, detector: Detector, on_target: bool
) -> tuple[EdgeFit, Edges, float] | None:
    """Choose edges to suit the width, and measure it on them, until it stops growing.

    Gives the fit, the edges that were dropped, and the width.
    """
    sigma = found.rough_sigma()
    for attempt in range(6):
        edges = cut_edges(found, sigma, short=not on_target) if sigma < MAX_SIGMA_PX else None
        if edges is None or not len(edges := edges[~_are_drawn(first, edges)]):
            return None
        textures, from_noise = _textures(image, edges, found, sigma, detector)
        clean = textures < np.hypot(_MAX_TEXTURE, from_noise)
        own = np.sqrt(np.maximum(0, textures**2 - from_noise**2))
        if on_target and clean.any():
            clean &= textures < max(0.02, 1.45 * np.percentile(textures[clean], 25))
        if clean.sum() < _LEAST_EDGES:
            return None
        fit = EdgeFit(image, edges[clean], gaussian_step, detector)
        previous, sigma = sigma, _pooled(fit, sigma, 4).sigma
        share = np.mean(own < _TARGET_TEXTURE)
        if sigma < 1.1 * previous + 0.05 and (attempt or sigma > 0.9 * previous):
            if on_target and share < 0.4:
                return None
            return fit, edges[~clean], sigma
    return None


def _are_drawn(scan: Image, edges: Edges) -> Image:
    """Mark the edges at which the noise stops dead, as it does at padding and overlays."""
    values = scan.ravel()
    own = values[edges.pixels]
    still = (own == values[edges.pixels - 1]) | (own == values[(edges.pixels + 1) % values.size])
    distance = edges.v - np.polynomial.polynomial.polyval(
        edges.u, edges.courses.T[..., None], False
    )
    sides = (edges.used & (np.abs(distance - middle) < 1.25) for middle in (-2.75, 2.75))
    shares = np.stack([(still & side).sum(1) / np.maximum(1, side.sum(1)) for side in sides])
    return np.asarray((shares.max(0) > 0.95) & (shares.min(0) < 0.7))


def _textures(
    image: Image, edges: Edges, found: Outline, sigma: float, detector: Detector
) -> tuple[Image, Image]:
    """Give the RMS variation beside each edge and what noise explains, as shares of its height.

    The levels alone are judged. To judge the slope as well would favour the width assumed.
    """
    fit = EdgeFit(image, edges, gaussian_step, detector)
    for _ in range(2):
        fit.improve(np.full(len(edges), sigma))
    smoothing = max(found.smoothing, sigma / 2)
    smooth = ndimage.gaussian_filter(image, smoothing).ravel()[edges.pixels]
    distance = fit.distances()
    start = min(2.2 * math.hypot(sigma, smoothing), 3 * sigma + 0.5)
    sides = distance < -start, distance > start
    variance = sum(fit.mean((smooth - fit.mean(smooth, side)) ** 2, side) / 2 for side in sides)
    room = np.minimum(*((side & edges.used).sum(1) for side in sides)) >= 2 * edges.half_lengths
    usable = room & (fit.rise[:, 0] > 0.6 * (found.bright - found.dark))
    density = detector.noise_density(fit.dark + fit.rise / 2)
    from_noise = np.sqrt(density / (4 * math.pi)) / smoothing / fit.rise
    return np.where(usable, (np.sqrt(variance) / fit.rise)[:, 0], np.inf), from_noise[:, 0]


def _prominence(image: Image, found: Outline, edges: Edges, sigma: float) -> float:
    slopes = ndimage.gaussian_gradient_magnitude(image, max(sigma / 2, found.smoothing))
    at_edges = slopes[tuple(edges.centres.round().astype(int).T)]
    return float(np.median(at_edges) / (np.median(slopes) + 1e-20))


def _without_neighbours(airy: Width, found: Outline, edges: Edges, noise: NoiseModel) -> Width:
    """Allow for the other edges, which an Airy disk's rings reach.

    The latent image is blurred and measured in the same way. A Gaussian, which reaches no other
    edge, shows what the latent image's own roughness adds.
    """
    noiseless, latent, variances = Detector(noise.scaled(1e-30), 1), found.latent(), []
    for step in (airy_step, gaussian_step):
        image = next(blurred(latent, airy.blur, step is airy_step))
        variances.append(_pooled(EdgeFit(image, edges, step, noiseless), airy.sigma, 3).sigma ** 2)
    factor = math.sqrt((variances[1] - APERTURE_VARIANCE) / variances[0])
    blur = replace(airy.blur, major=airy.blur.major * factor, minor=airy.blur.minor * factor)
    return replace(airy, sigma=airy.sigma * factor, blur=blur)


def _clipping(
    fit: EdgeFit, scan: Image, sigma: float
) -> tuple[Edges, tuple[float | None, float | None], float]:
    """Give the edges to use, the limits to allow for, and the share of a level that is clipped.

    Clipped noise is allowed for. An edge whose very level is cut off looks sharper than it is, and
    is used only for want of others.
    """
    values, distance = scan.ravel()[fit.edges.pixels], fit.distances()
    limits = float(scan.min()), float(scan.max())
    sides = distance < -2.2 * sigma, distance > 2.2 * sigma
    shares = np.hstack([fit.mean(values == limit, side) for limit, side in zip(limits, sides)])
    kept = shares.max(1) < _MOST_CLIPPED
    if kept.sum() < max(_LEAST_EDGES, len(kept) / 4):
        return fit.edges, (None, None), float(shares.max(1).mean())
    means = shares[kept].mean(0)
    low, high = (limit if share > 0.005 else None for limit, share in zip(limits, means))
    return fit.edges[kept], (low, high), 0.0


def _pooled(fit: EdgeFit, sigma: float, rounds: int) -> Width:
    """Fit a variance of a + b cos 2φ + c sin 2φ to edges whose normals have the directions φ."""
    doubled = 2 * fit.edges.directions
    waves = np.stack([np.cos(doubled), np.sin(doubled)], 1)
    # A cross has two directions, which leave a mixture of b and c unseen. One edge leaves both.
    spreads, axes = np.linalg.eigh(np.cov(waves.T, bias=True))
    axes = axes[:, spreads > 0.04]
    design = np.column_stack([np.ones(len(waves)), waves @ axes])
    if len(waves) < 3 * design.shape[1]:
        design, axes = design[:, :1], axes[:, :0]
    sigmas = np.full(len(waves), sigma)
    fit.improve(sigmas)
    for _ in range(rounds):
        each, weights = fit.improve(sigmas)
        variances = sigmas * (2 * each - sigmas)
        terms, covariance, weights = _robust_fit(design, variances, weights)
        mean, swing = terms[0], float(np.linalg.norm(terms[1:]))
        elliptical = (
            swing > 0.04 * mean > 0
            and terms[1:] @ np.linalg.pinv(covariance[1:, 1:]) @ terms[1:] > 14
        )
        if not elliptical:
            terms, covariance, weights = _robust_fit(design[:, :1], variances, weights)
        wanted = np.sqrt(
            np.maximum(design[:, : len(terms)] @ terms, max(_LEAST_VARIANCE, terms[0] / 8))
        )
        previous, sigmas = sigmas, np.clip(wanted, sigmas / 1.5, sigmas * 1.5)
        if np.abs(sigmas / previous - 1).max() < 5e-4:
            break
    sigma = math.sqrt(max(terms[0], _LEAST_VARIANCE))
    blur = Blur.round(sigma)
    if elliptical:
        cosine, sine = axes @ terms[1:]
        angle = math.degrees(math.atan2(sine, cosine)) / 2 % 180
        blur = Blur(math.sqrt(mean + swing), math.sqrt(max(mean - swing, mean / 8)), angle)
    # Faint texture and the choice of edges leave a bias of about 0.3% on simulated targets.
    error = math.hypot(math.sqrt(covariance[0, 0]) / (2 * sigma), 0.003 * sigma)
    return Width(sigma, error, blur, design.shape[1], each, weights)


def _robust_fit(design: Image, values: Image, weights: Image) -> tuple[Image, Image, Image]:
    """Give Huber's estimate, its covariance from the scatter, and the weights that it used."""
    # A quiet neighbourhood does not make an edge's own shape any truer.
    weights = np.minimum(weights, 2 * np.median(weights))
    trusted = weights
    for _ in range(6):
        inverse = np.linalg.pinv(design.T @ (design * trusted[:, None]))
        terms = inverse @ design.T @ (trusted * values)
        misses = values - design @ terms
        scaled = np.abs(misses) * np.sqrt(weights) + 1e-12
        trusted = weights * np.minimum(1, 2.5 * np.median(scaled) / scaled)
    scores = design * (trusted * misses)[:, None]
    spare = max(1, len(values) - 2 * len(terms))
    return terms, inverse @ scores.T @ scores @ inverse * 1.2 * len(values) / spare, trusted
