"""NLMS-SC and NLMS-SCD, against truth and against plain implementations of the paper."""

import functools
import json

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import restoration

from emrestore import UserError, deconvolve, deconvolve_image
from emrestore.contract.volumes import whole
from emrestore.sem.blur import Blur, blurred
from emrestore.sem.canvas import box_sum, filtered, stabilised
from emrestore.sem.deconvolution import Energy
from emrestore.sem.restoration import Restorer
from emrestore.simulation.sem import add_noise

CPU = torch.device("cpu")
restore = functools.partial(deconvolve_image, device="cpu")


@functools.cache
def cells(side=160):
    """Dark membranes about cells of different brightness, with grain, and 20 pixels to spare."""
    rng = np.random.default_rng(0)
    first, second = (ndimage.gaussian_filter(rng.normal(size=(side + 40,) * 2), s) for s in (7, 2))
    first, second = first / first.std(), second / second.std()
    return 130 + 30 * np.tanh(9 * first) - 80 * np.exp(-((first / 0.15) ** 2)) + 8 * second


def scan(blur=Blur.round(1.5), noise=(5, 0.5, 0.5), side=160):  # noqa: B008
    """Give the truth, its blurred view and the scan, of a specimen that goes on past them."""
    inner = np.s_[20:-20, 20:-20]
    view = next(blurred(cells(side), blur))[inner]
    return cells(side)[inner], view, add_noise(view, *noise, np.random.default_rng(1))


def error(image, truth):
    return np.sqrt(np.mean((image - truth) ** 2))


