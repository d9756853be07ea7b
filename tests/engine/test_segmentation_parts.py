import numpy as np
import pytest
import torch
from helpers import random_network
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.filters import threshold_otsu

import emrestore
from emrestore.contract.positions import Positions
from emrestore.contract.volumes import whole
from emrestore.learning.baselines import TIME_STEP
from emrestore.learning.labels import Classes, Labelled, Mask, Spheres, choose_cut, survey_labels
from emrestore.learning.methods.segmentation import _turned
from emrestore.learning.networks.base import cropped
from emrestore.learning.segmenting import otsu_level
from emrestore.learning.tiling import Tiling
from emrestore.quality import overlap
from emrestore.quality.components import find_components
from emrestore.quality.detections import detection_figures, match

shapes = st.tuples(st.integers(1, 9), st.integers(1, 14), st.integers(1, 9))
seeds = st.integers(0, 999)


def by_place(sizes, points):
    return sorted((int(size), *np.round(point, 6)) for size, point in zip(sizes, points))


@given(shapes, st.integers(1, 300), st.sampled_from([2, 3]), st.floats(0, 1), seeds)
def test_components_in_blocks_are_those_of_the_whole(shape, voxels, axes, share, seed):
    mask = np.random.default_rng(seed).random(shape) < share
    structure = ndimage.generate_binary_structure(3, 1)
    structure[[0, 2]] &= axes == 3
    parts, count = ndimage.label(mask, structure)
    centres = ndimage.center_of_mass(mask, parts, range(1, count + 1))
    found = find_components(mask.__getitem__, shape, axes, 2, voxels)
    assert by_place(found.sizes, found.points) == by_place(np.bincount(parts.ravel())[1:], centres)


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_hausdorff_in_blocks_is_that_of_a_distance_transform(axes, seed, monkeypatch):
    monkeypatch.setitem(overlap._BLOCK_SIDES, axes, (1 if axes == 2 else 3, 7, 9))
    fields = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(2, 6, 30, 40)), (0, 3, 2, 2)
    )
    truth, found = (
        (f > np.quantile(f, q, (1, 2), keepdims=True)) for f, q in zip(fields, (0.7, 0.97))
    )

    def edge(mask):
        return mask & ~ndimage.binary_erosion(mask, border_value=1)

    pairs = zip(truth, found) if axes == 2 else [(truth, found)]
    means = [ndimage.distance_transform_edt(~edge(b))[edge(a)].mean() for a, b in pairs]
    figures = overlap.hausdorff_figures(truth + np.uint8(1), found + np.uint8(1), 2, axes, 0)
    assert figures["mean_hausdorff_pixels"] == pytest.approx(np.mean(means))


def test_a_scribble_has_no_boundary_and_a_missed_plane_is_counted():
    truth = np.ones((2, 9, 9), np.uint8)
    truth[:, 3:6, 3:6] = 2
    found = truth.copy()
    found[1] = 1
    assert overlap.hausdorff_figures(truth, found, 2, 2, 0) == {
        "mean_hausdorff_pixels": 0,
        "planes_without_boundary": 1,
    }
    assert overlap.hausdorff_figures(truth & 2, found, 2, 2, 0)["mean_hausdorff_pixels"] is None


@given(seeds)
def test_each_point_of_the_curve_is_the_score_at_that_size_filter(seed):
    rng = np.random.default_rng(seed)
    truth = Positions.at(rng.uniform(0, 20, (15, 3)), radii=5)
    found = Positions.at(rng.uniform(0, 20, (25, 3)), sizes=rng.integers(1, 9, 25))
    partners = match(found, truth, 3)
    hits = partners[partners >= 0]
    assert len(set(hits)) == len(hits)
    assert (np.linalg.norm(found.points[partners >= 0] - truth.points[hits], axis=1) <= 5).all()
    for size, precision, recall in detection_figures(found.sizes, partners >= 0, 15)["curve"]:
        is_hit = match(found[found.sizes >= size], truth, 3) >= 0
        assert (precision, recall) == pytest.approx((is_hit.mean(), is_hit.sum() / 15), abs=1e-5)


def test_a_detection_matches_only_its_class_and_its_plane():
    truth = Positions.at([[0, 5, 5]], radii=4)
    assert match(Positions.at([[1, 5, 5]]), truth, 3).tolist() == [0]
    assert match(Positions.at([[1, 5, 5]]), truth, 2).tolist() == [-1]
    assert match(Positions.at([[0, 5, 5]], labels=3), truth, 3).tolist() == [-1]


