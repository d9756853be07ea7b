import numpy as np
import pytest
import torch
from helpers import scene, surveyed
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import emrestore
from emrestore import UserError
from emrestore.contract.geometry import TiltGeometry
from emrestore.learning import scanning
from emrestore.learning.padding import find_padding
from emrestore.tomography.filters import ramp_filter
from emrestore.tomography.projection import Projector

SHAPE = (64, 128, 128)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_bad_voxel_is_found(value):
    odd = scene().odd.copy()
    odd[31, 5, 60] = value
    with pytest.raises(UserError, match=r"odd holds NaN or infinite values, .* z=31, y=5, x=60"):
        surveyed(scene().even, odd)


@pytest.mark.parametrize("disguise", [np.copy, lambda v: 3 * v + 100, lambda v: np.round(10 * v)])
def test_the_same_data_twice_is_refused(disguise):
    with pytest.raises(UserError, match="same data"):
        surveyed(scene().even, disguise(scene().even))


def test_a_half_with_its_full_tomogram_is_refused():
    even, odd, _ = scene()
    with pytest.raises(UserError, match="full tomogram"):
        surveyed(even, even + odd)


@pytest.mark.parametrize("shape", [(24, 32, 32), (32, 64, 64), SHAPE])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_different_specimens_are_refused_whatever_else_they_share(shape, seed):
    z, y, x = np.indices(shape) / np.reshape(shape, (3, 1, 1, 1))
    slab = abs(z - 0.5) < 0.25
    first, second = scene(shape, 0), scene(shape, seed)
    even = first.even - first.truth * ~slab + 2 * x + y - 2 * slab
    odd = second.odd - second.truth * ~slab + 2 * x + y - 2 * slab
    with pytest.raises(UserError, match="even and odd do not show the same specimen"):
        surveyed(even, odd)
    assert surveyed(even, odd, trust=True).shape == shape


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_true_halves_that_correlate_at_only_a_hundredth_pass(seed):
    even, odd, _ = scene(SHAPE, seed, snr=0.016)
    assert np.corrcoef(even.ravel(), odd.ravel())[0, 1] < 0.012
    assert surveyed(even, odd).same_views


def test_shifted_and_mirrored_halves_are_refused():
    even, odd, _ = scene(SHAPE)
    with pytest.raises(UserError, match=r"shifted against each other, by \(0, -2, 0\)"):
        surveyed(even, np.roll(odd, 2, axis=1))
    with pytest.raises(UserError, match="same specimen"):
        surveyed(even, odd[:, ::-1, ::-1])


def test_constant_volumes_and_empty_masks_are_refused():
    even, odd, _ = scene()
    with pytest.raises(UserError, match="odd is constant"):
        surveyed(even, np.ones_like(odd))
    with pytest.raises(UserError, match="mask selects nothing"):
        surveyed(even, odd, np.zeros_like(even))


def test_padding_and_gold_stay_out_of_the_statistics():
    even, odd, _ = scene(SHAPE)
    plain = surveyed(even, odd).level
    padded = [np.pad(half + 300, ((9, 0), (0, 30), (3, 40))) for half in (even, odd)]
    for half in padded:
        half[20:26, 20:26, 20:26] -= 200
    level = surveyed(*padded).level
    assert (level.mean - 300, level.std) == pytest.approx(plain, abs=0.02)


@given(st.tuples(*[st.integers(0, 69)] * 4), st.integers(0, 9))
def test_padding_is_the_union_of_long_constant_runs(corners, seed):
    even, odd = np.random.default_rng(seed).integers(1, 4, (2, 1, 70, 70))
    box = (0, slice(*sorted(corners[:2])), slice(*sorted(corners[2:])))
    even[box] = odd[box] = 0
    expected = np.zeros(even.shape, bool)
    for run in ((1, 32, 1), (1, 1, 32)):
        expected |= ndimage.binary_opening(even == 0, np.ones(run))
    found = find_padding(even, odd)
    assert np.array_equal(found, expected) if expected.any() else found is None


@pytest.mark.parametrize(
    ("tilts", "order", "mirrors"),
    [
        ((-60, 60, 41), (0, 1, 2), {0, 1, 2}),
        ((-42, 57, 34), (0, 1, 2), {1}),
        ((-42, 57, 34), (1, 0, 2), {0}),
    ],
)
def test_only_mirrors_that_keep_the_wedge_are_allowed(tilts, order, mirrors):
    even, odd, _ = scene(SHAPE, tilts=tilts)
    assert surveyed(even.transpose(order), odd.transpose(order)).mirror_axes == mirrors


@pytest.mark.parametrize("step_deg", [2, 3])
def test_alternate_tilts_are_recognised(step_deg):
    truth, angles = torch.tensor(scene(SHAPE).truth), np.arange(-60, 61, step_deg)
    generator, halves = torch.Generator().manual_seed(0), []
    for first in (0, 1):
        projector = Projector(TiltGeometry.single_axis(angles[first::2], truth.shape))
        images = projector.project(truth)
        images += 2 * images.std() * torch.randn(images.shape, generator=generator)
        halves.append(projector.back_project(ramp_filter(images)).numpy())
    result = emrestore.denoise_arrays(*halves, steps=2, patch=16)
    assert (result.model.info.applied_to, result.figures["snr"]) == ("halves", None)
    assert "alternate tilts" in result.figures["no_snr_because"]
    assert surveyed(*scene(SHAPE)[:2]).same_views


def test_wide_planes_are_scanned_in_bands_with_the_same_result(monkeypatch):
    even, odd = (half.copy() for half in scene((16, 200, 48))[:2])
    volumes, names, bins = (even, odd, even > 3), ("even", "odd", "mask"), (3, 5, 4)
    whole = scanning.scan(volumes, names, bins)
    monkeypatch.setattr(scanning, "_BAND_PIXELS", 1)
    assert all(map(np.array_equal, whole[:3], scanning.scan(volumes, names, bins)))
    assert whole.sums[0, 1, 20, 2] == pytest.approx(even[3:6, 100:105, 8:12].sum(), rel=1e-4)
    even[2, 190, 7] = np.nan
    with pytest.raises(UserError, match="z=2, y=190, x=7"):
        scanning.scan(volumes, names, bins)
