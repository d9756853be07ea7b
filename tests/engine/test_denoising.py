"""Results against the truth, on arrays."""

import numpy as np
import pytest
from helpers import scene
from scipy import ndimage

import emrestore
from emrestore.learning.model import Model, ModelInfo
from emrestore.learning.pairs import held_out_rows
from emrestore.quality.snr import true_snr_db

LARGE = (64, 200, 192)


def denoised(even, odd, model, **options):
    return emrestore.denoise_arrays(even, odd, model=model, device="cpu", **options).volume


def test_it_beats_the_best_gaussian_filter_on_an_unseen_scene(model):
    even, odd, truth = scene((48, 96, 96), seed=7)
    blurred = [ndimage.gaussian_filter((even + odd) / 2, s) for s in np.arange(0.4, 2, 0.1)]
    best = max(true_snr_db(volume, truth) for volume in blurred)
    assert true_snr_db(denoised(even, odd, model), truth) > best + 0.7


@pytest.mark.parametrize("shape", [(1, 50, 40), (3, 64, 56), (41, 58, 51), (50, 9, 49), (2, 2, 2)])
def test_any_shape_is_denoised_to_its_last_plane(model, shape):
    even, odd, truth = (v[tuple(map(slice, shape))] for v in scene((64, 128, 128), seed=1))
    result = denoised(even, odd, model, trust_halves=min(shape) < 3)
    assert result.shape == shape
    assert np.all(result != 0)
    if result.size > 1000:
        assert true_snr_db(result, truth) > true_snr_db((even + odd) / 2, truth)


@pytest.mark.parametrize("shape", [(1, 50, 40), (3, 5, 64), (16, 16, 16), (64, 12, 64)])
def test_any_shape_trains(shape):
    even, odd, _ = (v[tuple(map(slice, shape))] for v in scene((64, 128, 128), seed=1))
    result = emrestore.denoise_arrays(even, odd, steps=3)
    assert result.volume.shape == shape
    assert np.isfinite(result.model.info.curve[-1][1])


@pytest.mark.parametrize(("scale", "offset"), [(1e-5, 0), (100, 30_000), (1e12, 0), (1e-20, 0)])
def test_the_result_scales_with_the_input(model, scale, offset):
    even, odd, _ = scene()
    result = denoised(even * scale + offset, odd * scale + offset, model)
    assert np.abs((result - offset) / scale - denoised(even, odd, model)).max() < 1e-3


@pytest.mark.parametrize(("scale", "offset"), [(1e-5, 0), (200, 30_000)])
def test_half_precision_input_trains_as_single_precision_does(scale, offset):
    even, odd, truth = scene()
    halves = [(half * scale + offset).astype(np.float16) for half in (even, odd)]
    result = emrestore.denoise_arrays(*halves, steps=60, patch=24).volume
    assert true_snr_db((result - offset) / scale, truth) > 1


def test_halves_on_different_scales_count_equally(model):
    even, odd, truth = scene()
    result = denoised(even, 9 * odd + 50, model)
    assert (
        true_snr_db((result - 25) / 5, truth) > true_snr_db(denoised(even, odd, model), truth) - 0.1
    )


def test_padding_stays_constant_and_does_not_bleed(model):
    even, odd, _ = scene()
    widths = ((4, 0), (0, 7), (8, 3))
    result = denoised(np.pad(even + 500, widths), np.pad(odd + 500, widths), model)
    inner = result[4:, :-7, 8:-3]
    assert np.array_equal(result, np.pad(inner, widths))
    assert np.std(inner - 500 - denoised(even, odd, model)) < 0.25


def test_no_checkerboard_and_no_invention_in_pure_noise(model):
    even, odd, truth = scene((64, 128, 128), seed=2)
    empty = np.arange(128) >= 64
    result = denoised(even - truth * empty, odd - truth * empty, model)
    assert result[..., 80:].std() < 0.3 * result[..., :48].std()
    phases = result[8:-8, 8:-8, 8:-8].reshape(12, 4, 28, 4, 28, 4).mean(axis=(0, 2, 4))
    assert phases.std() < 0.02 * truth.std()


