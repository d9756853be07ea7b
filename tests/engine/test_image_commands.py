"""`denoise` and `train` on image files."""

import json
import subprocess
import sys

import mrcfile
import numpy as np
import pytest
import tifffile
from helpers import CRYOCARE, write, write_pair
from image_helpers import BRIEFLY, noisy, tissue

import emrestore
from emrestore.contract.targets import find_owners
from emrestore.learning import matching
from emrestore.learning.training import Trainer

CLEAN = tissue((96, 96))


def save(path, values, size_nm=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = {"resolution": (1 / size_nm,) * 2, "metadata": {"unit": "nm"}}
    tifffile.imwrite(path, np.clip(values, 0, 255).round().astype(np.uint8), imagej=True, **tags)
    return path


def header(path):
    return emrestore.load_model(path).info


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    path = folder / "n2v.safetensors"
    emrestore.train(input=save(folder / "a.tif", noisy(CLEAN)), output=path, **BRIEFLY)
    return path


def test_a_folder_of_mixed_sizes_keeps_format_and_bar_and_is_not_done_twice(run, tmp_path):
    images = {"a": noisy(CLEAN), "b": noisy(tissue((2, 70, 131)))}
    for name, values in images.items():
        values[..., -10:, :] = 255 * (np.arange(values.shape[-1]) % 2)
        save(tmp_path / f"in/{name}.tif", values)
    options = {"input": tmp_path / "in", "output": tmp_path / "out", "data_bar_rows": 10}
    code, printed = run("denoise", **options, **BRIEFLY)
    assert (code, "with 3 images" in printed) == (0, True)
    model = tmp_path / "out/model.safetensors"
    assert header(model).voxel_size_angstrom == pytest.approx(40)
    assert header(model).noise["sd"] == pytest.approx(20, rel=0.15)
    for name in images:
        given = tifffile.imread(tmp_path / f"in/{name}.tif")
        result = tifffile.imread(tmp_path / f"out/{name}_denoised.tif")
        expected = emrestore.denoise_image(given[..., :-10, :], model=model).image
        assert result.dtype == np.uint8
        assert np.array_equal(result[..., -10:, :], given[..., -10:, :])
        assert np.abs(result[..., :-10, :] - expected.clip(0, 255)).max() <= 0.501
    assert run("denoise", **options, **BRIEFLY)[1].count("is up to date") == 3
    code, printed = run("denoise", masking="median", **options, **BRIEFLY)
    assert (code, "--overwrite" in printed) == (1, True)


def test_an_interrupted_run_resumes_to_the_same_bytes(run, tmp_path, monkeypatch):
    options = {"input": save(tmp_path / "a.tif", noisy(CLEAN, 0, 0.4)), **BRIEFLY, "steps": 6}
    assert run("train", output=tmp_path / "whole", **options)[0] == 0
    take_step = Trainer._take_step

    def failing(trainer):
        if trainer.step == 3:
            raise KeyboardInterrupt
        take_step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr("emrestore.commands.session._FIRST_CHECKPOINT_SECONDS", 0)
        patch.setattr(Trainer, "_take_step", failing)
        assert run("train", output=tmp_path / "cut", **options)[0] == 130
    assert "Resuming from step 1" in run("train", output=tmp_path / "cut", **options)[1]
    whole, cut = (tmp_path / name / "model.safetensors" for name in ("whole", "cut"))
    assert whole.read_bytes() == cut.read_bytes()


def test_care_finds_repeats_and_denoises_inputs_without_a_target(run, tmp_path):
    for field in (1, 2, 10):
        save(tmp_path / f"field_{field}_fast.tif", noisy(tissue((96, 96), field), field))
    for field, repeat in ((1, 1), (1, 2), (10, 1)):
        slow = noisy(tissue((96, 96), field), 20 + repeat, sigma=3)
        save(tmp_path / f"field_{field}_slow_{repeat}.tif", slow)
    options = {"input": tmp_path / "*fast.tif", "target": tmp_path / "*slow*", **BRIEFLY}
    code, printed = run("denoise", output=tmp_path / "out", **options)
    assert (code, "with 2 images: CARE" in printed) == (0, True)
    assert len(list(tmp_path.glob("out/*_denoised.tif"))) == 3
    save(tmp_path / "field_2_slow_1.tif", noisy(CLEAN, 30, sigma=3))
    code, printed = run("train", output=tmp_path / "other", **options)
    assert (code, "field_2_slow_1.tif does not register" in printed) == (1, True)


@pytest.mark.parametrize(
    ("targets", "owners"),
    [
        (["a_2", "a_1"], [1, 0]),
        (["a_1_GT", "A_02_GT", "a_3_GT"], [0, 1, None]),
        (["a_1_1", "a_1_2", "a_2_1"], [0, 0, 1]),
        (["a_1 slow rep1", "a_2 slow rep2"], [0, 1]),
    ],
)
def test_targets_find_their_inputs(targets, owners):
    assert find_owners(targets, ["a_1", "a_2"]) == owners


@pytest.mark.parametrize("ending", [".tif", ".mrc", ".mrcs"])
def test_even_and_odd_images_go_to_cryocare_on_projections(run, tmp_path, ending):
    clean = np.stack([CLEAN] * 2) if ending == ".mrcs" else CLEAN
    for seed, half in enumerate(("even", "odd")):
        (save if ending == ".tif" else write)(tmp_path / f"m_{half}{ending}", noisy(clean, seed))
    assert run("denoise", even=tmp_path, odd=tmp_path, output=tmp_path / "out", **BRIEFLY)[0] == 0
    assert header(tmp_path / "out/model.safetensors").method == "cryocare-pairs"
    assert (tmp_path / f"out/m_denoised{ending}").exists()


def test_neighbours_follow_the_angles_and_noise2void_takes_tilts_singly(run, tmp_path, monkeypatch):
    stack = write(tmp_path / "TS.mrc", noisy(np.stack([CLEAN] * 3)))
    (tmp_path / "TS.rawtlt").write_bytes(b"0\r\n3\r\n-3\r\n")
    pairs, cut = [], matching.cut_with_neighbour
    monkeypatch.setattr(
        matching,
        "cut_with_neighbour",
        lambda a, b, boxes: pairs.append((a.z, b.z)) or cut(a, b, boxes),
    )
    for method in ("neighbours", "noise2void"):
        output = tmp_path / f"{method}.mrc"
        assert run("denoise", input=stack, method=method, output=output, **BRIEFLY)[0] == 0
        assert header(tmp_path / f"{method}_model.safetensors").architecture["axes"] == 2
        assert mrcfile.read(output).shape == (3, 96, 96)
    assert pairs == [(2, 0), (0, 1)]


def test_one_bad_image_does_not_stop_the_others(run, tmp_path, image_model):
    holed = noisy(CLEAN)
    holed[5, 6] = np.inf
    tifffile.imwrite(tmp_path / "a.tif", holed)
    save(tmp_path / "b.tif", noisy(CLEAN))
    save(tmp_path / "c.tif", noisy(CLEAN), size_nm=8)
    code, printed = run("denoise", input=tmp_path, model=image_model, output=tmp_path / "out")
    assert code == 1
    assert "a.tif holds NaN" in printed
    assert "--allow-other-voxel-size" in printed
    assert [path.name for path in tmp_path.glob("out/*.tif")] == ["b_denoised.tif"]
    assert json.loads((tmp_path / "out/b_denoised.result.json").read_text())["status"] == "done"


def test_what_does_not_go_together_is_refused(run, tmp_path, image_model):
    image, other = save(tmp_path / "a.tif", noisy(CLEAN)), save(tmp_path / "b.tif", CLEAN, 8)
    volume = write_pair(tmp_path)[0]
    pair = {"even": volume, "odd": tmp_path / "TS_odd.mrc"}
    for options, message in (
        ({"input": image, "target": image}, "its own --target"),
        ({"input": image, "target": other}, "one magnification"),
        ({"input": image, "target": other, "masking": "gf"}, "are for Noise2Void"),
        ({"input": image, "mask": volume}, "--mask is for half tomograms"),
        ({"input": image, "method": "neighbours"}, "needs stacks"),
        ({"input": [image, volume]}, "is a volume but"),
        ({"input": image, "model": CRYOCARE / "tiny_depth2.tar.gz"}, "for half tomograms"),
        ({"even": image, "odd": image}, "the same file"),
        (pair | {"masking": "median"}, "--masking is for images"),
        (pair | {"pixel_size_nm": 5}, "--pixel-size-nm is for images"),
        (pair | {"result_type": "same"}, "--result-type same is for images"),
        (pair | {"data_bar_rows": 4}, "--data-bar-rows is for images"),
    ):
        code, printed = run("denoise", output=tmp_path / "out", overwrite=True, **options)
        assert (code, message in printed) == (1, True), printed
    halves = mrcfile.read(volume), mrcfile.read(tmp_path / "TS_odd.mrc")
    with pytest.raises(emrestore.UserError, match="not for half tomograms"):
        emrestore.denoise_arrays(*halves, model=image_model)


def test_inputs_are_checked_before_torch_loads(tmp_path, image_model):
    flags = ["--input", str(save(tmp_path / "a.tif", CLEAN)), "--model", str(image_model)]
    (tmp_path / "taken.tif").touch()
    words = ["denoise", *flags, "--output", str(tmp_path / "taken.tif")]
    script = f"import sys, emrestore.cli as c; print(c.main({words}), 'torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"1 False\n"
    )
