"""To IMOD, and from and to AreTomo, RELION and cryoCARE."""

import json
import shutil
import subprocess

import emtable
import mrcfile
import numpy as np
import pytest
import tilt_scenes
from helpers import scene, write, write_pair
from tilt_scenes import ANGLES, blob_errors, draw, raw_places, write_project, write_series

import emrestore
from emrestore.bindings.mrc.header import read_header
from emrestore.quality.snr import true_snr_db


def made(source, output, **options):
    (item,) = emrestore.reconstruct(source, output, device="cpu", **options).items
    return mrcfile.read(item.outputs["full"])


@pytest.mark.parametrize("case", ["02", "03", "04", "06", "07", "08", "09", "10"])
def test_an_exported_project_gives_the_same_tomogram(case, data, tmp_path):
    (folder,) = (data / "imod/projects").glob(f"{case}_*")
    emrestore.export(folder, tmp_path / "exported")
    assert np.allclose(
        made(folder, tmp_path / "a.mrc"), made(tmp_path / "exported", tmp_path / "b.mrc"), atol=1e-3
    )
    assert (
        read_header(tmp_path / "a.mrc").imod_origin == read_header(tmp_path / "b.mrc").imod_origin
    )


def test_export_writes_imods_names_and_a_header_that_models_fit(tmp_path):
    write_series(tmp_path, "a $b#%", noise=1, halves=True)
    given = {half: tmp_path / f"a $b#%_{half}.mrc" for half in ("even", "odd")} | {"thickness": 40}
    expected = made((), tmp_path / "plain.mrc", **given, bin=2)
    bare = write(tmp_path / "bare.mrc", expected, 1.0)
    emrestore.export(**given, bin=2, tomogram=bare, output=tmp_path / "imod")
    endings = [
        ".mrc",
        "_even.mrc",
        "_odd.mrc",
        ".tlt",
        ".xf",
        "_denoised.mrc",
        "_export.result.json",
    ]
    others = {"newst.com", "tilt.com", "trimvol.com", "emrestore.com", "export_report.html"}
    assert {p.name for p in (tmp_path / "imod").iterdir()} == others | {
        f"a__b__{e}" for e in endings
    }
    assert np.allclose(made(tmp_path / "imod", tmp_path / "again.mrc"), expected, atol=1e-2)
    ours, plain = (read_header(tmp_path / n) for n in ("imod/a__b___denoised.mrc", "plain.mrc"))
    for field in ("imod_origin", "imod_angles", "voxel_size_angstrom"):
        assert getattr(ours, field) == getattr(plain, field)
    with pytest.raises(emrestore.UserError, match=r"bare\.mrc is 20×40×32"):
        emrestore.export(**given | {"thickness": 60}, bin=2, tomogram=bare, output=tmp_path / "c")


@pytest.mark.parametrize("tilt", ["SHIFT 2 0", "OFFSET 35"])
def test_a_tomogram_of_another_geometry_is_not_exported(tilt, tmp_path):
    made(write_project(tmp_path, tilt), tmp_path / "out/moved.mrc")
    given = {"tomogram": tmp_path / "out/moved.mrc", "thickness": 40}
    emrestore.export(tmp_path, tmp_path / "out/a", **given)
    with pytest.raises(emrestore.UserError, match="does not overlay"):
        emrestore.export(tmp_path / "TS.mrc", tmp_path / "out/b", **given)


def test_another_pixel_size_leaves_local_alignments_as_they_were(data, tmp_path):
    folder = data / "imod/projects/10_local"
    emrestore.export(folder, tmp_path, pixel_size_angstrom=1.35)
    assert np.allclose(
        made(folder, tmp_path / "a.mrc"), made(tmp_path, tmp_path / "b.mrc"), atol=1e-3
    )


@pytest.mark.long
def test_the_exported_step_denoises_its_project(tmp_path):
    emrestore.export(write_project(tmp_path, noise=20, halves=True), tmp_path / "imod")
    line = (tmp_path / "imod/emrestore.com").read_text().splitlines()[-1]
    command = f"{line[1:]} --steps 1 --trust-halves"
    subprocess.run(command, shell=True, cwd=tmp_path / "imod", check=True)
    assert read_header(tmp_path / "imod/emrestore/TS_denoised.mrc").shape == (40, 80, 64)


