import mrcfile
import numpy as np
import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from tilt_scenes import ANGLES, blob_errors, correlation, write_project, write_series

import emrestore
from emrestore.bindings.imod import tables
from emrestore.bindings.imod.project import read_project
from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import UserError


def made(source, output, **options):
    (item,) = emrestore.reconstruct(source, output, device="cpu", **options).items
    return mrcfile.read(item.outputs["full"]), item


@pytest.mark.parametrize("binning", [1, 2])
def test_a_stack_puts_the_blobs_in_their_places(binning, tmp_path, run):
    stack, output = write_series(tmp_path), tmp_path / "out/t.mrc"
    files = {"angles": tmp_path / "TS.tlt", "xf": tmp_path / "TS.xf"}
    assert (
        run("reconstruct", input=stack, **files, thickness=40, bin=binning, output=output)[0] == 0
    )
    assert read_header(output).shape == (40 // binning, 80 // binning, 64 // binning)
    assert read_header(output).voxel_size_angstrom == 5 * binning
    assert blob_errors(mrcfile.read(output), binning=binning).max() < 0.15
    assert sorted(path.name for path in output.parent.iterdir()) == ["t.mrc", "t.result.json"]


def test_halves_go_beside_the_full_tomogram_and_add_up_to_it(tmp_path):
    write_series(tmp_path, noise=5, halves=True)
    halves = {half: tmp_path / f"TS_{half}.mrc" for half in ("even", "odd")}
    emrestore.reconstruct(**halves, thickness=40, output=tmp_path / "out/t.mrc")
    full, even, odd = (
        mrcfile.read(tmp_path / f"out/t{mark}.mrc") for mark in ("", "_even", "_odd")
    )
    assert np.allclose(even + odd, full, atol=1e-3)
    assert np.allclose(made(tmp_path / "TS.mrc", tmp_path / "b", thickness=40)[0], full, atol=1e-3)


def test_a_full_stack_that_was_cleaned_gives_the_full_tomogram(tmp_path):
    write_project(tmp_path, noise=5, halves=True)
    expected, _ = made(tmp_path, tmp_path / "a")
    with mrcfile.mmap(tmp_path / "TS_even.mrc", "r+") as file:
        file.data[3, 30, 30] += 1e3
    assert np.allclose(made(tmp_path, tmp_path / "b")[0], expected, atol=1e-2)


@pytest.mark.parametrize(
    ("tilt", "centre", "shape"),
    [
        ("SHIFT 3 -4", (34.5, 39.5, 23.5), (40, 80, 64)),
        ("WIDTH 49\nSLICE 10 69", (23.5, 29.5, 19.5), (40, 60, 49)),
        ("THICKNESS 41\nINCLUDE 20-2", (31.5, 39.5, 20.5), (41, 80, 64)),
    ],
)
def test_the_centre_moves_as_imod_moves_it(tilt, centre, shape, tmp_path):
    volume, item = made(write_project(tmp_path, tilt), tmp_path / "out")
    assert volume.shape == shape
    assert blob_errors(volume, centre).max() < 0.15
    assert item.figures["centre_voxel"][::-1] == list(centre)


TRIMMED = np.s_[4:30, 10:70, 5:60]
EDF = "".join(
    f"Setup.Post.Trimvol.{key}\n"
    for key in ["XMin=6", "XMax=60", "YMin=11", "YMax=70", "ZMin=5", "ZMax=30"]
)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("TS.edf", EDF),
        ("trimvol.com", "$trimvol -f -rx -x 6,60 -y 11,70 -z 5,30 TS_full_rec.mrc TS_rec.mrc\n"),
        (
            "trimvol.com",
            "$trimvol -StandardInput\nFlippedCoordinates\nx 6 60\nYStartAndEnd 11,70\nz 5,30",
        ),
        ("trimvol.com", "$trimvol -rx -x 6,60 -z 11,70 -y 11,36 TS_full_rec.mrc TS_rec.mrc\n"),
    ],
)
def test_the_projects_trimming_is_applied(name, text, tmp_path):
    whole, _ = made(write_project(tmp_path), tmp_path / "whole.mrc")
    (tmp_path / name).write_text(text)
    assert np.allclose(made(tmp_path, tmp_path / "TS_rec.mrc")[0], whole[TRIMMED], atol=1e-2)
    origins = [read_header(tmp_path / file).imod_origin for file in ("whole.mrc", "TS_rec.mrc")]
    assert np.subtract(*origins) == pytest.approx((25, 50, 20))
    # The trimmed tomogram's own header says the same, and it is what the overlay is checked on.
    (tmp_path / name).unlink()
    volume, item = made(tmp_path, tmp_path / "again.mrc")
    assert np.allclose(volume, whole[TRIMMED], atol=1e-2)
    assert item.figures["overlay"] > 0.999
    assert made(tmp_path, tmp_path / "binned.mrc", bin=2)[1].figures["overlay"] > 0.9


