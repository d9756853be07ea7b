import json
import weakref

import mrcfile
import numpy as np
import pytest
import tifffile
from helpers import write
from movie_files import (
    movie,
    nibbles,
    specimen,
    write_eer,
    write_four_bit,
    write_mdoc,
    write_tiff,
)

import emrestore
from emrestore.bindings import serialem
from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import UserError
from emrestore.io.gains import read_gain
from emrestore.io.movies import Movie
from emrestore.tomography.camera import turned

FRAMES = movie(2 * specimen())[0].clip(0, 15).astype(np.uint8)
GAIN = np.random.default_rng(5).normal(1, 0.15, (96, 128)).clip(0.5).astype(np.float32)
UNCORRECTED = movie(40 * specimen(), sensitivity=1 / GAIN)[0]


def halves(path, **options):
    """Give the figures and the three sums of one input."""
    output = path.parent / "out"
    (record,) = emrestore.halves(path, output, overwrite=True, **options).items
    sums = {role: mrcfile.read(record.outputs[role]) for role in ("full", "even", "odd")}
    return record.figures, sums


@pytest.mark.parametrize(
    "save",
    [
        lambda path: write(path / "a.mrcs", FRAMES.astype(np.int8)),
        lambda path: write(path / "a.mrc", (FRAMES ^ 128).view(np.int8)),
        lambda path: write(path / "a.mrc", FRAMES.astype(np.float16)),
        lambda path: write_four_bit(path / "a.mrc", FRAMES),
        lambda path: write_tiff(path / "a.tif", FRAMES, rowsperstrip=7),
        lambda path: write_tiff(path / "a.TIFF", FRAMES.astype(np.uint16), compression="zlib"),
        lambda path: write_tiff(path / "a.tif", FRAMES, compression=None, bitspersample=4),
        lambda path: write_tiff(
            path / "a.tif", nibbles(FRAMES), description="SerialEMCCD: Dose frac., 4 bits packed"
        ),
    ],
)
def test_every_format_gives_the_same_sums(tmp_path, save):
    _, sums = halves(save(tmp_path), align=False)
    assert np.allclose(sums["full"], FRAMES.sum(0), atol=1e-3)
    for half, frames in (("even", FRAMES[0::2]), ("odd", FRAMES[1::2])):
        assert np.allclose(sums[half], frames.sum(0) * (FRAMES.sum() / frames.sum()), atol=1e-3)
        assert mrcfile.validate(tmp_path / "out" / f"a_{half}.mrc")


@pytest.mark.parametrize("compression", [65000, 65001, 65002])
def test_eer_events_are_all_counted(tmp_path, compression):
    events = np.random.default_rng(0).random((23, 32, 48)) < 0.02
    notes = '<item name="sensorPixelSize.width" unit="m">1.5e-10</item>'
    path = write_eer(tmp_path / "a.eer", events, compression, notes, orientation=2)
    assert np.array_equal(tifffile.imread(path), events[:, ::-1])
    figures, sums = halves(path, eer_fractions=4, align=False)
    assert np.allclose(sums["full"], events.sum(0), atol=1e-4)
    even = events[:6].sum(0) + events[12:18].sum(0)
    assert np.allclose(sums["even"] * even.sum(), even * events.sum(), atol=0.1)
    assert figures["pixel_size_angstrom"] == 1.5
    assert "mirrored from the microscope's own images. --sum-rotation-flip 4" in figures["notes"][0]
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(UserError, match=r"a\.eer (is truncated|cannot be read)"):
        halves(path)


def test_drift_is_measured_and_taken_out(tmp_path):
    frames, truth = movie(30 * specimen(), 7, 8)
    figures, sums = halves(write(tmp_path / "a.mrc", frames, 1.5))
    assert np.abs(figures["views"][0]["drift_yx_pixels"] - truth).max() < 0.1
    for image in sums.values():
        assert np.std((image / 210 - specimen())[8:-8, 8:-8]) < 0.12
    figures, sums = halves(tmp_path / "a.mrc", bin=2, sum_rotation_flip=1)
    assert sums["odd"].squeeze().shape == (64, 48)
    assert read_header(tmp_path / "out" / "a_odd.mrc").voxel_size_angstrom == 3


