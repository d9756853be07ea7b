"""The command line, on files."""

import json
import os
import resource
import subprocess
import sys

import mrcfile
import numpy as np
import pytest
import torch
from helpers import FIXTURES, record, scene, write, write_pair

import emrestore
from emrestore.contract.jobs import job_text, read_outcome
from emrestore.contract.options.denoising import DenoiseOptions
from emrestore.learning import devices
from emrestore.quality.snr import true_snr_db

QUICK = {"steps": 2, "patch": 16}


def snapshot(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".html"
    }


def test_denoise_writes_a_valid_result_a_model_a_record_and_a_report(run, tmp_path):
    folder = tmp_path / "a b, 'c' 5% $x$ [1]"
    even, odd = write_pair(folder, "$T^_$ 1", voxel_size=13.48)
    code, text = run("denoise", even=even, odd=odd, output=folder / "cell.mrc", steps=60, patch=24)
    assert code == 0, text
    assert mrcfile.validate(folder / "cell.mrc")
    with mrcfile.open(folder / "cell.mrc") as result:
        assert result.voxel_size.x == pytest.approx(13.48)
        assert true_snr_db(result.data, scene().truth) > 1
    figures = record(folder / "cell.mrc")["figures"]
    assert figures["snr"]["gain"]["db"] > 3
    assert figures["device"] in text
    assert (folder / "cell.report.png").read_bytes().startswith(b"\x89PNG")
    assert emrestore.load_model(folder / "cell_model.safetensors").info.voxel_size_angstrom == 13.48
    assert json.loads((folder / "cell_progress.jsonl").read_text())["step"] == 60


def test_flags_a_job_file_paths_and_arrays_give_one_result(run, tmp_path):
    even, odd = write_pair(tmp_path)
    settings = QUICK | {"seed": 5, "batch": 3, "device": "cpu", "tile_memory_gb": 0.5}
    run("denoise", even=even, odd=odd, output=tmp_path / "flags.mrc", **settings)
    emrestore.denoise(str(even), [odd], tmp_path / "paths.mrc", **settings)
    options = DenoiseOptions(even=even, odd=odd, output=tmp_path / "job.mrc", **settings)
    (tmp_path / "my.json").write_text(job_text("denoise", options))
    assert run("run", tmp_path / "my.json")[0] == 0
    assert read_outcome(tmp_path / "my.outcome.json").items[0].status == "done"
    expected = emrestore.denoise_arrays(*scene()[:2], **settings).volume
    for name in ("flags", "paths", "job"):
        assert np.array_equal(mrcfile.read(tmp_path / f"{name}.mrc"), expected)


@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "f2"])
def test_every_mode_trains_and_predicts(tmp_path, dtype):
    offset = 0 if dtype == "i1" else 1000
    pair = [np.round(8 * half + offset).astype(dtype) for half in scene()[:2]]
    emrestore.denoise(*write_pair(tmp_path, pair=pair), tmp_path / "out.mrc", device="cpu", **QUICK)
    expected = emrestore.denoise_arrays(*np.float32(pair), device="cpu", **QUICK).volume
    assert np.array_equal(mrcfile.read(tmp_path / "out.mrc"), expected)


@pytest.mark.long
def test_defaults_work_on_a_tiny_volume(run, tmp_path):
    assert run("simulate", output=tmp_path, shape=[16, 16, 16])[0] == 0
    code, text = run("denoise", even=tmp_path, odd=tmp_path, output=tmp_path)
    assert code == 0, text
    assert mrcfile.read(tmp_path / "scene_denoised.mrc").shape == (16, 16, 16)


def test_halves_that_imod_wrote_keep_their_place(tmp_path):
    even, odd = (FIXTURES / f"imod/TS_{half}_rec.mrc" for half in ("even", "odd"))
    emrestore.denoise(even, odd, tmp_path, **QUICK)
    with mrcfile.open(even) as source, mrcfile.open(tmp_path / "TS_rec_denoised.mrc") as result:
        assert (source.header.nversion, result.header.nversion) == (0, 20141)
        assert result.header.origin.item() == tuple(-x for x in source.header.origin.item())
        assert result.voxel_size == source.voxel_size