@pytest.mark.long
def test_a_strong_gradient_is_kept_while_the_noise_goes():
    even, odd, truth = scene((64, 128, 128), seed=3)
    ramp = np.linspace(-40, 40, 128, dtype=np.float32)[:, None] + np.linspace(
        -20, 20, 128, dtype="f4"
    )
    result = emrestore.denoise_arrays(even + ramp, odd + ramp, steps=400, patch=24).volume
    assert true_snr_db(result - ramp, truth) > true_snr_db((even + odd) / 2, truth) + 5


@pytest.mark.parametrize("applied_to", ["mean", "halves"])
def test_the_snr_figure_matches_the_truth(model, applied_to):
    model = Model(model.network, ModelInfo(model.info.architecture, applied_to=applied_to))
    rows, misses = np.r_[tuple(held_out_rows(LARGE))], []
    for snr, seed in ((0.15, 10), (0.5, 11), (2.0, 12)):
        even, odd, truth = scene(LARGE, seed, snr)
        result = emrestore.denoise_arrays(even, odd, model=model)
        for name, volume in (("before", (even + odd) / 2), ("after", result.volume)):
            estimate = result.figures["snr"][name]
            assert abs(estimate["db"] - true_snr_db(volume[:, rows], truth[:, rows])) < 0.4
            assert estimate["standard_error"] < 1.5
            misses.append(
                abs(estimate["db"] - true_snr_db(volume, truth)) / estimate["standard_error"]
            )
    # One estimate in twenty lies beyond two standard errors of the whole volume's value.
    assert sorted(misses)[-2] < 2
    assert max(misses) < 3


def test_the_snr_per_shell_matches_the_truth(model):
    even, odd, truth = scene(LARGE, 11, 0.5)
    result = emrestore.denoise_arrays(even, odd, model=model)
    axes = np.ix_(*map(np.fft.fftfreq, LARGE))
    shell = (np.sqrt(sum(axis**2 for axis in axes)) / 0.05).astype(int).ravel()
    signal, error = (
        np.bincount(shell, np.abs(np.fft.fftn(v - v.mean())).ravel() ** 2)
        for v in (truth, result.volume - truth)
    )
    for index, measured in enumerate(result.figures["snr"]["shells"][:6]):
        true_db = 10 * np.log10(signal[index] / error[index])
        assert (
            abs(measured["after"]["db"] - true_db) < 0.5 + 2 * measured["after"]["standard_error"]
        )


def test_pure_noise_gets_no_snr_figure(model):
    even, odd = np.random.default_rng(0).normal(size=(2, 32, 64, 64))
    figures = emrestore.denoise_arrays(even, odd, model=model, trust_halves=True).figures
    assert figures["snr"] is None
    assert "too few" in figures["no_snr_because"]


def test_arrays_that_are_not_volumes_are_refused():
    with pytest.raises(emrestore.UserError, match=r"even must be a real \(z, y, x\) array"):
        emrestore.denoise_arrays(np.ones((4, 4)), np.ones((4, 4)))
    with pytest.raises(emrestore.UserError, match="call denoise_arrays"):
        emrestore.denoise(*scene()[:2])


def test_the_pretrained_start_helps_either_way_up_and_can_be_left_out():
    pair = scene((32, 96, 96), seed=7)

    def trained(order, **options):
        even, odd, truth = (volume.transpose(order) for volume in pair)
        result = emrestore.denoise_arrays(even, odd, steps=10, patch=24, **options)
        return true_snr_db(result.volume, truth), result.model.info.options["from_scratch"]

    upright, on_its_side = trained((0, 1, 2)), trained((1, 0, 2))
    from_scratch = trained((0, 1, 2), from_scratch=True)
    assert (upright[1], from_scratch[1]) == (False, True)
    assert upright[0] > from_scratch[0] + 3
    assert on_its_side[0] == pytest.approx(upright[0], abs=0.2)


def test_the_pretrained_start_invents_no_cell_in_pure_noise():
    even, odd, truth = scene((64, 128, 128), seed=2)
    empty = np.arange(128) >= 64
    result = denoised(even - truth * empty, odd - truth * empty, None, steps=1, patch=24)
    assert result[..., 80:].std() < 0.3 * result[..., :48].std()
    assert np.abs(result[..., 80:]).max() < 0.5 * np.abs(result[..., :48]).max()