@pytest.mark.parametrize(("code", "ending"), [(0, "mrc"), (1, "tif"), (6, "gain"), (7, "mrc")])
def test_the_gain_is_turned_as_the_frames_show(tmp_path, code, ending):
    stored = next(
        turned(GAIN, c)
        for c in range(8)
        if (turned(turned(GAIN, c), code)[0, :9] == GAIN[0, :9]).all()
    )
    gain = (write if ending == "mrc" else write_tiff)(tmp_path / f"g.{ending}", stored)
    path = write_tiff(tmp_path / "a.tif", UNCORRECTED)
    for asked in (None, code):
        figures, sums = halves(path, gain=gain, gain_rotation_flip=asked, align=False)
        assert np.allclose(sums["full"], UNCORRECTED.sum(0) * GAIN, rtol=1e-4)
        assert figures["views"][0]["gain"]["rotation_flip"] == code
    with pytest.raises(UserError, match=f"under the code {code}, and not {code ^ 2}"):
        halves(path, gain=gain, gain_rotation_flip=code ^ 2)


def test_an_inverse_gain_is_divided_by_and_a_needless_one_refused(tmp_path):
    gain = write(tmp_path / "g.mrc", 1 / GAIN)
    _, sums = halves(write(tmp_path / "a.mrc", UNCORRECTED), gain=gain, align=False)
    assert np.allclose(sums["full"], UNCORRECTED.sum(0) * GAIN, rtol=1e-4)
    with pytest.raises(UserError, match="already gain-corrected"):
        halves(write(tmp_path / "b.mrc", UNCORRECTED * GAIN), gain=gain)
    with pytest.raises(UserError, match=r"small\.mrc is 90×128 but .*a\.mrc has frames of 96×128"):
        halves(tmp_path / "a.mrc", gain=write(tmp_path / "small.mrc", GAIN[:90]))


def test_the_files_that_a_title_names_are_used(tmp_path):
    title = (
        "SerialEMCCD: Dose frac. image, scaled by 1.00  r/f 0\n  CountRef_a.mrc\n  defects_a.txt"
    )
    path = write_tiff(tmp_path / "a.tif", UNCORRECTED, description=title)
    write(tmp_path / "CountRef_a.mrc", GAIN)
    figures, sums = halves(path, align=False)
    assert np.allclose(sums["full"], UNCORRECTED.sum(0) * GAIN, rtol=1e-4)
    assert figures["notes"] == [
        "It names defects_a.txt, which was not found. Give it with --defects."
    ]


def test_a_dm4_file_is_read(data):
    gain = read_gain(data / "formats" / "float32_nonsquare.dm4")
    stored = gain[::-1].astype("<f4")
    assert gain.shape[0] != gain.shape[1]
    assert stored[-1].tobytes() in (data / "formats" / "float32_nonsquare.dm4").read_bytes()


def test_defects_and_hot_pixels_are_mended(tmp_path):
    bad = np.zeros((96, 128), bool)
    bad[:, 10:12] = bad[40] = bad[7, 5] = bad[10:51, 70] = bad[60:62, 20:31] = bad[:, 126:] = True
    defects = tmp_path / "defects.txt"
    defects.write_text(
        "CameraSizeX 128\nCameraSizeY 96\nK2Type 1\nBadColumns 10 11\nBadRows 40\nBadPixels 5 7\n"
        "PartialBadColumn 70 1 10 50\nPartialBadRow 60 2 20 30\nUsableArea 0 0 0 125\n"
    )
    assert np.array_equal(serialem.read_defects(defects, (96, 128), tmp_path), bad[::-1])
    doubled = serialem.read_defects(defects, (192, 256), tmp_path)
    assert np.array_equal(doubled, bad[::-1].repeat(2, 0).repeat(2, 1))
    xml = "<defects><point>100,3</point><col>90-91</col><area>50,80,52,83</area></defects>"
    gain = write_tiff(tmp_path / "g.gain", 0 * GAIN + 1, extratags=[(65100, "s", 0, xml, True)])
    bad[3, 100] = bad[:, 90:92] = bad[80:84, 50:53] = True
    frames = np.where(bad[::-1], 0, movie(np.full((96, 128), 3))[0])
    frames[:, 20, 33] = 200
    figures, sums = halves(write_tiff(tmp_path / "a.tif", frames), defects=defects, gain=gain)
    assert figures["views"][0]["mended_pixels"] == bad.sum() + 1
    even, odd = (sums[half].squeeze()[bad[::-1]] for half in ("even", "odd"))
    assert (even.mean(), even.std()) == pytest.approx((18, 6), rel=0.15)
    assert abs(np.corrcoef(even, odd)[0, 1]) < 0.15
    assert sums["full"].max() < 45
    with pytest.raises(UserError, match=r"defects\.txt is for a camera of 96×128 but .*b\.tif"):
        halves(write_tiff(tmp_path / "b.tif", frames[:, :90]), defects=defects)