def test_all_problems_come_together_before_training(run, tmp_path):
    even, odd, _ = scene()
    write_pair(tmp_path, "A", (even, odd[:, :60]))
    cut = write_pair(tmp_path, "B")[1]
    cut.write_bytes(cut.read_bytes()[:5000])
    write_pair(tmp_path, "C")[1].unlink()
    (tmp_path / "C_odd.mrc").symlink_to("C_even.mrc")
    code, text = run("train", even=tmp_path, odd=tmp_path, output=tmp_path / "out")
    assert code == 1
    assert "A_even.mrc is 32×64×64 but" in text
    assert "B_odd.mrc is truncated" in text
    assert "C_odd.mrc are the same file" in text
    assert not (tmp_path / "out").exists()


def test_bad_voxels_stop_training_and_name_their_files(run, tmp_path):
    even, odd, _ = scene()
    write_pair(tmp_path, "A", (even, np.where(odd == odd.max(), np.nan, odd)))
    write_pair(tmp_path, "B", (even, scene(seed=1).odd))
    write_pair(tmp_path, "C", (even, even))
    code, text = run("denoise", even=tmp_path, odd=tmp_path, output=tmp_path / "out")
    assert code == 1
    assert "A_odd.mrc holds NaN" in text
    assert "B_odd.mrc do not show the same specimen" in text
    assert "C_odd.mrc hold the same data" in text
    assert "Training" not in text
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_one_failure_does_not_stop_the_others_and_a_rerun_does_only_the_rest(
    run, tmp_path, model_path
):
    inputs, out = tmp_path / "in", tmp_path / "out"
    write_pair(inputs, "A", (scene().even, scene().odd * np.nan))
    write_pair(inputs, "B", scene((20, 48, 81)))
    assert run("denoise", even=inputs, odd=inputs, output=out, model=model_path)[0] == 1
    assert record(out / "A_denoised.mrc")["status"] == "failed"
    assert not (out / "A_denoised.mrc").exists()
    write_pair(inputs, "A")
    write_pair(inputs, "C", scene((20, 81, 48)))
    outcome = emrestore.denoise(inputs, inputs, out, model=model_path)
    assert [(i.name, i.skipped) for i in outcome.items] == [("A", False), ("B", True), ("C", False)]


def test_a_result_is_replaced_only_with_overwrite(run, tmp_path):
    even, odd = write_pair(tmp_path)
    (tmp_path / "out").mkdir()
    options = {"even": even, "odd": odd, "output": tmp_path / "out", **QUICK}
    assert run("denoise", **options)[0] == 0
    first = snapshot(tmp_path / "out")
    assert run("denoise", **options)[1].count("up to date") == 2
    code, text = run("denoise", seed=1, **options)
    assert (code, snapshot(tmp_path / "out")) == (1, first)
    assert "--overwrite" in text
    write_pair(tmp_path, pair=scene(seed=1))
    assert run("denoise", **options)[0] == 1
    assert run("denoise", overwrite=True, **options)[0] == 0
    result = tmp_path / "out/TS_denoised.mrc"
    assert result.read_bytes() != first[result]
    result.write_text("the user's own work")
    assert run("denoise", **options)[0] == 1
    assert result.read_text() == "the user's own work"


def test_a_model_is_not_retrained_for_want_of_its_log(run, tmp_path):
    even, odd = write_pair(tmp_path)
    options = {"even": even, "odd": odd, "output": tmp_path / "out", **QUICK}
    assert run("train", **options)[0] == 0
    (tmp_path / "out/progress.jsonl").unlink()
    assert "--overwrite" in run("train", **options)[1]


def test_a_scene_a_model_and_a_result_of_one_name_each_keep_their_record(run, tmp_path):
    simulate = {"output": tmp_path, "name": "cell", "shape": [32, 64, 64], "snr": 1}
    halves, model = {"even": tmp_path, "odd": tmp_path}, tmp_path / "cell.safetensors"
    for _ in range(2):
        assert run("simulate", **simulate)[0] == 0
        assert run("train", output=model, **halves, **QUICK)[0] == 0
        assert run("denoise", output=tmp_path / "cell.mrc", model=model, **halves)[0] == 0
    assert record(model)["figures"]["steps"] == 2


