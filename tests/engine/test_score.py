import json

import numpy as np
import pytest
from helpers import scene, write
from scipy import ndimage
from skimage import metrics

import emrestore
from emrestore.io.images import write_tiff
from emrestore.quality import scores
from emrestore.quality.scores import Comparison, score


def noisy_pair(shape, seed=0):
    rng = np.random.default_rng(seed)
    sigma = [0 if size == 1 else 1.5 for size in shape]
    clean = ndimage.gaussian_filter(rng.standard_normal(shape), sigma, mode="wrap")
    return clean + rng.normal(0, 0.05, shape), clean


@pytest.mark.parametrize("shape", [(1, 90, 131), (41, 50, 33)])
def test_blocks_give_scikit_images_figures_for_the_whole(shape, monkeypatch):
    monkeypatch.setattr(scores, "_SSIM_BLOCKS", {2: (1, 40, 40), 3: (16, 16, 16)})
    noisy, clean = (values + 1000 for values in noisy_pair(shape))
    figures = score(Comparison(noisy, clean, shape), shape[0] > 1, None, False)
    both, peak = (clean.squeeze(), noisy.squeeze()), np.ptp(clean)
    assert figures["psnr_db"] == pytest.approx(
        metrics.peak_signal_noise_ratio(*both, data_range=peak)
    )
    assert figures["ssim"] == pytest.approx(metrics.structural_similarity(*both, data_range=peak))
    assert figures["correlation"] == pytest.approx(np.corrcoef(noisy.flat, clean.flat)[0, 1])


@pytest.mark.parametrize("shape", [(1, 700, 900), (64, 128, 101)])
def test_the_curve_is_the_one_that_the_spectra_predict(shape, monkeypatch):
    monkeypatch.setattr(scores, "_SPECTRUM_BLOCKS", {2: (1, 512, 512), 3: (64, 64, 64)})
    figures = score(Comparison(*noisy_pair(shape), shape), shape[0] > 1, None, False)
    frequency = np.array(figures["cycles_per_pixel"])
    snr = np.exp(-((2 * np.pi * 1.5 * frequency) ** 2)) / 0.05**2
    assert np.abs(figures["fourier_correlation"] - np.sqrt(snr / (1 + snr))).max() < 0.07
    half_way = np.sqrt(np.log(3 / 0.05**2)) / (2 * np.pi * 1.5)
    assert figures["resolution_pixels"]["0.5"] == pytest.approx(1 / half_way, rel=0.03)


def test_a_shared_gradient_does_not_correlate_at_high_frequency():
    noise = np.random.default_rng(0).standard_normal((2, 1, 256, 256)) + np.arange(256)
    figures = score(Comparison(*noise, (1, 256, 256)), False, None, False)
    assert abs(np.mean(figures["fourier_correlation"][50:])) < 0.03


def test_images_are_paired_by_name_printed_and_plotted(tmp_path, run):
    clean = np.random.default_rng(0).integers(20, 200, (2, 40, 50)).astype(np.uint8)
    for index, error in ((2, 1), (10, 10)):
        write_tiff(tmp_path / "out" / f"s{index}_denoised.tif", clean[index // 10] + error, 50)
        write_tiff(tmp_path / "truth" / f"s{index}.tif", clean[index // 10])
    files = {"input": tmp_path / "out", "reference": tmp_path / "truth"}
    code, text = run("score", **files, output=tmp_path / "scores")
    assert code == 0
    assert "s2_denoised: PSNR 48.13 dB (range 255)" in text
    assert "Mean of 2: PSNR 38.13 dB" in text
    assert (tmp_path / "scores" / "s10_denoised.score.png").read_bytes()[:4] == b"\x89PNG"
    kept = json.loads((tmp_path / "scores" / "s10_denoised.score.json").read_text())["figures"]
    assert (kept["rmse"], kept["curve"], kept["pixel_size_angstrom"]) == (10, "FRC", 50)
    assert emrestore.score(**files, match_intensity=True).items[1].figures["rmse"] < 1e-9


def test_volumes_get_an_fsc_and_bad_pairs_a_message(tmp_path, run):
    even, _, truth = scene()
    paths = [write(tmp_path / name, v) for name, v in (("a.mrc", even), ("truth.mrc", truth))]
    assert "FSC 0.5 at" in run("score", input=paths[0], reference=paths[1])[1]
    assert "PSNR infinite" in run("score", input=paths[1], reference=paths[1])[1]
    code, text = run("score", input=write(tmp_path / "b.mrc", even[1:]), reference=paths[1])
    assert code == 1
    assert "b.mrc is 31×64×64 but its reference" in text
    write_tiff(tmp_path / "nan.tif", np.where(even > 3, np.nan, even))
    assert "not finite" in run("score", input=tmp_path / "nan.tif", reference=paths[1])[1]


def test_one_input_finds_its_reference_and_an_inversion_is_told(tmp_path, run):
    clean = np.random.default_rng(0).integers(20, 200, (2, 40, 50)).astype(np.uint8)
    for name, values in zip("ab", clean):
        write_tiff(tmp_path / "refs" / f"{name}.tif", values)
    write_tiff(tmp_path / "b_denoised.tif", 255 - clean[1])
    files = {"input": tmp_path / "b_denoised.tif", "reference": tmp_path / "refs"}
    code, text = run("score", **files, match_intensity=True)
    assert (code, "SSIM 1.0000" in text, "after inverting" in text) == (0, True, True)
