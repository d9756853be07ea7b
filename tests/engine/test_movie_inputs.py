"""Which movies, corrections, doses and pixel sizes `halves` takes from its inputs."""

import mrcfile
import numpy as np
import pytest
from helpers import patch_bytes, write
from movie_files import specimen, write_mdoc, write_tiff

import emrestore
from emrestore.bindings import serialem
from emrestore.contract.errors import UserError
from emrestore.io.movies import Movie

GAIN = np.random.default_rng(5).normal(1, 0.1, (64, 64)).astype(np.float32)
DATES = [f"30-Nov-15 15:2{rank}:38" for rank in range(4)]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frames(electrons=20):
    expected = specimen((64, 64), 0.1) * electrons
    return np.random.default_rng(0).poisson(expected, (4, 64, 64)).astype(np.uint8)


def series(folder, angles=(0, 3, -3), electrons=20, **keys):
    blocks = []
    for rank, angle in enumerate(angles):
        name = write_tiff(folder / f"m{rank}.tif", frames(electrons)).name
        blocks.append({"TiltAngle": angle, "SubFramePath": name, "ExposureDose": 3, **keys})
    return write_mdoc(folder / "TS.mrc.mdoc", blocks)


def halves(inputs, output="out", **options):
    items = emrestore.halves(inputs, output, overwrite=True, align=False, **options).items
    return {item.name: item.figures for item in items}


def test_a_series_takes_the_corrections_that_its_movies_mdocs_name(tmp_path):
    mdoc = series(tmp_path, electrons=20 / GAIN)
    for path in tmp_path.glob("*.tif"):
        text = "[FrameSet = 0]\nGainReference = gain.mrc\nDefectFile = defects.txt\n"
        path.with_suffix(".tif.mdoc").write_text(text)
    with pytest.raises(UserError, match=r"saved with the gain gain\.mrc, which is not beside"):
        halves(mdoc)
    write(tmp_path / "gain.mrc", GAIN)
    (tmp_path / "defects.txt").write_text("CameraSizeX 64\nCameraSizeY 64\nBadColumns 0\n")
    views = halves(mdoc, dose_weighting=False)["TS"]["views"]
    assert [view["mended_pixels"] for view in views] == [64] * 3
    expected = frames(20 / GAIN).sum(0) * GAIN
    assert np.allclose(mrcfile.read("out/TS.mrc")[..., 1:], expected[:, 1:], rtol=1e-4)


def test_a_named_gain_can_be_turned_off(tmp_path, run):
    mdoc = series(tmp_path, GainReference=write(tmp_path / "gain.mrc", GAIN).name)
    assert "needs --no-gain" in run("halves", input=mdoc, output="out")[1]
    assert not any(view["gain"] for view in halves(mdoc, no_gain=True)["TS"]["views"])


def test_a_guess_at_the_gain_is_noted_or_disproved(tmp_path):
    mdoc = series(tmp_path, electrons=60 / GAIN[::-1])
    gain, faint = write(tmp_path / "g.mrc", GAIN), write_tiff(tmp_path / "m0.tif", frames(0.02))
    assert "flip of 0 is a guess" in halves(faint, gain=gain)["m0"]["notes"][0]
    with pytest.raises(UserError, match="Give --gain-rotation-flip 6"):
        halves(mdoc, gain=gain)
    assert not halves(mdoc, gain=gain, gain_rotation_flip=6)["TS"]["notes"]


def test_each_folder_gives_its_own_kind_and_no_montage(tmp_path):
    series(tmp_path / "in" / "a")
    write_tiff(tmp_path / "in" / "b" / "x.tif", frames())
    for folder in (tmp_path / "in").iterdir():
        write(folder / "map.mrc", frames())
        write_mdoc(folder / "map.mrc.mdoc", [{"TiltAngle": 0}] * 4)
    assert list(halves(["in/a", "in/b"])) == list(halves("in/*")) == ["TS", "x"]
    with pytest.raises(UserError, match="names no movie"):
        halves("in/a/map.mrc.mdoc")


def test_mdocs_of_single_movies_give_single_movies(tmp_path):
    mdoc = series(tmp_path, (0, 0.01, 0))
    mdoc.write_text(mdoc.read_text().replace("ZValue", "FrameSet"))
    for given in (mdoc, tmp_path):
        found = [(f["dose_weighted"], f["pixel_size_angstrom"]) for f in halves(given).values()]
        assert found == [(False, 2)] * 3
    (tmp_path / "m1.tif.mdoc").write_text("[FrameSet = 0]\nSubFramePath = X:\\m1.tif\n")
    assert list(halves("*.tif.mdoc")) == ["m1"]


