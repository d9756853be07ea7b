import numpy as np
import pytest
import torch
from helpers import random_network, scene
from image_helpers import BRIEFLY, SIGMA, gain_db, noisy, tissue
from scipy import ndimage

import emrestore
from emrestore.learning import matching, windows
from emrestore.learning.model import Model, ModelInfo
from emrestore.learning.planes import Plane, planes_of
from emrestore.sem.registration import register, shifted

SHORT = {"steps": 150, "patch": 32, "batch": 4, "device": "cpu"}


def plane(image):
    return Plane(image[None], 0, "image")


def random_model(**architecture):
    typical = {"mean": 0.0, "std": 40.0, "grain": SIGMA}
    info = ModelInfo(architecture, "noise2void", normalisation=typical)
    network = random_network(**architecture)
    for norm in getattr(network, "norms", {}).values():
        norm.reset_parameters()
    return Model(network, info)


@pytest.fixture(scope="module")
def white_model():
    clean = np.concatenate([tissue(), np.full((96, 192), 120, np.float32)])
    return emrestore.train_images(noisy(clean), **SHORT | {"steps": 250})


@pytest.mark.long
def test_white_noise_goes_and_its_level_is_found(white_model):
    assert white_model.info.noise["sd"] == pytest.approx(SIGMA, rel=0.04)
    assert "white Gaussian" in white_model.info.noise["training"]
    truth = tissue(seed=1)
    image = noisy(truth, 1)
    result = emrestore.denoise_image(image, model=white_model).image
    assert gain_db(result, image, truth) > 6.5
    assert result.mean() == pytest.approx(image.mean(), abs=0.5)


@pytest.mark.long
def test_pure_noise_comes_out_flat_with_no_checkerboard(white_model):
    result = emrestore.denoise_image(noisy(np.full((256, 256), 120.0), 2), model=white_model).image
    assert result.std() < 0.25 * SIGMA
    assert result.reshape(32, 8, 32, 8).mean((0, 2)).std() < 0.02 * SIGMA


@pytest.mark.long
def test_a_result_scales_with_its_input_and_padding_stays(white_model):
    image = noisy(tissue(seed=1), 1)
    image[:40] = 7
    result = emrestore.denoise_image(image, model=white_model).image
    assert np.array_equal(result[:40], image[:40])
    for gain, offset in ((1e-5, 0), (200, 30_000)):
        other = emrestore.denoise_image(gain * image + offset, model=white_model).image
        assert np.std((other - offset) / gain - result) < 0.05 * SIGMA


@pytest.mark.long
def test_a_model_warns_of_noise_that_it_does_not_know(white_model):
    def notes(correlation):
        image = noisy(tissue(seed=1), 1, correlation)
        return emrestore.denoise_image(image, model=white_model).figures["notes"]

    assert not notes(0)
    assert "correlated otherwise" in notes(0.45)[0]


@pytest.mark.long
def test_scan_noise_that_plain_noise2void_keeps_is_removed(capsys):
    truth = tissue()
    image = noisy(truth, correlation=0.5, sigma=10, alpha=3)
    ours = gain_db(emrestore.denoise_image(image, **SHORT).image, image, truth)
    assert "correlated beyond" not in capsys.readouterr().err
    plain = gain_db(emrestore.denoise_image(image, masking="ups", **SHORT).image, image, truth)
    assert "correlated beyond" in capsys.readouterr().err
    assert ours > plain + 1 > 2


@pytest.mark.long
def test_a_volume_is_denoised_in_3d():
    truth = tissue((24, 48, 48))
    volume = noisy(truth, correlation=0.4, sigma=40)
    result = emrestore.denoise_image(
        volume, volume=True, **SHORT | {"patch": 24, "batch": 1, "steps": 120}
    )
    assert result.model.network.axes == 3
    assert gain_db(result.volume, volume, truth) > 6


def test_noise_that_no_blind_spot_covers_is_refused():
    smoothed = ndimage.gaussian_filter(scene().even, 1.5)
    with pytest.raises(emrestore.UserError, match="half tomograms"):
        emrestore.denoise_image(smoothed, volume=True, **BRIEFLY)


