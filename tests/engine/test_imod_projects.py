"""Against IMOD's own output, and real text files."""

import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from tilt_scenes import correlation

import emrestore
from emrestore.bindings import aretomo
from emrestore.bindings.imod import settings, tables
from emrestore.bindings.imod.geometry import make_plan
from emrestore.bindings.imod.project import read_project
from emrestore.bindings.mrc.header import read_header

CASES = [f"{number:02d}" for number in range(1, 11)]


def project_of(data, case):
    (folder,) = (data / "imod/projects").glob(f"{case}_*")
    old = (folder / "TS.st").exists()
    return folder, *(
        folder / name for name in (("TS.st", "TS.rec") if old else ("TS.mrc", "TS_rec.mrc"))
    )


def interior(volume):
    _, rows, columns = (size // 8 for size in volume.shape)
    return volume[2:-2, rows:-rows, columns:-columns]


@pytest.mark.parametrize("case", CASES)
def test_a_project_overlays_imods_tomogram(case, data, tmp_path):
    folder, _, theirs = project_of(data, case)
    (item,) = emrestore.reconstruct(folder, tmp_path / "ours.mrc", device="cpu").items
    a, b = mrcfile.read(tmp_path / "ours.mrc"), mrcfile.read(theirs)
    assert correlation(a, b) > 0.995
    assert correlation(interior(a), interior(b)) > 0.998
    assert a.std() == pytest.approx(b.std(), rel=0.03)
    ours, imods = read_header(tmp_path / "ours.mrc"), read_header(theirs)
    assert (ours.shape, ours.imod_angles) == (imods.shape, imods.imod_angles)
    assert ours.voxel_size_angstrom == imods.voxel_size_angstrom
    assert ours.imod_origin == pytest.approx(imods.imod_origin, abs=1e-3)
    assert item.figures["overlay"] > 0.99
    assert mrcfile.validate(tmp_path / "ours.mrc")


@pytest.mark.parametrize("case", CASES)
def test_from_the_aligned_stack_the_values_are_imods(case, data, tmp_path):
    folder, raw, _ = project_of(data, case)
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(raw.name))
    emrestore.reconstruct(copy, tmp_path / "ours.mrc", device="cpu")
    theirs = mrcfile.read(data / f"imod/direct/{folder.name}_rec.mrc")
    geometry = make_plan(read_project(copy / "tilt.com")).geometry
    places = geometry.positions(*np.ogrid[tuple(map(slice, geometry.shape))][::-1])
    seen = ((places >= 0) & (places <= np.array(geometry.image_shape[::-1]) - 1)).all(axis=(3, 4))
    assert seen.mean() > 0.5
    assert np.abs(mrcfile.read(tmp_path / "ours.mrc") - theirs)[seen].max() < 1e-3 * theirs.std()


def test_the_halves_are_imods(data, tmp_path):
    folder, _, _ = project_of(data, "02")
    emrestore.reconstruct(folder, tmp_path, device="cpu")
    for half in ("even", "odd"):
        ours, theirs = (mrcfile.read(place / f"TS_{half}_rec.mrc") for place in (tmp_path, folder))
        assert correlation(interior(ours), interior(theirs)) > 0.997


def test_the_projects_tomogram_settles_the_rounding(data, tmp_path):
    folder, _, _ = project_of(data, "03")
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    emrestore.reconstruct(copy, tmp_path / "five.mrc", imod_version="5")
    five = mrcfile.read(tmp_path / "five.mrc")
    assert correlation(five, mrcfile.read(folder / "TS_rec.mrc")) < 0.9
    mrcfile.write(copy / "TS_full_rec.mrc", five[::-1].transpose(1, 0, 2))
    (item,) = emrestore.reconstruct(copy, tmp_path / "auto.mrc").items
    assert np.array_equal(mrcfile.read(tmp_path / "auto.mrc"), five)
    assert "IMOD 5" in item.figures["notes"][0]


def test_real_text_files_parse(data):
    folder = data / "imod/real_text"
    readers = {
        "**/tilt.com": lambda path: settings.read_tilt(path).integers("FULLIMAGE", (0, 0)),
        "**/newst.com": lambda path: settings.read_newstack(path).integers("TaperAtFill", (0, 0)),
        "**/*tlt": tables.read_angles,
        "**/*.xtilt": tables.read_angles,
        "**/*.xf": tables.read_transforms,
    }
    for pattern, read in readers.items():
        for path in folder.glob(pattern):
            expected = len(np.loadtxt(path)) if path.suffix != ".com" else 2
            assert len(read(path)) == expected
    aln = aretomo.read_aln(folder / "cryoet-alignment/test.aln")
    assert (aln.raw_shape, len(aln.dark), aln.table[0, 9]) == ((90, 2032, 2032), 4, -61.5)


def test_a_real_edf_without_trimming_changes_nothing(data, tmp_path):
    copy = Path(shutil.copytree(project_of(data, "01")[0], tmp_path / "copy"))
    shutil.copy(data / "imod/real_text/etomofiles/TS_001.edf", copy)
    assert read_project(copy / "tilt.com").trimming is None


@pytest.mark.long
@pytest.mark.parametrize("split", ["auto", "tilts"])
def test_the_real_series_is_split_by_pixels_and_its_alternate_tilts_agree(split, data, tmp_path):
    options = {"split": split, "bin": None if split == "auto" else 2, "steps": 2, "device": "cpu"}
    outcome = emrestore.denoise(input=data / "cryoet/empiar10499", output=tmp_path, **options)
    header = read_header(tmp_path / "00254_denoised.mrc")
    assert (header.shape, header.voxel_size_angstrom) == ((120, 326, 315), 20)
    assert ("pixel split" if split == "auto" else "alternate tilts") in header.labels[-2]
    assert (outcome.items[0].figures["snr"] is None) == (split == "tilts")