@pytest.fixture
def series(tmp_path):
    """Blocks in acquisition order. Each movie is a wave of 10 Å on a level that tells its tilt."""
    wave, blocks = 10 * np.cos(2 * np.pi * np.arange(80) / 5) + np.zeros((4, 32, 1)), []
    for rank, angle in enumerate((0, 3, -3, 6)):
        write(tmp_path / "frames" / f"ts_{rank}.mrc", (wave + 100 + angle).astype("f4") / 4, 0)
        blocks.append(
            {
                "TiltAngle": angle,
                "ExposureDose": 4,
                "SubFramePath": rf"D:\DATA\TS_{rank}.MRC",
                "DateTime": f"{30 + rank // 2}-Dec-15  23:{50 - 20 * (rank // 2) + rank}:00",
            }
        )
    return blocks


@pytest.mark.parametrize("told_by", ["DateTime", "PriorRecordDose", "block order"])
def test_a_series_is_sorted_by_angle_and_weighted_in_acquisition_order(tmp_path, series, told_by):
    for rank, block in enumerate(series):
        block |= {"PriorRecordDose": 4 * rank} if told_by == "PriorRecordDose" else {}
        block |= {} if told_by == "DateTime" else {"DateTime": ""}
    if told_by != "block order":
        series.sort(key=lambda block: -block["TiltAngle"])
    # The microscope's own stack was binned by 2.
    top = "PixelSpacing = 4\nImageSize = 16 40\n[T = Tilt axis angle = 85.3, binning = 2]"
    figures, sums = halves(write_mdoc(tmp_path / "TS.1.mrc.mdoc", series, top), align=False)
    assert np.loadtxt(tmp_path / "out" / "TS.1.rawtlt").tolist() == [-3, 0, 3, 6]
    for stack in sums.values():
        assert np.allclose(stack.mean((1, 2)), [97, 100, 103, 106])
        amplitudes = stack.max((1, 2)) - stack.mean((1, 2))
        assert np.allclose(amplitudes, 10 * np.exp(-np.array([10, 2, 6, 14]) / 28.28), rtol=1e-3)
    header = read_header(tmp_path / "out" / "TS.1_odd.mrc")
    assert (header.voxel_size_angstrom, header.is_stack) == (2, True)
    assert header.labels[1] == "Tilt axis angle = 85.3, binning = 1"
    assert [view["order"] for view in figures["views"]] == [3, 1, 2, 4]


def test_a_series_without_doses_says_so_until_one_is_given(tmp_path, series):
    mdoc = write_mdoc(tmp_path / "TS.mdoc", [block | {"ExposureDose": 0} for block in series])
    assert "Give --dose-per-tilt" in halves(mdoc, align=False)[0]["notes"][0]
    figures, _ = halves(mdoc, dose_per_tilt=2)
    assert [view["dose"] for view in figures["views"]] == [5, 1, 3, 7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"SubFramePath": "X:\\gone.tif"}, r"TS\.mdoc names the movie gone\.tif, which is not in"),
        ({"SubFramePath": "ts_0.mrc"}, r"names the movie .*ts_0\.mrc twice"),
        ({"SubFramePath": "other.mrc"}, r"ts_0\.mrc has frames of 32×80 but .*other\.mrc has 96"),
        ({"TiltAngle": "3,5"}, r"TS\.mdoc, line 11: TiltAngle is '3,5'"),
        ({"TiltAngle": ""}, "line 10: the block has no TiltAngle"),
    ],
)
def test_a_faulty_series_is_refused_before_any_work(tmp_path, series, change, message):
    write(tmp_path / "other.mrc", FRAMES)
    series[1] |= change
    with pytest.raises(UserError, match=message):
        halves(write_mdoc(tmp_path / "TS.mdoc", series))
    assert not (tmp_path / "out").exists()