@given(st.integers(1, 7), st.integers(1, 3))
def test_box_sums(radius, spacing):
    side, width = 2 * radius + 1, 47
    flat = torch.rand(width * 60, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    steps = [spacing * (y * width + x) for y in range(side) for x in range(side)]
    expected = sum(flat[step : len(flat) - steps[-1] + step] for step in steps)
    assert torch.allclose(box_sum(flat, side, width, spacing), expected)


def test_nlms_sc_is_equation_4():
    restorer = Restorer(scan()[2], None, CPU)
    canvas, _, filters = restorer.canvas(whole((40, 40)))
    means, gain = restorer.means, filters.gain
    guide = filtered(stabilised(canvas, filters.noise), (gain / filters.colour).sqrt())
    result, own = means(canvas, filters), filtered(canvas, gain)
    for y, x in ((20, 20), (33, 15), (12, 40)):
        total, weights = means.own_weight * own[y, x], means.own_weight
        for v, u in np.ndindex(11, 11):
            patches = guide[y - 2 :, x - 2 :], guide[y + v - 7 :, x + u - 7 :]
            distance = ((patches[0][:5, :5] - patches[1][:5, :5]) ** 2).mean() / (2 * gain.mean())
            weight = (1 - (distance - 1) / (24 * means.strength**2)).clamp(0, 1) ** 8
            if (v, u) != (5, 5):
                total, weights = total + weight * canvas[y + v - 5, x + u - 5], weights + weight
        assert float(result[y, x]) == pytest.approx(float(total / weights), abs=1e-4)


@pytest.mark.long
def test_conjugate_gradients_reach_the_minimum_of_steepest_descent():
    restorer = Restorer(scan()[2], Blur.round(1.5), CPU)
    canvas, measured, filters = restorer.canvas(whole((32, 32)))
    problem = Energy(canvas, measured, filters, restorer.prior)

    def energy(x):
        """Equation 6, from its terms."""
        misfit = filtered(canvas - filtered(x, filters.transfer), filters.colour.rsqrt())
        flat = x.flatten()
        prior = sum((w * (flat[n:] - flat[:-n]) ** 2).sum() for n, w in problem.links.items())
        return (problem.precision * misfit**2).sum() + prior

    x = start = restorer.means(canvas, filters)
    gradient = torch.func.grad(energy)
    assert torch.allclose(gradient(x) / 2, problem.curvature(x) - problem.pull, atol=1e-4)
    for _ in range(600):
        down = problem.pull - problem.curvature(x)
        x = x + down * (down * down).sum() / (down * problem.curvature(down)).sum()
    quick = problem.minimum(start)
    assert float(energy(quick)) == pytest.approx(float(energy(x)), rel=1e-4)
    assert (quick - x)[measured].abs().max() < 0.03 * (start - x)[measured].abs().max()


@pytest.mark.parametrize(("sigma", "noise"), [(1, (15, 2, 0.6)), (2, (2, 0.1, 0.3))])
def test_defaults_beat_the_best_wiener_filter_and_denoising_alone(sigma, noise):
    truth, _, noisy = scan(Blur.round(sigma), noise)
    kernel = ndimage.gaussian_filter(np.pad([[1.0]], 10), sigma)
    padded = np.pad(noisy, 20, "symmetric")
    wiener = min(
        error(restoration.wiener(padded, kernel, balance, clip=False)[20:-20, 20:-20], truth)
        for balance in np.logspace(-3, 1, 12)
    )
    ours = error(restore(noisy, sigma=sigma), truth)
    assert ours < min(wiener, error(restore(noisy, method="nlms-sc"), truth))


def test_nlms_sc_beats_plain_non_local_means_under_correlated_noise():
    _, view, noisy = scan(noise=(10, 1, 0.6))
    plain = min(
        error(restoration.denoise_nl_means(noisy, patch, reach, h, sigma=15), view)
        for patch, reach in ((5, 3), (7, 5))
        for h in (8, 12, 16)
    )
    assert error(restore(noisy, method="nlms-sc"), view) < plain


@pytest.mark.parametrize("options", [{"sigma": 1.5}, {"method": "nlms-sc"}])
def test_tiles_leave_no_seams(options):
    noisy = scan(side=260)[2]
    difference = restore(noisy, **options) - restore(noisy, tile_memory_gb=0.001, **options)
    assert 0 < np.abs(difference).max() < 0.1 * 9.5


@pytest.mark.parametrize("options", [{"sigma": 1.5}, {"method": "nlms-sc"}])
def test_units_do_not_matter_and_smoothing_smooths(options):
    noisy = scan()[2].astype(float)
    result = restore(noisy, **options)
    for gain, offset in ((1e-7, 0), (-250, 65535)):
        assert error((restore(gain * noisy + offset, **options) - offset) / gain, result) < 0.1
    assert np.diff(restore(noisy, smoothing=8, **options)).std() < 0.95 * np.diff(result).std()


def test_borders_neither_ring_nor_wrap():
    ramp = np.add.outer(np.arange(160), np.arange(160)) * 0.5
    truth, _, noisy = scan(Blur.round(2), (2, 0, 0))
    miss = restore(noisy + ramp, sigma=2) - truth - ramp
    rim = np.pad(np.zeros((152, 152), bool), 4, constant_values=True)
    assert error(miss[rim], 0) < 1.5 * error(miss[~rim], 0)
    # Opposite borders differ by 80 levels, of which wrapping would carry some across.
    added = miss - (restore(noisy, sigma=2) - truth)
    assert max(abs(side.mean()) for side in (*added[[0, -1]], *added.T[[0, -1]])) < 1


def test_the_padding_of_an_aligned_stack_stays_and_does_not_ring():
    truth, _, noisy = scan(Blur.round(2), (2, 0, 0))
    padded = np.pad(noisy, ((30, 0), (0, 3)))
    result = restore(np.stack([padded, 0 * padded]), sigma=2)
    assert not result[0][padded == 0].any()
    assert not result[1].any()
    assert error(result[0, 30:, :-3], truth) < 1.1 * error(restore(noisy, sigma=2), truth)


def test_an_elliptical_psf_is_rescaled_and_used(tmp_path):
    truth, _, noisy = scan(Blur(3, 1, 30), (2, 0.1, 0.3))
    measured, errors = Blur(3, 1).rescaled(2), {}
    for angle in (30, -30):
        axes = {"major_sigma_px": measured.major, "minor_sigma_px": measured.minor}
        psf = {"gaussian_sigma_px": np.hypot(*axes.values()) / np.sqrt(2), "pixel_size_nm": 2}
        path = tmp_path / "psf.json"
        path.write_text(json.dumps(psf | {"elliptical": axes | {"angle_deg": angle}}))
        errors[angle] = error(restore(noisy, path, pixel_size_nm=4), truth)
    assert errors[30] < 0.8 * min(errors[-30], error(noisy, truth))


def test_the_command_keeps_the_format_and_warns_of_too_wide_a_psf(run, tmp_path):
    truth = scan()[0]
    tifffile.imwrite(tmp_path / "cell.tif", np.stack([truth, truth.T]).astype(np.uint8))
    assert run("simulate", input=tmp_path / "cell.tif", output=tmp_path, sigma=1.5)[0] == 0
    files = {"input": tmp_path / "cell_scan.tif", "output": tmp_path, "device": "cpu"}
    code, said = run("deconvolve", sigma=1.5, **files)
    before, after = (tifffile.imread(tmp_path / f"cell_scan{t}.tif") for t in ("", "_deconvolved"))
    assert (code, after.dtype, after.shape) == (0, np.uint8, before.shape)
    assert error(after[1], truth.T) < 0.7 * error(before[1], truth.T)
    assert np.array_equal(after[1], restore(before[1], sigma=1.5).round().clip(0, 255))
    assert "narrower" not in said
    assert "up to date" in run("deconvolve", sigma=1.5, **files)[1]
    assert "--overwrite" in run("deconvolve", sigma=3, **files)[1]
    assert "Use a narrower PSF" in run("deconvolve", sigma=3, overwrite=True, **files)[1]


def test_a_given_noise_model_is_used(tmp_path):
    noise = {"sd": 20, "variance_at_zero": 400, "alpha": 0, "least_variance": 1}
    (tmp_path / "n.json").write_text(json.dumps({"noise": noise | {"along": [0], "across": [0]}}))
    tifffile.imwrite(tmp_path / "a.tif", scan()[2])
    outcome = deconvolve(tmp_path / "a.tif", tmp_path, sigma=1.5, noise=tmp_path / "n.json")
    assert outcome.items[0].figures["noise"]["sd"] == pytest.approx(20)
    for gain in (1 / 16, 257):
        with pytest.raises(UserError, match="--noise has an SD of 20"):
            restore(gain * scan()[2], sigma=1.5, noise=tmp_path / "n.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sigma = 2", "which is JSON"),
        ("{}", 'lacks "gaussian_sigma_px"'),
        ('{"gaussian_sigma_px": NaN}', "must be a number"),
        ('{"gaussian_sigma_px": "1,5"}', "must be a number"),
        ('{"gaussian_sigma_px": 2, "elliptical": 3}', "major_sigma_px"),
        ('{"gaussian_sigma_px": 2, "format_version": 2}', "format version"),
        ('{"gaussian_sigma_px": 0.4, "pixel_size_nm": 40}', "too coarse"),
    ],
)
def test_bad_psf_files(text, cause, tmp_path):
    (tmp_path / "psf.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        restore(scan()[2], tmp_path / "psf.json", pixel_size_nm=4)


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (np.ones((50, 50)), {}, "either --psf or --sigma"),
        (np.ones((50, 50)), {"sigma": 1}, "no noise"),
        (np.eye(10), {"sigma": 1}, "at least 24 pixels"),
        (np.where(np.eye(50), np.nan, 1), {"sigma": 1}, "NaN"),
        (np.ones(50), {"sigma": 1}, "must be a real"),
    ],
)
def test_bad_images(image, options, cause):
    with pytest.raises(UserError, match=cause):
        restore(image, **options)