def test_a_tomogram_that_is_trimmed_anew_is_followed_and_never_replaced(tmp_path):
    whole, _ = made(write_project(tmp_path), tmp_path / "whole.mrc")
    write(tmp_path / "TS_full_rec.mrc", whole[::-1].transpose(1, 0, 2))
    for first in (3, 13):
        (tmp_path / "trimvol.com").write_text(f"$trimvol -f -rx -z {first},{first + 9} a b")
        made(tmp_path, tmp_path / "new.mrc", overwrite=True)
        (tmp_path / "trimvol.com").unlink()
        (tmp_path / "new.mrc").replace(tmp_path / "TS_rec.mrc")
        volume, _ = made(tmp_path, tmp_path / "out", overwrite=True)
        assert np.allclose(volume, whole[first - 1 : first + 9], atol=1e-2)
        (tmp_path / "TS_rec.mrc").rename(tmp_path / "kept.mrc")
    (tmp_path / "kept.mrc").rename(tmp_path / "TS_rec.mrc")
    with pytest.raises(UserError, match="is an input"):
        made(tmp_path, tmp_path, overwrite=True)


def test_halves_of_other_views_or_one_stack_for_two_pairs_are_refused(tmp_path):
    for name in "AB":
        write_series(tmp_path, name, noise=5, halves=True)
    patterns = {half: tmp_path / f"*_{half}.mrc" for half in ("even", "odd")}
    with pytest.raises(UserError, match="full stack of one pair"):
        made(tmp_path / "A.mrc", tmp_path / "out", **patterns, thickness=40)
    write(tmp_path / "A_odd.mrc", mrcfile.read(tmp_path / "A_odd.mrc")[::-1])
    with pytest.raises(UserError, match=r"A_odd\.mrc does not show the views of .*A\.mrc"):
        made(tmp_path / "A.mrc", tmp_path / "out", thickness=40)


def test_a_stale_tomogram_and_later_steps_are_named(tmp_path):
    volume, _ = made(write_project(tmp_path, "SIRTIterations 5", noise=5), tmp_path / "a")
    write(tmp_path / "TS_full_rec.mrc", np.roll(volume, 3, 2)[::-1].transpose(1, 0, 2))
    (tmp_path / "golderaser.log").touch()
    (tmp_path / "ctfcorrection.log").touch()
    notes = " ".join(made(tmp_path, tmp_path / "b")[1].figures["notes"])
    assert all(words in notes for words in ("NOT overlay", "gold erasing", "CTF", "SIRTIterations"))


def test_white_noise_is_split_by_pixels_over_the_same_field(tmp_path):
    write_project(tmp_path, noise=2)
    made(tmp_path, tmp_path / "whole.mrc")
    volume, item = made(tmp_path, tmp_path / "split.mrc", split="auto")
    assert (item.figures["halves"], item.figures["voxel_size_angstrom"]) == ("pixels", 10)
    assert "twice the voxel size" in " ".join(item.figures["notes"])
    assert blob_errors(volume, binning=2).max() < 0.3
    headers = [read_header(tmp_path / name) for name in ("whole.mrc", "split_even.mrc")]
    assert headers[0].imod_origin == headers[1].imod_origin