def test_real_mdoc_files_parse(data):
    paths = sorted((data / "imod" / "real_text").rglob("*.mdoc"))
    mdocs = {path.name: serialem.read_mdoc(path) for path in paths}
    series = [mdoc for mdoc in mdocs.values() if not mdoc.is_of_one_movie]
    assert (len(series), len(mdocs)) == (4, 7)
    for mdoc in series:
        order = serialem.acquisition_order(mdoc.sections)
        angles = [mdoc.sections[index].number("TiltAngle") for index in order]
        assert abs(angles[0]) < 10 < abs(angles[-1])
        assert np.all(np.diff(np.array(serialem.doses(mdoc.sections, order, 3))[order]) == 3)
    assert mdocs["017.mdoc"].tilt_axis_deg == 82.9


def test_a_folder_goes_on_past_a_bad_movie_and_holds_one_at_a_time(tmp_path, run, monkeypatch):
    for name in "abc":
        write_tiff(tmp_path / "in" / f"{name}.tif", FRAMES * (np.nan if name == "b" else 1))
    write(tmp_path / "in" / "gain.mrc", GAIN)
    loaded, load = [], Movie.load

    def watched(self):
        assert not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(frames := load(self)))
        return frames

    monkeypatch.setattr(Movie, "load", watched)
    code, text = run("halves", input=tmp_path / "in", output=tmp_path / "out")
    assert (code, len(loaded)) == (1, 3)
    assert "b.tif holds values that are not finite" in text
    written = sorted(path.name for path in (tmp_path / "out").glob("*.mrc"))
    assert written == [f"{name}{half}.mrc" for name in "ac" for half in ("", "_even", "_odd")]
    assert "a.mrc is up to date" in run("halves", input=tmp_path / "in", output=tmp_path / "out")[1]


def test_a_blank_movie_gives_blank_sums(tmp_path):
    gain = write(tmp_path / "g.mrc", GAIN)
    figures, sums = halves(write(tmp_path / "a.mrc", 0 * FRAMES), gain=gain)
    assert "too little signal" in figures["notes"][0]
    assert not sums["odd"].any()


@pytest.mark.long
def test_simulated_movies_give_back_their_drift(tmp_path):
    scene = {"shape": (16, 128, 160), "tilts": 5, "snr": 20, "particles": 4}
    emrestore.simulate(tmp_path, name="TS", movies=5, **scene)
    truth = json.loads((tmp_path / "TS.scene.json").read_text())["figures"]["drift_yx_pixels"]
    figures, _ = halves(tmp_path / "TS.mdoc")
    assert [view["angle_deg"] for view in figures["views"]] == [-60, -30, 0, 30, 60]
    for view in figures["views"]:
        assert np.abs(np.subtract(view["drift_yx_pixels"], truth[view["order"] - 1])).max() < 0.2


def test_movies_and_tilt_series_may_come_together(tmp_path):
    stack = write(tmp_path / "TS.mrc", movie(100 * specimen(), 5)[0])
    np.savetxt(tmp_path / "TS.rawtlt", np.linspace(-6, 6, 5))
    inputs = [stack, write(tmp_path / "a.mrc", FRAMES)]
    summed, split = emrestore.halves(inputs, tmp_path / "out", split="tilts").items
    assert (summed.figures["views"][0]["frames"], split.figures["halves"]) == (6, "tilts")
    with pytest.raises(UserError, match="--bin is for movies, and --input holds none"):
        emrestore.halves(stack, tmp_path / "other", bin=2)
    with pytest.raises(UserError, match="--exclude is for tilt series without movies"):
        emrestore.halves(inputs[1], tmp_path / "other", exclude="1")
    angles = (tmp_path / "TS.rawtlt").rename(tmp_path / "angles.txt")
    (split,) = emrestore.halves(stack, tmp_path / "other", angles=angles, split="tilts").items
    assert split.figures["halves"] == "tilts"


def test_a_folder_gives_its_movies_before_the_stack_made_from_them(tmp_path, series):
    write_mdoc(tmp_path / "TS.mrc.mdoc", series)
    write(tmp_path / "TS.mrc", FRAMES[:4])
    np.savetxt(tmp_path / "TS.rawtlt", [-3, 0, 3, 6])
    (record,) = emrestore.halves(tmp_path, tmp_path / "out").items
    assert record.figures["shape"] == (4, 32, 80)
