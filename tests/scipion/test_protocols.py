"""Real runs in a real project, on the real engine."""

import json
import os
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import sandbox
from sandbox import by_id, launch, new, wait_until

from emrestore_plugin.protocols import ProtEmrestoreCryocarePredict as Predict
from emrestore_plugin.protocols import ProtEmrestoreCryocareTrain as Train
from emrestore_plugin.protocols import ProtEmrestoreImportHalves as ImportHalves
from emrestore_plugin.protocols import ProtEmrestoreImportModel as ImportModel

CRYOCARE = sandbox.ROOT / "tests/data/cryocare"
ODD_NAME = "seven_even, 5% 'b'"


def changed(protocol):
    return {
        i: os.stat(t.getFileName()).st_mtime_ns
        for i, t in by_id(protocol.denoised_tomograms).items()
    }


def jobs(protocol):
    paths = sorted(Path(protocol._getExtraPath("jobs")).glob("*.json"))
    return [json.loads(path.read_text())["options"] for path in paths if "outcome" not in path.name]


def test_import_attaches_the_halves_to_their_mean(project, imported, halves):
    tomograms = by_id(imported.tomograms)
    assert set(tomograms) == {"TS_1", "TS_3", ODD_NAME}
    assert (imported.tomograms.hasOddEven(), imported.tomograms.getSamplingRate()) == (True, 10)
    for ts_id, tomogram in tomograms.items():
        odd, even = map(mrcfile.read, tomogram.getHalfMaps(asList=True))
        assert np.array_equal(even, mrcfile.read(halves / f"{ts_id}_even.mrc"))
        assert np.array_equal(mrcfile.read(tomogram.getFileName()), (even + odd) / 2)
        assert tomogram.getShiftsFromOrigin() == (-320, -320, -160)


def test_denoised_tomograms_are_better_and_keep_their_metadata(
    project, imported, trained, denoised, halves
):
    inputs, results = by_id(imported.tomograms), by_id(denoised.denoised_tomograms)
    assert set(results) == set(inputs)
    assert denoised.denoised_tomograms.isStreamClosed()
    assert not denoised.denoised_tomograms.hasOddEven()
    for ts_id, result in results.items():
        truth = mrcfile.read(halves / f"{ts_id}_truth.mrc")
        before, after = (
            np.var(mrcfile.read(t.getFileName()) - truth) for t in (inputs[ts_id], result)
        )
        assert after < before / 2
        assert not result.hasHalfMaps()
        assert result.getSamplingRate() == 10
        assert result.getShiftsFromOrigin() == inputs[ts_id].getShiftsFromOrigin()
        assert result.getAcquisition().getTiltAxisAngle() == 85.3
    assert "cryoCARE, default preset, 10.00 Å/px, SNR +" in str(trained.model)
    assert "60 steps" in trained.summary()[0]
    assert "Median SNR" in denoised.summary()[1]
    assert all("doi.org" in protocol.methods()[0] for protocol in (trained, denoised))
    assert {job["device"] for job in jobs(denoised)} == {"cpu"}


@pytest.mark.long
def test_two_sets_are_matched_by_id_and_a_cryocare_model_is_reproduced(
    project, imported, source, tmp_path
):
    (tmp_path / "extra").mkdir()
    shutil.copy(CRYOCARE / "tiny_depth2.tar.gz", tmp_path / "extra/cryoCARE_model.tar.gz")
    model = launch(
        project, new(project, ImportModel, model_file=str(tmp_path), voxel_size_angstrom=10)
    )
    shutil.rmtree(tmp_path / "extra")
    assert "imported, 10.00 Å/px" in str(model.model)
    evens, odds = (by_id(imported.tomograms) for _ in range(2))
    for tomograms, half, index in ((evens, "even", 1), (odds, "odd", 0)):
        tomograms["TS_1"].setFileName(f"{CRYOCARE / half}.mrc:mrc")
        tomograms["TS_3"].setFileName(tomograms["TS_3"].getHalfMaps(asList=True)[index])
    sets = {
        "even_tomograms": source([evens["TS_1"], evens["TS_3"]]),
        "odd_tomograms": source([odds["TS_3"], odds["TS_1"]]),
    }
    run = launch(project, new(project, Predict, halves_from=1, model=(model, "model"), **sets))
    results = by_id(run.denoised_tomograms)
    expected = mrcfile.read(CRYOCARE / "cryocare_output_depth2.mrc")
    assert len(results) == 2
    assert np.abs(mrcfile.read(results["TS_1"].getFileName()) - expected).max() < 1e-4


@pytest.mark.long
def test_halves_are_attached_to_existing_tomograms(project, imported, halves, source):
    full = by_id(imported.tomograms)["TS_1"]
    full.setHalfMaps([])
    full.setShiftsInOrigin(1, 2, 3)
    files = {f"{half}_files": str(halves / f"TS_1_{half}.mrc") for half in ("even", "odd")}
    run = launch(project, new(project, ImportHalves, full_tomograms=source([full]), **files))
    result = by_id(run.tomograms)["TS_1"]
    assert (result.getFileName(), result.getShiftsFromOrigin()) == (full.getFileName(), (1, 2, 3))
    assert result.hasHalfMaps()