def test_a_binned_project_keeps_its_voxels_when_split(tmp_path):
    binned = "BinByFactor 2\nAntialiasFilter -1\nSizeToOutputInXandY 32,40"
    write_project(tmp_path, "IMAGEBINNED 2", binned, noise=3)
    expected, _ = made(tmp_path, tmp_path / "a")
    volume, item = made(tmp_path, tmp_path / "b", split="auto")
    assert item.figures["halves"] == "pixels"
    assert np.allclose(volume, expected, atol=1e-2)


def test_smoothed_noise_is_split_by_tilts(tmp_path):
    write_project(tmp_path, noise=5)
    write(
        tmp_path / "TS.mrc",
        ndimage.gaussian_filter(mrcfile.read(tmp_path / "TS.mrc"), (0, 0.6, 0.6)),
    )
    volume, item = made(tmp_path, tmp_path / "a", split="auto")
    assert item.figures["halves"] == "tilts"
    assert np.allclose(volume, made(tmp_path, tmp_path / "b")[0], atol=1e-2)
    odd_views = ",".join(map(str, range(2, 22, 2)))
    even, _ = made(tmp_path, tmp_path / "c", exclude=odd_views)
    assert np.allclose(mrcfile.read(item.outputs["even"]), even, atol=0.02 * even.std())


@pytest.mark.parametrize("split", ["pixels", "tilts"])
def test_stacks_from_halves_give_the_same_tomograms(split, tmp_path):
    stack = write_series(tmp_path, noise=3)
    emrestore.halves(stack, tmp_path, split=split)
    _, direct = made(stack, tmp_path / "a", split=split, thickness=40)
    halves = {half: tmp_path / f"TS_{half}.mrc" for half in ("even", "odd")}
    _, later = made((), tmp_path / "b", **halves, thickness=20 if split == "pixels" else 40)
    assert later.figures["halves"] == split
    for role in ("even", "odd", "full"):
        a, b = (mrcfile.read(item.outputs[role]) for item in (direct, later))
        assert np.allclose(a, b, atol=0.01 * a.std())


@pytest.mark.long
def test_denoise_makes_its_halves_once_and_overlays_the_tomogram(tmp_path, run):
    project = write_project(tmp_path / "project", "SHIFT 2 1", noise=20, halves=True)
    made(project, tmp_path / "plain.mrc")
    options = {"input": project, "output": tmp_path / "out", "steps": 3, "trust_halves": True}
    assert run("denoise", **options)[0] == 0
    ours, plain = read_header(tmp_path / "out/TS_denoised.mrc"), read_header(tmp_path / "plain.mrc")
    assert (ours.shape, ours.imod_origin) == (plain.shape, plain.imod_origin)
    assert ours.imod_angles == plain.imod_angles
    assert run("denoise", **options)[1].count("up to date") == 3


def test_one_bad_series_does_not_stop_the_others(tmp_path, run):
    for name in "ab":
        write_project(tmp_path / name)
    with mrcfile.mmap(tmp_path / "a/TS.mrc", "r+") as file:
        file.data[4, 0, 0] = np.nan
    code, text = run("reconstruct", input=tmp_path, output=tmp_path / "out")
    assert code == 1
    assert "Image 5 of" in text
    assert [path.name for path in (tmp_path / "out").glob("*.mrc*")] == ["b_TS_rec.mrc"]
    assert not list((tmp_path / "out").glob(".*"))


