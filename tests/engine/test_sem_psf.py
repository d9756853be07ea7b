"""The PSF, against targets whose blur is known."""

import functools
import json

import numpy as np
import pytest
import tifffile
from scipy import ndimage, special

import emrestore
from emrestore import UserError
from emrestore.sem.blur import AIRY_SIGMA, Blur
from emrestore.sem.edge_fit import airy_step
from emrestore.sem.psf import by_direction
from emrestore.sem.repeats import Repeats
from emrestore.simulation.sem import add_noise, cross_target, scan_target

Y, X = np.indices((256, 256)) - 127.3


@functools.cache
def target(angles=(10, 40, 70), texture=0.15):
    return cross_target((480, 480), angles, texture, np.random.default_rng(0))


def noisy(clean, sigma=4, seed=0):
    return add_noise(clean, sigma, sigma**2 / 100, 0.4, np.random.default_rng(seed))


def measure(*scans):
    return Repeats([f"scan {index}" for index in range(len(scans))], scans).psf()


@pytest.mark.parametrize("sigma", [0.8, 4])
@pytest.mark.parametrize("airy", [False, True])
def test_the_width_on_textured_crosses(sigma, airy):
    psf = measure(noisy(scan_target(target(), Blur.round(sigma), airy)[1][0]))
    width, truth = (psf.airy, np.sqrt(sigma**2 - 1 / 12)) if airy else (psf.gaussian, sigma)
    assert width.sigma == pytest.approx(truth, rel=0.02)
    assert abs(width.sigma - truth) < 3.5 * width.error
    assert width.blur.major == width.blur.minor
    assert (psf.fitted["airy"][1] < psf.fitted["gaussian"][1]) == airy
    assert psf.on_target
    assert len(psf.dropped) > 5


@pytest.mark.parametrize(
    ("distance", "directions"), [(X, 1), (0.96 * X + 0.28 * Y, 1), (np.hypot(X, Y) - 70, 3)]
)
def test_edges_that_are_not_the_simulators(distance, directions):
    width = measure(noisy(50 + 150 * special.ndtr(distance / 1.2), 2)).gaussian
    assert width.sigma == pytest.approx(1.2, rel=0.02)
    assert width.directions == directions


def test_the_airy_step_is_that_of_the_papers_disk():
    places = np.arange(-400, 400.1, 0.5)
    radius = AIRY_SIGMA / 4 * np.hypot(places, places[:, None]) + 1e-9
    line = ((2 * special.j1(radius) / radius) ** 2).sum(0)
    slope = airy_step(places[None], np.array([[4.0]]))[1][0]
    assert slope / slope.max() == pytest.approx(line / line.max(), abs=0.004)


def test_an_astigmatic_beam():
    psf = measure(noisy(scan_target(target(), Blur(2.5, 1.5, 125), False)[1][0]))
    blur = psf.gaussian.blur
    assert (blur.major, blur.minor, blur.angle_deg) == pytest.approx((2.5, 1.5, 125), rel=0.02)
    widths = {round(angle, -1): sigma for angle, sigma, _, _ in by_direction(psf)}
    assert (widths[130], widths[40]) == pytest.approx((2.5, 1.5), rel=0.04)


def test_clipped_noise_does_not_change_the_width():
    view = scan_target(target(texture=0), Blur.round(2), False)[1][0]
    scan = noisy(view - 55, 10).clip(0, 130)
    assert np.mean((scan == 0) | (scan == 130)) > 0.25
    assert measure(scan).gaussian.sigma == pytest.approx(2, rel=0.02)


def test_a_hot_pixel_or_a_lack_of_noise_does_not_matter():
    view = scan_target(target((0,), 0), Blur.round(2), False)[1][0]
    scan = noisy(view)
    scan[20, 20] = 65535
    assert [measure(one).gaussian.sigma for one in (scan, view.round())] == pytest.approx(
        [2, 2], rel=0.02
    )


def test_a_level_that_is_cut_off_is_reported():
    assert measure(noisy(250 * special.ndtr(X / 2)).clip(30, 300)).clipped > 0.9


def test_padding_and_overlays_are_no_edges():
    flat = noisy(0 * X + 128)
    for image in (
        np.pad(flat, (25, 0)),
        ndimage.rotate(flat, 7, order=1),
        np.where(X > 0, flat, 0),
    ):
        with pytest.raises(UserError, match="no usable edges"):
            measure(image)
    with pytest.raises(UserError, match="sharper than a pixel"):
        measure(noisy(50 + 150.0 * (X > 0)))
    disk = noisy(50 + 150 * special.ndtr((60 - np.hypot(X, Y)) / 2.5))
    disk[10:35, 30:200] = 255
    assert measure(disk).gaussian.sigma == pytest.approx(2.5, rel=0.03)