def test_a_failed_overwrite_keeps_the_earlier_result(run, tmp_path, model_path):
    even, odd = write_pair(tmp_path)
    options = {"even": even, "odd": odd, "output": tmp_path / "out", "model": model_path}
    run("denoise", **options)
    first = snapshot(tmp_path / "out")
    write(odd, scene().odd * np.nan)
    assert run("denoise", overwrite=True, **options)[0] == 1
    assert snapshot(tmp_path / "out") == first


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_input_is_never_replaced(run, tmp_path, link):
    even, odd = write_pair(tmp_path)
    output = tmp_path / "link.mrc" if link else even
    if link:
        link(even, output)
    before = snapshot(tmp_path)
    code, text = run("denoise", even=even, odd=odd, output=output, overwrite=True, **QUICK)
    assert (code, snapshot(tmp_path)) == (1, before)
    assert "is an input" in text


def test_another_voxel_size_is_refused_unless_the_user_insists(run, tmp_path, model_path):
    even, odd = write_pair(tmp_path, voxel_size=7.0)
    options = {"even": even, "odd": odd, "model": model_path}
    code, text = run("denoise", output=tmp_path / "a", **options)
    assert code == 1
    assert "voxel size of 7 Å but the model has 14 Å" in text
    assert run("train", output=tmp_path / "b", **options)[0] == 1
    assert run("denoise", output=tmp_path / "c", allow_other_voxel_size=True, **options)[0] == 0
    assert run("denoise", output=tmp_path / "d", voxel_size_angstrom=13, **options)[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "--steps must be from 1"),
        ({"train_seconds": "nan"}, "--train-seconds must be from"),
        ({"device": "gpu"}, "--device must be"),
        ({"device": "cuda:63"}, "--device cuda:63 cannot be used"),
        ({"fine_tune": True}, "needs a --model"),
        ({"model": "nowhere.safetensors"}, "nowhere.safetensors cannot be read"),
        ({"model": "TS_odd.mrc"}, "not an emrestore model"),
        ({"output": "TS_odd.mrc/out"}, "is not a folder"),
    ],
)
def test_mistakes_get_one_message(run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    even, odd = write_pair(tmp_path)
    code, text = run("denoise", **{"even": even, "odd": odd, "output": "out"} | options)
    assert code == 1
    assert text.count(message) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{'command': False}", "not valid JSON"),
        ('{"command": "denoise", "options": {"step": 3}}', "Did you mean 'steps'?"),
        ('{"command": "doctor", "options": {}, "version": "0"}', "scipion3 installb emrestore"),
        ('{"command": "simulate", "options": {"output": "o", "tilts": "41"}}', "a whole number"),
    ],
)
def test_a_bad_job_file_gets_a_message_in_its_outcome(run, tmp_path, content, message):
    (tmp_path / "job.json").write_text(content)
    assert run("run", tmp_path / "job.json")[0] == 1
    assert message in read_outcome(tmp_path / "job.outcome.json").error


def test_a_gpu_without_kernels_is_a_plain_message(monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: no kernel image is available\nand more")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(devices, "self_test", fail)
    with pytest.raises(emrestore.UserError, match=r"cuda:0 cannot run torch .* no kernel image"):
        devices.choose_device("auto")


def test_doctor(run, model_path):
    code, text = run("doctor", model=model_path)
    assert code == 0
    for expected in (
        f"torch {torch.__version__}",
        "forward and backward",
        "voxel_size_angstrom: 14",
    ):
        assert expected in text


def test_demo(run, tmp_path):
    code, text = run("demo", output=tmp_path, train_seconds=1)
    volumes = (mrcfile.read(tmp_path / f"scene_{role}.mrc") for role in ("denoised", "truth"))
    assert code == 0
    assert f"{true_snr_db(*volumes):.1f} dB after." in text
    assert (tmp_path / "scene_denoised.report.png").exists()


def peak_megabytes(*words, open_files=1024):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))

    script = "import sys; from emrestore.cli import main; assert not main(sys.argv[1:]); "
    script += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [sys.executable, "-c", script, *map(str, words), "--device", "cpu"]
    return int(subprocess.check_output(command, preexec_fn=limit)) / 1024


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_and_open_files_do_not_grow_with_the_number_of_tomograms(tmp_path):
    halves, peaks = write_pair(tmp_path, pair=scene((64, 128, 128))), []
    for count in (4, 60):
        folder = tmp_path / str(count)
        folder.mkdir()
        for index in range(count):
            for half in halves:
                (folder / f"{index}{half.name}").symlink_to(half)
        words = "--even", folder, "--odd", folder, "--output", folder, "--steps", 5
        peaks.append(peak_megabytes("train", *words, open_files=64))
    # The 56 more pairs hold 470 MB.
    assert peaks[1] < peaks[0] + 100
