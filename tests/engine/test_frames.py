import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from movie_files import movie, specimen

from emrestore.tomography.camera import fit_gain, hot_pixels, stand_ins, turned
from emrestore.tomography.drift import smoothed
from emrestore.tomography.frames import align
from emrestore.tomography.sums import Exposure, sum_frames


def reader(frames, device="cpu"):
    return lambda index: torch.from_numpy(frames[index].astype(np.float32)).to(device)


def worst_error(frames, truth, band=0.125):
    return np.hypot(*(align(reader(frames), len(frames), band).drift - truth).T).max()


@pytest.mark.parametrize(("count", "drift"), [(2, 3), (7, 6), (12, 60)])
def test_drift_is_found_at_a_third_of_an_electron(count, drift):
    frames, truth = movie(0.3 * specimen((480, 601), 0.4), count, drift)
    assert worst_error(frames, truth) < 0.2


@pytest.mark.parametrize("band", [0.08, 0.16])
def test_large_frames_are_binned_without_a_loss(band, monkeypatch):
    monkeypatch.setattr("emrestore.tomography.frames._MOST_UNBINNED", 0)
    assert worst_error(*movie(10 * specimen((303, 401)), 6, 15), band) < 0.1


@settings(max_examples=10)
@given(st.integers(100, 180), st.integers(100, 180), st.sampled_from([0.06, 0.125, 0.25]))
def test_jumps_are_found_at_any_size_and_band(height, width, band):
    rng, field = np.random.default_rng(0), 1000 * specimen((200, 200))
    jumps = rng.integers(-5, 6, (5, 2))
    frames = np.stack([np.roll(field, jump, (0, 1))[10:, 10:][:height, :width] for jump in jumps])
    assert worst_error(rng.poisson(frames), jumps - jumps.mean(0), band) < (0.02 / band)


def test_a_fixed_pattern_does_not_hold_the_frames_still():
    pattern = np.random.default_rng(2).normal(1, 0.2, (256, 256))
    frames, truth = movie(20 * specimen((256, 256), 0.05), 8, 10, sensitivity=pattern)
    # Left in, the pattern gives an error of 1.9 pixels.
    assert worst_error(frames, truth) < 0.5


@pytest.mark.parametrize("drift", [1, 2, 4])
def test_a_sharp_specimen_is_not_taken_for_a_fixed_pattern(drift):
    sharp = np.random.default_rng(5).normal(10, 2.5, (256, 256))
    assert worst_error(*movie(sharp, 8, drift)) < 0.3


def test_halves_of_pure_noise_stay_independent():
    frames, _ = movie(np.full((512, 512), 0.3), 10)
    found = align(reader(frames), 10, 0.125)
    assert found.error_pixels is None
    assert not found.drift.any()
    # With a specimen in the band the frames do move, and all above it is still noise.
    frames, _ = movie(0.3 * specimen((512, 512), 0.2), 10, 6)
    sums = sum_frames(reader(frames), align(reader(frames), 10, 0.125).drift)
    above = torch.hypot(torch.fft.fftfreq(512)[:, None], torch.fft.rfftfreq(512)) > 0.2
    even, odd = (torch.fft.rfft2(sums[half])[above] for half in ("even", "odd"))
    assert abs(torch.vdot(even, odd).real / (even.norm() * odd.norm())) < 0.01


def test_smoothing_helps_a_smooth_path_and_spares_a_sure_jump():
    rng, path = np.random.default_rng(0), np.linspace(-3, 3, 30)
    assert np.std(smoothed(path + rng.normal(0, 1, 30), 1)[0] - path) < 0.4
    step = np.sign(path) * 5
    assert np.abs(smoothed(step, 0.05)[0] - step).max() < 0.05


@pytest.mark.parametrize("exposures", [[1] * 3, [1] * 8, [1, 1, 1, 2, 2], [-1] * 3])
def test_the_three_sums_have_one_level(exposures):
    frames = np.multiply.outer(exposures, specimen())
    sums = sum_frames(reader(frames), np.zeros((len(frames), 2)))
    for image in sums.values():
        assert np.allclose(image, frames.sum(0), rtol=1e-4)


@pytest.mark.parametrize(("binning", "shape"), [(2, (64, 90)), (3, (65, 92)), (4, (60, 62))])
def test_a_binned_pixel_is_centred_on_its_block(binning, shape):
    y, x = np.ogrid[: shape[0], : shape[1]]
    blob = np.exp(-((y - 30) ** 2 + (x - 33) ** 2) / 100)
    top, left = (side % binning // 2 for side in shape)
    height, width = (side // binning for side in shape)
    kept = blob[top:, left:][: height * binning, : width * binning]
    expected = 2 * kept.reshape(height, binning, width, binning).sum((1, 3))
    full = sum_frames(reader([blob, blob]), np.zeros((2, 2)), binning)["full"]
    assert np.abs(full.numpy() - expected).max() < 0.03 * expected.max()


def test_dose_weighting_follows_the_critical_exposure():
    wave = np.cos(2 * np.pi * np.arange(80) / 5) + np.full((16, 1), 3)
    for voltage, critical in ((300, 14.14), (200, 11.31)):
        full = sum_frames(reader([wave / 2] * 2), np.zeros((2, 2)), 1, Exposure(20, 2, voltage))
        assert full["full"].mean() == pytest.approx(3)
        assert full["full"].max() - 3 == pytest.approx(np.exp(-20 / 2 / critical), rel=1e-3)


def test_imods_codes_flip_and_then_turn():
    # Row 0 is at the bottom, so a counter-clockwise turn takes bottom left to bottom right.
    image = np.array([[1, 0, 0], [0, 0, 0]])
    assert [np.argwhere(turned(image, code))[0].tolist() for code in (1, 4, 5, 6)] == [
        [0, 1],
        [0, 2],
        [2, 1],
        [1, 0],
    ]


@pytest.mark.parametrize("code", range(8))
def test_a_gains_turn_shows_in_the_frames(code):
    gain = np.random.default_rng(3).normal(1, 0.08, (201, 201)).astype(np.float32)
    total = movie(specimen((201, 201)), sensitivity=1 / turned(gain, code))[0].sum(0, np.float32)
    fit = fit_gain(total, gain)
    assert (fit.best, fit.is_found) == (code, True)
    assert fit.shares[code] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("electrons", [0.1, 3, 500])
def test_hot_pixels_are_found_and_no_others(electrons):
    total = np.random.default_rng(0).poisson(electrons * specimen((700, 700))).astype(np.float32)
    total[:, :200] //= 5
    planted = [0, 1500, 1501, 250_300, total.size - 1]
    total.flat[planted] = 5 * electrons + 30
    assert hot_pixels(total).tolist() == planted


def test_stand_ins_are_good_and_near():
    bad = np.zeros((40, 50), bool)
    bad[:, 10:13] = bad[0] = True
    targets, sources = stand_ins(bad, np.random.default_rng(0))
    assert not bad.flat[sources].any()
    assert np.median(np.abs(sources % 50 - targets % 50)) <= 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_gives_the_cpus_drift_and_sums():
    frames, _ = movie(5 * specimen(), 7, 6)
    drifts = [align(reader(frames, device), 7, 0.125).drift for device in ("cpu", "cuda")]
    assert np.allclose(*drifts, atol=0.02)
    cpu, gpu = (
        sum_frames(reader(frames, device), drifts[0], 2, Exposure(5, 2, 300))["odd"].cpu()
        for device in ("cpu", "cuda")
    )
    assert torch.allclose(cpu, gpu, atol=1e-2)