def test_scans_of_another_focus_or_field_are_refused():
    sharp, soft = (scan_target(target(), Blur.round(sigma), False)[1][0] for sigma in (1.5, 2.2))
    with pytest.raises(UserError, match="focus or the specimen changed"):
        measure(noisy(sharp), noisy(soft, seed=1))
    with pytest.raises(UserError, match="scan 1 does not show the field"):
        measure(noisy(sharp), noisy(0 * sharp, seed=1))
    with pytest.raises(UserError, match="differ 257-fold"):
        measure(noisy(sharp), 257 * noisy(sharp, seed=1))
    with pytest.raises(UserError, match="scan 1 is a copy"):
        measure(noisy(sharp), noisy(sharp))


def random_texture(grain):
    field = ndimage.gaussian_filter(np.random.default_rng(grain).normal(size=(384, 384)), grain)
    return 128 + 30 * field / field.std()


@pytest.mark.parametrize(
    "clean",
    [0 * X + 99, 128 + X / 2, 128 + 60 * np.sin(X / 9), *map(random_texture, (1, 3, 8, 20))],
)
def test_no_edges_give_no_psf(clean):
    with pytest.raises(UserError, match="no usable edges"):
        measure(noisy(clean))


def test_the_command_on_drifting_scans(run, tmp_path):
    scene = {"cross": True, "size": [300, 320], "sigma": 1.2, "scans": 4, "pixel_size_nm": 5}
    assert run("simulate", output=tmp_path, **scene)[0] == 0
    files = {"input": tmp_path / "scene_scan.tif", "output": tmp_path / "psf.json"}
    code, said = run("psf", **files)
    psf = json.loads(files["output"].read_text())
    assert code == 0
    assert f"Gaussian sigma {psf['gaussian_sigma_px']:.3f}" in said
    assert (psf["gaussian_sigma_px"], psf["gaussian_sigma_nm"]) == pytest.approx((1.2, 6), rel=0.02)
    assert (psf["noise"]["alpha"], psf["noise"]["along"][0]) == pytest.approx((0.5, 0.3), abs=0.05)
    drifts = json.loads((tmp_path / "scene.scene.json").read_text())["figures"]["drifts_px"]
    assert -np.array(psf["shifts_px"]) == pytest.approx(np.array(drifts), abs=0.05)
    profile = psf["profile"]
    assert np.diff(profile["distance_px"]) @ profile["line_spread"] == pytest.approx(1, abs=0.03)
    assert (tmp_path / "psf.report.png").read_bytes().startswith(b"\x89PNG")
    assert "up to date" in run("psf", **files)[1]


def test_a_refusal_writes_no_psf_but_the_noise_can_be_had(run, tmp_path):
    tifffile.imwrite(tmp_path / "flat.tif", noisy(0 * X + 100))
    code, said = run("psf", input=tmp_path / "flat.tif", output=tmp_path / "psf.json")
    assert (code, (tmp_path / "psf.json").exists()) == (1, False)
    assert "flat.tif: There are no usable edges" in said
    assert run("psf", input=tmp_path / "flat.tif", output=tmp_path, noise_only=True)[0] == 0
    noise = json.loads((tmp_path / "flat_noise.json").read_text())["noise"]
    assert noise["sd"] == pytest.approx(np.sqrt(32), rel=0.03)


@pytest.mark.long
def test_real_images(data, tmp_path):
    series = np.load(data / "sem/deepfocus_series.npz")["images"]
    widths = [measure(image.astype(np.float32)) for image in series]
    assert np.diff([psf.gaussian.sigma for psf in widths]).min() > 0.2
    assert not any(psf.on_target for psf in widths)
    grid = emrestore.psf(data / "sem/vendor/zeiss_grid.tif", tmp_path).items[0].figures
    assert 12**-0.5 < grid["gaussian_sigma_px"] < 0.6
    assert grid["pixel_size_nm"] == pytest.approx(593.3, rel=1e-3)
    with pytest.raises(UserError, match="no usable edges"):
        emrestore.psf(data / "sem/n2v_sem_validation.tif", tmp_path)