def write_aln(folder, numbering, local=""):
    """Views 0 and 20 are dark, and hold nothing of use."""
    images = draw(raw_places(85.0, tilt_scenes.shifts()))
    images[[0, 20]] = np.random.default_rng(0).normal(0, 500, images[:2].shape)
    write(folder / "TS.mrc", images, 5.0)
    first, dark = {"from 0": (1, (0, 0)), "from 1": (2, (1, 21)), "closed up": (0, (0, 0))}[
        numbering
    ]
    lines = ["# AreTomo Alignment / Priims bprmMn", "# RawSize = 80 64 21", "# Thickness = 40"]
    lines += [f"# DarkFrame = {view} {n} {ANGLES[view]}" for view, n in zip((0, 20), dark)]
    for number, (x, y) in enumerate(tilt_scenes.shifts()[1:20]):
        lines.append(f"{first + number} 85.0 1.0 {x} {y} 1.0 1.0 1.0 0.0 {ANGLES[number + 1]}")
    (folder / "TS.aln").write_text("\n".join(lines) + local)
    return folder / "TS.aln"


@pytest.mark.parametrize("numbering", ["from 0", "from 1", "closed up"])
def test_an_aln_file_aligns_its_stack(numbering, tmp_path):
    assert blob_errors(made(write_aln(tmp_path, numbering), tmp_path / "out")).max() < 0.15


def test_thermos_rows_are_turned_over_for_imod_and_not_for_aretomo(tmp_path):
    def mark_as_thermos(path, flip):
        with mrcfile.mmap(path, "r+") as file:
            file.data[:] = file.data[:, :: -1 if flip else 1].copy()
            file.header.exttyp, file.header.nversion = b"FEI2", 20140

    mark_as_thermos(write_project(tmp_path / "imod") / "TS.mrc", flip=True)
    mark_as_thermos(write_aln(tmp_path / "aretomo", "from 1").with_suffix(".mrc"), flip=False)
    for name in ("imod", "aretomo"):
        emrestore.export(tmp_path / name, tmp_path / f"{name}_exported")
        for source in (name, f"{name}_exported"):
            assert blob_errors(made(tmp_path / source, tmp_path / f"{source}.mrc")).max() < 0.15


def test_aretomos_local_alignment_is_not_dropped_unasked(tmp_path):
    aln = write_aln(tmp_path, "from 1", "\n# Local Alignment\n0 0 1.0 2.0 3.0 4.0 1.0\n")
    with pytest.raises(emrestore.UserError, match="Local Alignment"):
        made(aln, tmp_path / "out")
    assert blob_errors(made(aln, tmp_path / "out", global_only=True)).max() < 0.15


def test_aretomos_imod_folder_is_read_as_it_is_meant(tmp_path):
    write_series(tmp_path, halves=True)
    for half, mark in (("even", "EVN"), ("odd", "ODD")):
        (tmp_path / f"TS_{half}.mrc").rename(tmp_path / f"TS_{mark}.mrc")
    (folder := tmp_path / "TS_Imod").mkdir()
    for ending in (".xf", ".tlt"):
        shutil.move(tmp_path / f"TS{ending}", folder / f"TS_st{ending}")
    (folder / "newst.com").write_text(
        "$newstack -StandardInput\nInputFile TS.mrc\nOutputFile TS_st.ali\nTransformFile TS_st.xf"
    )
    (folder / "tilt.com").write_text(
        "$tilt -StandardInput\nInputProjections TS_st.ali\nOutputFile TS_st.rec\nLOG 0.0\n"
        "TILTFILE TS_st.tlt\nTHICKNESS 0\nFULLIMAGE 64 80\nLOCALFILE TS_st.xf"
    )
    made(folder, tmp_path / "out", thickness=40)
    assert blob_errors(mrcfile.read(tmp_path / "out/TS_even_rec.mrc")).max() < 0.15


def write_star(root, noise=0.0):
    """A RELION project whose views are in acquisition order, each in a file of its own."""
    shifts, rng = tilt_scenes.shifts(), np.random.default_rng(0)
    # RELION turns about pixel size // 2, which is half a pixel from the middle.
    images = draw(raw_places(85.0, shifts + 0.5, x_tilt_deg=3.0))
    labels = "MicrographName MicrographNameEven MicrographNameOdd TomoXTilt TomoYTilt TomoZRot"
    labels += " TomoXShiftAngst TomoYShiftAngst"
    lines = ["# version 50001", "data_TS_1", "loop_", *(f"_rln{label}" for label in labels.split())]
    for view in np.argsort(np.abs(ANGLES), kind="stable"):
        names = [f"Motion Corr/{view}{mark}.mrc" for mark in ("", "_EVN", "_ODD")]
        even, odd = images[view] / 2 + rng.normal(0, noise, (2, 64, 80)).astype(np.float32)
        for name, image in zip(names, (even + odd, even, odd)):
            write(root / name, image, 1.0)
        values = [3.0, ANGLES[view], 85.0, *(5 * shifts[view])]
        lines.append(" ".join([*(f'"{name}"' for name in names), *map(str, values)]))
    (folder := root / "Align/job003").mkdir(parents=True)
    (folder / "TS_1.star").write_text("\n".join(lines))
    labels = [
        "Name",
        "TiltSeriesStarFile",
        "TiltSeriesPixelSize",
        "SizeX",
        "SizeY",
        "SizeZ",
        "Hand",
    ]
    head = "".join(f"_rlnTomo{label} #{n}\r\n" for n, label in enumerate(labels, 1))
    text = f"data_global\r\n\r\nloop_\r\n{head}\r\nTS_1 Align/job003/TS_1.star 5.0 64 80 40 -1\r\n"
    (folder / "tomograms.star").write_text(text)
    return folder / "tomograms.star"