@pytest.mark.parametrize(
    ("priors", "own", "dates", "expected"),
    [
        ((1, 4, "", 10), (3,) * 4, DATES, [2.5, 5.5, 8.5, 11.5]),
        ((6, 3, "", 9), (3,) * 4, [""] * 4, [7.5, 4.5, 1.5, 10.5]),
        (("", 3, 6, 9), (0,) * 4, DATES, [0, 3, 6, 9]),
        (("",) * 4, (3, 0, 0, 0), DATES, "line 10: the block has no ExposureDose"),
        ((0, 3, "", 9), (0,) * 4, DATES, "no ExposureDose"),
        ((6, 3, "", 9), (3,) * 4, DATES, "PriorRecordDose out of order"),
    ],
)
def test_doses_with_gaps_are_added_up_or_refused(tmp_path, priors, own, dates, expected):
    keys = ("TiltAngle", "PriorRecordDose", "ExposureDose", "DateTime")
    blocks = [dict(zip(keys, values)) for values in zip(range(4), priors, own, dates)]
    sections = serialem.read_mdoc(write_mdoc(tmp_path / "a.mdoc", blocks)).sections
    order = serialem.acquisition_order(sections)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            serialem.doses(sections, order, None)
    else:
        assert serialem.doses(sections, order, None) == expected


@pytest.mark.parametrize(
    ("electrons", "shift"), [(80, 128), (140, 128), (165, 128), (185, 128), (2, 0), (70, 0)]
)
def test_bright_signed_bytes_keep_their_counts(tmp_path, electrons, shift):
    counts = np.random.default_rng(0).poisson(specimen((64, 64), 0.02) * electrons, (4, 64, 64))
    halves(write(tmp_path / "a.mrc", (counts - shift).astype(np.int8)))
    assert mrcfile.read("out/a.mrc").mean() == pytest.approx(counts.sum(0).mean(), rel=1e-3)


def test_scaled_counts_are_not_shifted_and_imods_always_are(tmp_path):
    counts = 16 * frames(0.5).astype(np.int8)
    path = write(tmp_path / "a.mrc", counts)
    assert np.array_equal(Movie(path, 2).load()(0), counts[0])
    patch_bytes(path, 152, [1146047817, 1])
    assert np.array_equal(Movie(path, 2).load()(0), counts[0].astype(int) + 128)


def test_a_movie_that_lacks_frames_is_refused_unless_all_of_its_series_do(tmp_path):
    mdoc = series(tmp_path, NumSubFrames=4)
    assert not halves(mdoc)["TS"]["notes"]
    write_tiff(tmp_path / "m1.tif", frames()[:3])
    with pytest.raises(UserError, match=r"m1\.tif has 3 frames, but .* gives it 4"):
        halves(mdoc)
    (tmp_path / "m1.tif.mdoc").write_text("[FrameSet = 0]\nNumSubFrames = 4\n")
    with pytest.raises(UserError, match="has 3 frames"):
        halves("m1.tif")
    for stated, notes in ((8, 1), (2, 1), (1, 0)):
        assert len(halves(series(tmp_path, NumSubFrames=stated))["TS"]["notes"]) == notes


@pytest.mark.parametrize(
    "option",
    [{"dose_per_tilt": 3}, {"frames": "."}, {"eer_fractions": 4}, {"gain_rotation_flip": 0}],
)
def test_an_option_without_a_use_is_refused(tmp_path, option):
    with pytest.raises(UserError, match="has no use here"):
        halves(write_tiff(tmp_path / "a.tif", frames()), **option)


def test_pixel_spacing_beats_the_header_unless_one_was_binned(tmp_path):
    mdoc = write_mdoc(tmp_path / "TS.mdoc", [{"TiltAngle": 0, "SubFramePath": "a.mrc"}])
    write(tmp_path / "a.mrc", frames(), 5)
    assert halves(mdoc)["TS"]["pixel_size_angstrom"] == 2
    write(tmp_path / "a.mrc", frames(), 4)
    with pytest.raises(UserError, match="no ImageSize tells which was binned"):
        halves(mdoc)


def test_the_microscopes_stack_is_never_replaced(tmp_path):
    series(tmp_path)
    stack = write(tmp_path / "TS.mrc", frames()[:3])
    with pytest.raises(UserError, match=r"TS\.mrc is an input"):
        halves(tmp_path, tmp_path)
    stack.unlink()
    halves(tmp_path, tmp_path)
    assert halves(tmp_path, tmp_path, bin=2)["TS"]["shape"] == (3, 32, 32)


def test_blocks_sorted_but_for_a_repeated_angle_tell_no_order(tmp_path):
    with pytest.raises(UserError, match="does not tell in which order"):
        halves(series(tmp_path, (-3, 0.01, 0, 3)))
