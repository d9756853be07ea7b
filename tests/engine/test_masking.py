import numpy as np
import pytest
import torch
from helpers import random_network, scene
from hypothesis import given
from hypothesis import strategies as st
from image_helpers import noisy, tissue
from scipy import ndimage

from emrestore.learning.image_noise import measure_noise
from emrestore.learning.masking import BlindSpot, replaced

PYRAMID = {"name": "pyramid", "axes": 2, "channels": 8, "coarse_channels": 8, "depth": 3}


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


@given(st.lists(st.integers(0, 2), min_size=2, max_size=3), st.booleans(), st.integers(3, 6))
def test_spots_have_their_shape_and_never_touch(reach, cross, spacing):
    spot = BlindSpot(tuple(reach), cross)
    scored, hidden = spot.draw(torch.empty(2, 1, *[21] * len(reach)), spacing, generator())
    shape = np.ones([2 * r + 1 for r in reach], bool)
    if cross:
        shape &= sum(axis != r for axis, r in zip(np.indices(shape.shape), reach)) <= 1
    for one, all_hidden in zip(scored[:, 0].numpy(), hidden[:, 0].numpy()):
        assert np.array_equal(all_hidden, ndimage.binary_dilation(one, shape))
        assert ndimage.label(all_hidden)[1] == one.sum() > 0


@pytest.mark.parametrize(("reach", "share"), [((0, 0), 1 / 64), ((0, None), 1 / 8)])
def test_every_pixel_is_scored_equally_often(reach, share):
    like, random = torch.empty(8, 1, 16, 16), generator()
    scored = torch.cat([BlindSpot(reach).draw(like, 8, random)[0] for _ in range(500)]).float()
    assert scored.mean() == pytest.approx(share, rel=0.03)
    assert 0.5 * share < scored.mean(0).min() < scored.mean(0).max() < 1.6 * share
    assert torch.equal(scored, scored[..., :1].expand_as(scored)) == (None in reach)


@pytest.mark.parametrize("scheme", ["ups", "g", "gf", "gps", "median"])
def test_each_scheme_replaces_as_the_thesis_says(scheme):
    images = torch.randn(40, 1, 64, 64, generator=generator())
    masks = BlindSpot((0, 0)).draw(images, 8, generator())
    result = replaced(images, masks, scheme, 2, generator())
    assert torch.equal(result[~masks[0]], images[~masks[0]])
    inner = masks[0][..., 2:-2, 2:-2]
    windows = images.unfold(2, 5, 1).unfold(3, 5, 1)[inner].flatten(1).numpy()
    new = result[..., 2:-2, 2:-2][inner].numpy()
    found = windows == new[:, None]
    if scheme == "ups":
        assert found.any(1).all()
        assert found.mean(0) == pytest.approx(1 / 25, rel=0.4)
    elif scheme == "g":
        assert (new - windows[:, 12]).std() == pytest.approx(2, rel=0.06)
    elif scheme == "gf":
        assert ((new - windows.mean(1)) / windows.std(1)).std() == pytest.approx(1, rel=0.06)
    elif scheme == "gps":
        # A Gaussian of sigma 4 has 22% of its mass within a 5×5 window.
        assert found.any(1).mean() == pytest.approx(0.22, abs=0.04)
        assert found[:, 12].mean() < 0.005
    else:
        assert new == pytest.approx(np.median(np.delete(windows, 12, 1), axis=1), abs=1e-6)


def test_nothing_of_a_hidden_pixel_reaches_the_network():
    images = torch.randn(2, 1, 32, 32, generator=generator()).requires_grad_()
    scored, hidden = masks = BlindSpot.named("row", 2, 2).draw(images, 4, generator())
    sum(random_network(**PYRAMID).with_doubt(images, hidden.float())).sum().backward()
    assert not images.grad[hidden].any()
    assert images.grad[~hidden].all()
    images.grad = None
    replaced(images, masks, "median", 2, generator()).sum().backward()
    assert hidden.sum() > 4 * scored.sum()
    assert not images.grad[hidden & ~scored].any()


def both_ways(noise):
    return ndimage.uniform_filter(noise, 2) * 2


@pytest.mark.parametrize(
    ("make", "reach"),
    [
        (lambda clean: noisy(clean), (0, 0)),
        (lambda clean: noisy(clean, correlation=0.45, alpha=3), (0, None)),
        (lambda clean: noisy(clean.T, correlation=0.45).T, (None, 0)),
        (lambda clean: clean + both_ways(noisy(0 * clean)), (1, 1)),
    ],
)
def test_the_blind_spot_follows_the_noise(make, reach):
    noise = measure_noise([make(tissue())])
    assert noise.blind_spot.reach == reach
    assert noise.is_white == (reach == (0, 0))


def test_a_volume_hides_scan_lines_or_the_planes_across_the_tilt_axis():
    assert measure_noise([noisy(tissue((32, 64, 64)), 0, 0.45)]).blind_spot.reach == (0, 0, None)
    tomogram = np.array(scene().even)
    for volume, tilt_axis in ((tomogram, 1), (tomogram.swapaxes(0, 1), 0)):
        reach = measure_noise([volume]).blind_spot.reach
        assert [axis for axis in range(3) if reach[axis] is not None] == [tilt_axis]


def test_only_bell_shaped_noise_counts_as_gaussian():
    clean, rng = tissue(), np.random.default_rng(0)
    assert measure_noise([noisy(clean).round()]).is_gaussian
    for other in (
        noisy(clean).clip(0, 170),
        rng.poisson(clean / 40),
        clean + 10 * rng.standard_t(4, clean.shape),
        noisy(clean, sigma=1).round(),
    ):
        assert not measure_noise([np.float32(other)]).is_gaussian


@pytest.mark.parametrize("reach", [(0, 0), (1, 1), (0, None), (None, 1, None)])
def test_the_ripple_changes_sign_just_outside_any_spot(reach):
    ripple = BlindSpot(reach).ripple(torch.empty(3, 1, *[12] * len(reach)))
    for axis, one in enumerate(reach, start=2):
        beside = ripple.roll(1 + (one or 0), axis)
        assert torch.equal(beside, ripple if one is None else -ripple)