@pytest.mark.parametrize(
    ("tilt", "newstack", "words"),
    [
        ("COMPRESS 0.9", "", ["tilt.com", "COMPRESS"]),
        ("ExpandedByFactor 2", "", ["ExpandedByFactor"]),
        ("", "DistortionField a.idf", ["newst.com", "DistortionField"]),
        ("", "OffsetsInXandY 3,0", ["OffsetsInXandY"]),
        ("SLICE 0 79 2", "", ["SLICE"]),
        ("X 3", "", ["XAXISTILT", "XTILTFILE"]),
        ("THICKNESS", "", ["THICKNESS"]),
        ("THICKNESS 99999999", "", ["thickness"]),
        ("EXCLUDELIST 22", "", ["22", "21"]),
        ("EXCLUDELIST 1-20", "", ["fewer than two"]),
        ("TILTFILE short.tlt", "", ["short.tlt", "20", "TS.mrc", "21"]),
        ("", "TransformFile short.xf", ["short.xf", "TS.mrc"]),
        ("", "InputFile gone.mrc", ["gone.mrc", "newst.com"]),
        ("LOCALFILE short.xf", "", ["short.xf"]),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tilt, newstack, words, tmp_path, run):
    write_project(tmp_path, tilt, newstack)
    for ending in (".tlt", ".xf"):
        lines = (tmp_path / f"TS{ending}").read_text().splitlines(True)
        (tmp_path / f"short{ending}").write_text("".join(lines[1:]))
    code, text = run("reconstruct", input=tmp_path, output=tmp_path / "out")
    assert code == 1
    assert all(word in text for word in words), text
    assert not (tmp_path / "out").exists()


def test_a_com_file_is_read_as_typed_and_never_run(tmp_path):
    expected, _ = made(write_project(tmp_path, "EXCLUDELIST2 1-2,14\nSHIFT 1 2"), tmp_path / "a")
    typed = "exclude 2 - 1  # dark\nEXCLUDELIST=14\n\n  Shift\t9\nshift = 1.0,2.0\n"
    write_project(tmp_path, f"{typed}$touch {tmp_path}/ran \\\n  twice")
    path = tmp_path / "tilt.com"
    path.write_bytes(
        b"\xef\xbb\xbfMy project \xb5m\r\n" + path.read_bytes().replace(b"\n", b"\r\n")
    )
    assert np.array_equal(made(tmp_path, tmp_path / "b")[0], expected)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "Tilt angles\r\n\r\n-3\r\n 0.0\r\n+3.5",
        "-3.0, 0.0, 3.5",
        "−3;\n0;\n3.5;\n",
        "-3 2\n0 1\n3.5 3\n",
    ],
)
def test_angles_as_people_save_them(text, tmp_path):
    (tmp_path / "a.tlt").write_bytes(text.encode())
    assert tables.read_angles(tmp_path / "a.tlt").tolist() == [-3, 0, 3.5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-3,5\n0,5\n", "decimal comma"),
        ("1 -3\n2 0\n3 3\n", "counts"),
        ("nan\n1\n", "not a number"),
    ],
)
def test_ambiguous_angles_are_refused(text, cause, tmp_path):
    (tmp_path / "a.tlt").write_text(text)
    with pytest.raises(UserError, match=cause):
        tables.read_angles(tmp_path / "a.tlt")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


KEYS = [
    "SLICE",
    "SHIFT",
    "WIDTH",
    "OFFSET",
    "LOG",
    "RADIAL",
    "INCLUDE",
    "IMAGEBINNED",
    "FULLIMAGE",
    "SUBSETSTART",
    "ANGLES",
    "$",
    "-",
]
VALUES = st.lists(
    st.sampled_from(["0", "1", "-2", "7", "1.5", "1e9", "3-5", "x", "=", "#"]), max_size=3
)


@given(st.lists(st.tuples(st.sampled_from(KEYS), VALUES), max_size=3))
def test_any_com_file_is_read_or_refused(project, lines):
    more = "\n".join(f"{key} {' '.join(values)}" for key, values in lines)
    (project / "any.com").write_text(
        (project / "tilt.com").read_text().replace("$if", f"{more}\n$if")
    )
    try:
        series = read_project(project / "any.com")
    except UserError as error:
        series = str(error)
        assert "any.com" in series
    else:
        assert np.array_equal(series.reconstruction.angles_deg, ANGLES)


def test_negative_values_are_not_put_through_a_logarithm(tmp_path):
    write_project(tmp_path, "LOG 0")
    write(tmp_path / "TS.mrc", mrcfile.read(tmp_path / "TS.mrc") - 100, 5.0)
    volume, item = made(tmp_path, tmp_path / "a")
    assert "LOG" in item.figures["notes"][0]
    assert correlation(volume, made(write_project(tmp_path / "b"), tmp_path / "c")[0]) > 0.999