@pytest.mark.parametrize("shape", [(24, 24), (25, 160), (97, 31)])
def test_small_and_odd_images(shape):
    truth, _, noisy = (image[whole(shape)] for image in scan())
    for options in ({"sigma": 1.5}, {"method": "nlms-sc"}):
        assert error(restore(noisy, **options), truth) < error(noisy, truth)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_an_image_without_noise(dtype):
    truth = np.pad(np.full((60, 60), 200.0), 40, constant_values=50)
    view = (next(blurred(truth, Blur.round(2))) + 0.5).astype(dtype)
    assert error(restore(view, sigma=2), truth) < 0.8 * error(view, truth)


def test_a_hot_pixel_stays_and_harms_nothing():
    noisy = scan()[2]
    expected = restore(noisy, sigma=1.5)
    noisy[70, 90] = expected[70, 90] = 65535
    assert error(restore(noisy, sigma=1.5), expected) < 0.2


@pytest.mark.parametrize("sigma", [6, pytest.param(32, marks=pytest.mark.long)])
def test_far_too_wide_a_psf_is_noticed_and_held_back(sigma):
    noisy = scan()[2]
    restorer = Restorer(noisy, Blur.round(sigma), CPU)
    assert restorer.spectra.too_sharp
    assert next(restorer.pieces())[1].std() < 4 * noisy.std()


def test_a_specimen_of_the_finest_grain_is_not_taken_for_a_wrong_psf():
    rng = np.random.default_rng(2)
    view = next(blurred(rng.normal(128, 60, (200, 200)), Blur.round(1.5)))
    assert not Restorer(add_noise(view, 2, 0, 0, rng), Blur.round(1.5), CPU).spectra.too_sharp


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("options", [{"sigma": 1.5}, {"method": "nlms-sc"}])
def test_a_gpu_agrees_with_the_cpu(options):
    noisy = scan()[2]
    assert error(restore(noisy, device="cuda", **options), restore(noisy, **options)) < 0.1