@pytest.mark.long
@pytest.mark.parametrize("pairing", ["target", "odd", "neighbours"])
def test_pairs_remove_noise_that_is_correlated_both_ways(pairing):
    truth = tissue()
    first, second = (truth + 2 * ndimage.uniform_filter(noisy(0 * truth, n), 2) for n in (1, 2))
    if pairing == "target":
        slow = 3 * shifted(noisy(truth, 3, sigma=3), (2.4, -3.3)) + 500
        result = emrestore.denoise_image(first, target=slow, **SHORT).image
    elif pairing == "odd":
        result = emrestore.denoise_image(first, odd=np.roll(second, 3, 1), **SHORT).image
        first = (first + second) / 2
    else:
        stack = np.stack([first, np.roll(second, 5, 0)])
        result = emrestore.denoise_image(stack, neighbours=True, **SHORT).image[0]
    assert gain_db(result, first, truth) > 2.5
    assert np.abs(register(truth, result).shift).max() < 0.1


def test_slow_scans_are_registered_matched_and_averaged():
    truth = tissue()
    fast = plane(noisy(truth, sigma=40, correlation=0.4))
    slow = [
        plane(gain * shifted(noisy(truth, seed, sigma=6), shift) + 100)
        for seed, gain, shift in ((1, 2, (3.5, -1.3)), (2, 2.5, (-0.4, 6.2)), (3, 0.5, (0, 0)))
    ]
    (window,) = matching.cut_with_targets(fast, slow, fast.windows())
    valid = np.isfinite(window[1])
    assert 0.9 < valid.mean() < 0.97
    assert np.std((window[1] - truth)[valid]) < 1.25 * 6 / 3**0.5
    assert np.polyfit(truth[valid], window[1][valid], 1)[0] == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    ("partner", "message"),
    [
        ({"target": noisy(tissue(seed=5), 1, sigma=3)}, "does not register"),
        ({"target": noisy(tissue())}, "share their noise"),
        ({"target": np.mean([noisy(tissue(), n) for n in range(8)], 0)}, "share their noise"),
        ({"target": ndimage.rotate(tissue(), 2, reshape=False, mode="reflect")}, "is rotated"),
        ({"odd": 257 * noisy(tissue(), 1)}, "grey scales"),
        ({"masking_radius": 3, "masking": "gps"}, "--masking-radius needs"),
        ({"blind_radius": 3}, "--blind-radius needs"),
        ({"target": tissue()[:, :100]}, "same number of pixels"),
        ({"odd": noisy(tissue(seed=5), 1)}, "same specimen"),
        ({"odd": noisy(tissue()) + noisy(tissue(), 1)}, "share their noise"),
        ({"odd": noisy(tissue()), "trust_halves": True}, "share their noise"),
        ({"neighbours": True}, "no two neighbouring"),
        ({"odd": tissue(), "masking": "ups"}, "only one of"),
    ],
)
def test_wrong_pairs_are_refused(partner, message):
    with pytest.raises(emrestore.UserError, match=message):
        emrestore.denoise_image(noisy(tissue()), **partner, **BRIEFLY)


def test_planes_that_do_not_match_are_not_averaged():
    clean = np.stack([tissue((96, 96), seed) for seed in range(5)])
    even, odd = noisy(clean), noisy(clean, 1)
    with pytest.raises(emrestore.UserError, match="in 4 of the 5 planes"):
        emrestore.denoise_image(even, odd=odd[::-1], **BRIEFLY)
    odd = odd[[0, 1, 2, 4, 3]]
    done = emrestore.denoise_image(even, odd=odd, **BRIEFLY)
    assert "plane(s) 3, 4, from 0. Only the even" in done.figures["notes"][0]
    assert np.array_equal(done.image[3:], emrestore.denoise_image(even[3:], model=done.model).image)
    trusted = emrestore.denoise_image(even, odd=odd, model=done.model, trust_halves=True)
    assert "averaged all the same" in trusted.figures["notes"][0]
    tiny = emrestore.denoise_image(even[0, :5], model=done.model)
    assert "only copied" in tiny.figures["notes"][0]


def test_real_fast_and_slow_scans_are_accepted(data):
    pairs = np.load(data / "sem/emdiffuse_pairs.npz")
    for fast, slow in zip(map(plane, pairs["noisy"]), map(plane, pairs["reference"])):
        (window,) = matching.cut_with_targets(fast, [slow], fast.windows()[:1])
        assert np.isfinite(window).mean() > 0.95