@pytest.mark.long
def test_a_bad_item_is_set_aside_and_continue_redoes_only_what_changed(
    project, imported, trained, source, tmp_path
):
    good, bad = (by_id(imported.tomograms)[ts_id] for ts_id in ("TS_1", "TS_3"))
    odd, even = bad.getHalfMaps(asList=True)
    bad.setHalfMaps([str(tmp_path / "odd.mrc"), shutil.copy(even, str(tmp_path / "even.mrc"))])
    mrcfile.write(tmp_path / "odd.mrc", mrcfile.read(odd) * np.nan)
    tomograms = source([bad, good])
    run = launch(project, new(project, Predict, tomograms=tomograms, model=(trained, "model")))
    first = changed(run)
    assert (set(first), set(by_id(run.failed_tomograms))) == ({"TS_1"}, {"TS_3"})
    assert "NaN" in run.summary()[-1]

    shutil.copy(odd, tmp_path / "odd.mrc")
    second = changed(launch(project, run))
    assert (set(second), second["TS_1"]) == ({"TS_1", "TS_3"}, first["TS_1"])
    assert (run.failed_tomograms.getSize(), run.failures()) == (0, {})

    other = launch(
        project, new(project, ImportModel, model_file=str(CRYOCARE / "tiny_depth2.tar.gz"))
    )
    run.model.set(other)
    run.model.setExtended("model")
    third = changed(launch(project, run))
    assert run.denoised_tomograms.getSize() == 2
    assert all(third[ts_id] > second[ts_id] for ts_id in second)


@pytest.mark.long
def test_a_stream_trains_on_its_first_tomograms_and_is_denoised_as_it_grows(
    project, imported, source
):
    first, second, third = by_id(imported.tomograms).values()
    third.setHalfMaps([])
    stream = source([first], is_open=True)
    training = launch(project, new(project, Train, tomograms=stream, first_tomograms=1, steps=3))
    run = new(project, Predict, tomograms=stream, model=(training, "model"), numberOfThreads=2)
    project.launchProtocol(run)
    wait_until(project, run, lambda: run.hasAttribute("denoised_tomograms"))
    assert run.denoised_tomograms.isStreamOpen()
    stream[0].add([third, second], is_open=False)
    wait_until(project, run, run.isFinished)
    assert set(by_id(run.denoised_tomograms)) == {first.getTsId(), second.getTsId()}
    assert set(by_id(run.failed_tomograms)) == {third.getTsId()}
    assert run.denoised_tomograms.isStreamClosed()


@pytest.mark.long
def test_training_waits_for_its_tomograms_and_leaves_out_a_bad_one(
    project, imported, trained, source, tmp_path
):
    good, bad = (by_id(imported.tomograms)[ts_id] for ts_id in ("TS_1", "TS_3"))
    bad.setHalfMaps([good.getHalfMaps(asList=True)[0], bad.getHalfMaps(asList=True)[1]])
    masks = [good.clone(), bad.clone()]
    mrcfile.write(tmp_path / "mask.mrc", (np.indices((32, 64, 64))[2] < 30).astype(np.int8))
    for mask in masks:
        mask.setFileName(str(tmp_path / "mask.mrc"))
    stream = source([bad], is_open=True)
    inputs = {"tomograms": stream, "masks": source(masks), "start_model": (trained, "model")}
    run = new(project, Train, first_tomograms=2, steps=2, **inputs)
    project.launchProtocol(run)
    wait_until(project, run, lambda: "Running steps" in sandbox.logs(run))
    stream[0].add([good], is_open=True)
    wait_until(project, run, run.isFinished)
    (job,) = jobs(run)
    assert [Path(path).name for path in job["even"] + job["mask"]] == [
        "TS_1_even.mrc",
        "TS_1_mask.mrc",
    ]
    assert job["model"] == trained.model.getFileName()
    assert "same specimen" in run.failures()["TS_3"]


@pytest.mark.long
def test_training_resumes_and_a_changed_parameter_retrains(
    project, imported, monkeypatch, tmp_path
):
    run = new(project, Train, tomograms=(imported, "tomograms"), steps=700, patch=16)
    with monkeypatch.context() as patch:
        checkpoint = '"$(dirname "$5")/../model.checkpoint"'
        wait = f"until [ -e {checkpoint} ]; do sleep 0.05; done"
        action = f'"{sandbox.ENGINE}" "$@" & {wait}; kill -9 $!; exit 0'
        sandbox.fake_engine(tmp_path, patch, action)
        launch(project, run, finishes=False)
    assert "ended without a result" in run.getErrorMessage()
    launch(project, run)
    assert "Resuming from step" in sandbox.logs(run)
    run.steps.set(2)
    launch(project, run)
    assert run.figures()["steps"] == 2
    assert f"{run.figures()['snr']['gain']['db']:+.1f} dB" in str(run.model)


@pytest.mark.long
def test_items_are_spread_over_the_gpus_and_a_run_with_no_success_fails(project, imported, trained):
    inputs = {"tomograms": (imported, "tomograms"), "model": (trained, "model")}
    run = new(project, Predict, useGpu=True, gpuList="62 63", numberOfThreads=3, **inputs)
    launch(project, run, finishes=False)
    assert {job["device"] for job in jobs(run)} == {"cuda:62", "cuda:63"}
    assert "cannot be used" in run.getErrorMessage()
    assert run.failed_tomograms.getSize() == 3