def only_row(star):
    (row,) = emtable.Table(fileName=str(star), tableName="global")
    return row


@pytest.mark.parametrize("binning", [1, 2])
def test_relions_coordinates_land_on_the_blobs(binning, tmp_path):
    volume = made(write_star(tmp_path), tmp_path / "my out", bin=binning)
    assert blob_errors(volume, np.array([32, 40, 20]) / binning, binning).max() < 0.15
    row = only_row(tmp_path / "my out/tomograms.star")
    assert (row.rlnTomoHand, row.rlnTomoTomogramBinning, row.rlnTomoSizeZ) == (-1, binning, 40)
    assert row.rlnTomoReconstructedTomogramHalf1 == str(tmp_path / "my out/TS_1_even_rec.mrc")


def test_relions_own_halves_are_denoised_and_listed(model_path, tmp_path):
    star = write_star(tmp_path, noise=10)
    made(star, tmp_path / "rec")
    checks = {"allow_other_voxel_size": True, "trust_halves": True}
    emrestore.denoise(input=tmp_path / "rec", output=tmp_path / "out", model=model_path, **checks)
    assert not (tmp_path / "out/halves").exists()
    result = tmp_path / "out/TS_1_denoised.mrc"
    assert only_row(tmp_path / "out/tomograms.star").rlnTomoReconstructedTomogramDenoised == str(
        result
    )
    emrestore.export(star, tmp_path / "new.star", format="relion", tomogram=tmp_path / "out")
    assert only_row(tmp_path / "new.star").rlnTomoReconstructedTomogramDenoised == str(result)


def test_a_tomogram_of_another_size_is_not_listed(tmp_path):
    other = write(tmp_path / "other.mrc", np.ones((20, 40, 40), np.float32), 5.0)
    with pytest.raises(emrestore.UserError, match="rlnTomoSize"):
        emrestore.export(write_star(tmp_path), tmp_path / "a.star", format="relion", tomogram=other)


def test_a_missing_micrograph_is_named_with_its_star_file(tmp_path):
    star = write_star(tmp_path)
    (tmp_path / "Motion Corr/3_ODD.mrc").unlink()
    with pytest.raises(emrestore.UserError, match=r"TS_1.star names Motion Corr/3_ODD.mrc"):
        made(star, tmp_path / "out")


@pytest.mark.long
def test_cryocares_configurations_run_as_relion_runs_them(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    even, odd = (str(path.relative_to(tmp_path)) for path in write_pair(tmp_path / "Tomograms"))
    common = {"overwrite": "True", "gpu_id": [0]}
    configs = {
        "extract": {"even": [even], "odd": [odd], "patch_shape": [72] * 3, "path": "job/data"},
        "train": {"train_data": "job/data", "epochs": 6, "steps_per_epoch": 10, "path": "job"}
        | {"model_name": "denoising_model", "unet_n_depth": 3},
        "predict": {"path": "job/denoising_model.tar.gz", "even": [even], "odd": [odd]}
        | {"n_tiles": [2, 2, 2], "output": "job/tomograms"},
    }
    for step, config in configs.items():
        (tmp_path / f"{step}.json").write_text(json.dumps(config | common))
    assert run("cryocare", "scripts", output="bin")[0] == 0
    subprocess.run(["bin/cryoCARE_extract_train_data.py", "--conf", "extract.json"], check=True)
    assert "Trained 60 steps" in run("cryocare", "train", conf="train.json")[1]
    assert run("cryocare", "predict", conf="predict.json")[0] == 0
    pair = scene()
    before = true_snr_db((pair.even + pair.odd) / 2, pair.truth)
    assert true_snr_db(mrcfile.read("job/tomograms/TS_even.mrc"), pair.truth) > before + 2


def test_a_configuration_cannot_replace_its_input_or_mix_halves(model_path, tmp_path, run):
    even, odd = map(str, write_pair(tmp_path, "TS_1"))
    config = {"path": str(model_path), "even": even, "output": str(tmp_path), "overwrite": True}
    for given, cause in ((odd, "is an input"), (str(write_pair(tmp_path, "TS_2")[1]), "different")):
        (tmp_path / "c.json").write_text(json.dumps(config | {"odd": given}))
        code, text = run("cryocare", "predict", conf=tmp_path / "c.json")
        assert code == 1
        assert cause in text