def test_bad_images_are_refused():
    holed = noisy(tissue())
    holed[100, 17] = np.nan
    for image, message in (
        (holed, "y=100, x=17"),
        (np.ones((64, 64)), "nothing to train on"),
        (noisy(tissue())[:10], "nothing to train on"),
        (np.ones(5), "must be a real"),
    ):
        with pytest.raises(emrestore.UserError, match=message):
            emrestore.denoise_image(image, **BRIEFLY)


@pytest.mark.long
@pytest.mark.parametrize(
    ("partner", "kernel", "channels", "weights"),
    [
        ({}, 3, 96, 2_987_000),
        ({"target": tissue()}, 5, 32, 923_000),
        ({"odd": noisy(tissue(), 1)}, 3, 32, 332_000),
    ],
)
def test_the_paper_presets_have_the_published_networks(
    tmp_path, partner, kernel, channels, weights
):
    image = noisy(tissue())
    model = emrestore.train_images(image, preset="paper", **partner, **BRIEFLY)
    assert (
        model.info.architecture.items()
        >= {"depth": 2, "kernel": kernel, "channels": channels}.items()
    )
    assert sum(p.numel() for p in model.network.parameters()) == pytest.approx(weights, rel=0.01)
    emrestore.save_model(model, tmp_path / "m.safetensors")
    kept, read = (
        emrestore.denoise_image(image[:50, :41], model=m).image
        for m in (model, tmp_path / "m.safetensors")
    )
    assert np.abs(kept - read).max() < 1e-3


@pytest.mark.parametrize(
    ("shape", "architecture"),
    [
        (
            (301, 427),
            {"name": "pyramid", "axes": 2, "channels": 8, "coarse_channels": 8, "depth": 3},
        ),
        (
            (9, 131, 150),
            {"name": "pyramid", "axes": 3, "channels": 4, "coarse_channels": 4, "depth": 2},
        ),
        ((150, 203), {"name": "unet", "axes": 2, "channels": 4, "depth": 2, "batch_norm": True}),
    ],
)
def test_tiles_leave_no_seams(shape, architecture):
    model, image = random_model(**architecture), noisy(tissue(shape))
    image[..., 100:140, :70] = 0
    whole = emrestore.denoise_image(image, model=model).image
    tiled = emrestore.denoise_image(
        image, model=model, tile_memory_gb=0.001 * len(shape) ** 1.5
    ).image
    assert np.abs(tiled - whole).max() < 1e-5 * np.abs(whole).max()


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (7, 7), (2, 40, 33)])
def test_any_size_is_restored(shape):
    model = random_model(name="pyramid", axes=2, channels=8, coarse_channels=8, depth=3)
    result = emrestore.denoise_image(noisy(np.zeros(shape)), model=model).image
    assert result.shape == shape
    assert np.isfinite(result).all()


def test_a_deep_stack_is_sampled_from_end_to_end_within_the_limit(monkeypatch):
    monkeypatch.setattr(windows, "MAX_PIXELS", 10 * 48**2)
    stack, read = noisy(np.zeros((100, 48, 48))), []

    def source(one):
        return windows.Source(
            one, lambda boxes: read.append(one.z) or windows.cut_alone(one, boxes)
        )

    sample = windows.sample_windows(list(map(source, planes_of(stack, "stack", 2))), seed=0)
    assert len(sample.windows) == 10
    assert read == list(range(0, 100, 10))


def test_images_of_unlike_noise_are_brought_to_one_scale():
    planes = [plane(noisy(tissue(), n, sigma=sigma)) for n, sigma in enumerate((10, 20, 60))]
    sources = [windows.Source(p, lambda boxes, p=p: windows.cut_alone(p, boxes)) for p in planes]
    grains = [plane(window[0]).look.grain for window in windows.sample_windows(sources, 0).windows]
    assert grains == pytest.approx([grains[0]] * 3, rel=0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"blind_spot": "row"},
        {"masking": "median"},
        {"target": tissue()},
        {"odd": noisy(tissue(), 1)},
    ],
)
def test_a_gpu_trains_and_agrees_with_the_cpu(options):
    image = noisy(tissue())
    on_gpu = emrestore.denoise_image(image, **options, **SHORT | {"device": "cuda"})
    assert gain_db(on_gpu.image, image, tissue()) > 4
    on_cpu = emrestore.denoise_image(
        image, odd=options.get("odd"), model=on_gpu.model, device="cpu"
    )
    assert np.std(on_cpu.image - on_gpu.image) < 0.01 * SIGMA
