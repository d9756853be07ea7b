"""The noise model and the registration of scans, against simulated truth."""

import numpy as np
import pytest
from scipy import ndimage

from emrestore import UserError
from emrestore.sem.noise import estimate_noise, noise_from_repeats
from emrestore.sem.registration import average, overlap, register
from emrestore.simulation.sem import add_noise


def texture(seed=0, side=384, grain=2.5):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), 9)
    return ndimage.gaussian_filter(130 + 90 * np.tanh(1.5 * field / field.std()), grain)


def assert_noise(model, sigma, alpha, correlation):
    levels = np.array([50, 130, 210])
    assert np.sqrt(model.variance(levels)) == pytest.approx(
        np.sqrt(sigma**2 + alpha * levels), rel=0.05
    )
    assert model.along[0] == pytest.approx(correlation, abs=0.05)
    assert model.across[0] == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("truth", [(3, 0.2, 0), (8, 1, 0.3), (15, 4, 0.6), (20, 0, -0.2)])
def test_one_image_gives_the_noise(truth):
    assert_noise(estimate_noise([add_noise(texture(), *truth, np.random.default_rng(1))]), *truth)


def test_clipped_pixels_and_padding_do_not_mislead():
    scan = add_noise(texture(side=512), 20, 8, 0.3, np.random.default_rng(1)).clip(0, 255).round()
    assert (scan == 255).mean() > 0.04
    assert_noise(estimate_noise([np.pad(scan, 60).astype(np.uint8)]), 20, 8, 0.3)


def test_repeats_tell_noise_from_the_finest_texture():
    rng = np.random.default_rng(2)
    clean = texture() + rng.normal(0, 12, (384, 384))
    scans = [add_noise(clean[d : d + 360, :360], 6, 0.5, 0.4, rng) for d in (0, 7)]
    assert_noise(noise_from_repeats(scans, [(0, 0), register(*scans).shift]), 6, 0.5, 0.4)


def test_a_signal_that_is_itself_cut_off_does_not_mislead():
    rng = np.random.default_rng(5)
    clean = 130 + 160 * ndimage.gaussian_filter(rng.normal(size=(512, 512)), 1.2)
    scans = [add_noise(clean, 3, 0.2, 0.3, rng).clip(70, 180) for _ in range(2)]
    assert_noise(noise_from_repeats(scans, [(0, 0)] * 2), 3, 0.2, 0.3)


def test_two_levels_are_enough_for_the_slope():
    clean = np.repeat([[60.0, 180.0]], 64, 1).repeat(128, 0)
    model = estimate_noise([add_noise(clean, 5, 0.5, 0.3, np.random.default_rng(6))])
    assert np.sqrt(model.variance(np.array([60, 180]))) == pytest.approx((7.4, 10.7), rel=0.08)


@pytest.mark.parametrize("image", [np.zeros((99, 99)), np.eye(8)])
def test_an_image_without_measurable_noise_is_refused(image):
    with pytest.raises(UserError, match="noise"):
        estimate_noise([image])


def test_drift_is_found_and_averaged_out_without_blur():
    rng, clean = np.random.default_rng(3), texture(grain=1)
    drifts = [(0, 0), *rng.uniform(-12, 12, (3, 2))]
    views = [ndimage.shift(clean, np.negative(d), order=5)[20:-20, 20:-20] for d in drifts]
    scans = [add_noise(view, 10, 0, 0.4, rng) for view in views]
    found = [register(scans[0], scan) for scan in scans[1:]]
    assert all(each.registered for each in found)
    shifts = [(0, 0), *(each.shift for each in found)]
    assert np.array(shifts) == pytest.approx(np.array(drifts), abs=0.05)
    error = average(scans, shifts) - views[0][overlap(views[0].shape, shifts)]
    assert error.std() == pytest.approx(5, rel=0.03)


def test_different_fields_do_not_register():
    rng = np.random.default_rng(4)
    first, second = (add_noise(texture(seed), 10, 0, 0.6, rng) for seed in (1, 2))
    assert not register(first, second).registered
    assert not register(first, np.ones_like(first)).registered