def test_otsu_is_scikit_images_but_finds_nothing_in_an_empty_map():
    rng = np.random.default_rng(0)
    chances = np.append(rng.integers(0, 60, 9000), rng.integers(60, 256, 1000)).astype(np.uint8)
    assert otsu_level(np.bincount(chances, minlength=256)) == threshold_otsu(chances)
    assert otsu_level(np.bincount(chances // 10, minlength=256)) > 25


@given(seeds, st.sampled_from([2, 3]))
def test_a_box_of_spheres_is_that_part_of_the_whole(seed, axes):
    rng, shape = np.random.default_rng(seed), (9, 24, 24)
    picks = Positions.at(rng.uniform(0, np.subtract(shape, 1), (4, 3)), [2, 2, 3, 3], 3.5)
    spheres = Spheres(picks, shape, axes, Classes((1, 2, 3), (3.5, 3.5)))
    box = tuple(slice(at, at + 5) for at in rng.integers(0, np.subtract(shape, 5)))
    assert np.array_equal(spheres[box], spheres[whole(shape)][box])
    assert (spheres[whole(shape)][tuple(picks.points.round().astype(int).T)] >= 4).all()


def test_what_lies_beyond_the_picks_is_not_taken_for_background():
    picks = Positions.at([[4, 5, 5], [6, 20, 30]], radii=3)
    labels = Spheres(picks, (12, 60, 40), 3, Classes((1, 2), (3,)))[whole((12, 60, 40))]
    assert labels[5, 12, 18] == 1
    assert not labels[:, 26:].any()


@pytest.mark.parametrize("seed", range(4))
def test_a_turned_patch_keeps_its_labels_on_their_values_and_its_discs_round(seed):
    y, x = np.ogrid[-11.5:12, -19.5:20]
    disc = torch.tensor(np.hypot(y, x) < 8).float().expand(4, 2, 3, 24, 40)
    noise = torch.rand(4, 1, 3, 24, 40, generator=torch.Generator().manual_seed(seed))
    batch = torch.cat([disc, noise, noise.round()], 1)
    turned = _turned(batch, np.random.default_rng(seed))
    assert torch.equal(turned[:, 2].round(), turned[:, 3])
    assert not torch.equal(turned[:, 2], batch[:, 2])
    assert turned[:, 0].numpy()[..., np.hypot(y, x) < 6].all()
    assert not turned[:, 0].numpy()[..., abs(np.hypot(y, x) - 11) < 1].any()


def test_every_class_has_labels_on_both_sides_of_the_cut():
    labels = np.zeros((1, 80, 100), np.uint8)
    labels[0, 10, 5:95], labels[0, 70, 5:95] = 1, 2
    inputs = [Labelled(labels, Mask(labels, "labels"), "image", "labels")]
    examples = survey_labels(inputs, 2, False, None)[1]
    cut = choose_cut(examples, 0.2)
    assert (cut.axis, cut.holds(np.arange(5, 95)).sum()) == (2, 18)
    assert choose_cut(examples, 0) is None


@pytest.mark.parametrize(("axes", "depth"), [(2, 1), (2, 2), (2, 4), (2, 5), (3, 2), (3, 3)])
@pytest.mark.parametrize("name", ["pyramid-classifier", "unet-classifier"])
def test_classifiers_give_the_same_in_tiles(name, axes, depth):
    more = {"coarse_channels": 3} if name[0] == "p" else {}
    network = random_network(name=name, axes=axes, channels=2, depth=depth, outputs=3, **more)
    network, stride = network.double(), network.stride
    shape = (*[stride] * (axes - 1), (4 * network.reach // stride + 4) * stride)
    values = torch.randn(1, 1, *shape, generator=torch.Generator().manual_seed(0)).double()
    tiles = Tiling(shape, stride, network.reach, 1).plan()
    assert len(tiles) > 1
    with torch.no_grad():
        expected = network(values)
        for tile in tiles:
            part = network(cropped(values, tile.source), tile.keep)
            assert torch.allclose(part, cropped(expected, tile.target), rtol=0, atol=1e-9)


@pytest.mark.parametrize("shape", [(40, 50), (12, 30, 31), (2, 3, 1)])
def test_gaussian_and_median_in_tiles_are_scipys(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    common = {"volume": True, "tile_memory_gb": 0.001}
    smooth = emrestore.filter_image(values, method="gaussian", sigma=1.5, **common)
    assert np.allclose(smooth, ndimage.gaussian_filter(values, 1.5), atol=1e-6)
    middle = emrestore.filter_image(values, method="median", size=5, **common)
    assert np.array_equal(middle, ndimage.median_filter(values, 5))


@pytest.mark.parametrize("method", ["nad", "gaussian", "median"])
def test_filters_give_the_same_in_tiles(method):
    values = np.random.default_rng(0).normal(size=(300, 310)).astype(np.float32)
    tiled = emrestore.filter_image(values, method=method, tile_memory_gb=0.001)
    assert np.allclose(tiled, emrestore.filter_image(values, method=method), atol=1e-5)


@pytest.mark.parametrize("axes", [2, 3])
def test_diffusion_keeps_the_mean_and_edges_and_beats_any_gaussian(axes):
    truth = (np.linalg.norm(np.indices((36,) * axes) - 17.0, axis=0) < 11).astype(np.float32)
    noisy = truth + np.random.default_rng(0).normal(0, 0.15, truth.shape).astype(np.float32)
    result = emrestore.filter_image(noisy, volume=True, edge=3)
    assert result.mean() == pytest.approx(noisy.mean(), abs=1e-6)
    blurred = (ndimage.gaussian_filter(noisy, sigma) for sigma in np.arange(0.3, 2, 0.1))
    assert np.std(result - truth) < 0.9 * min(np.std(one - truth) for one in blurred)
    scaled = emrestore.filter_image(noisy * 1e-5 + 3e-5, volume=True, edge=3)
    assert np.allclose(scaled * 1e5 - 3, result, atol=2e-3)


def test_diffusion_without_edges_is_the_heat_equation_and_is_always_stable():
    values = expected = np.random.default_rng(0).normal(size=(8, 20, 20)).astype(np.float32)
    for _ in range(7):
        expected = expected + TIME_STEP * ndimage.laplace(expected)
    result = emrestore.filter_image(values, volume=True, edge=100, iterations=7)
    assert np.allclose(result, expected, atol=1e-5)
    assert emrestore.filter_image(values, volume=True, edge=0.01, iterations=100).std() < 0.3
