"""--watch. Its clock is the test's: each time that it sleeps, the next thing happens."""

import os
import shutil
import sys
from types import SimpleNamespace

import mrcfile
import numpy as np
import pytest
from helpers import record, scene, write_pair
from test_batches import QUICK, SHARPEN, rows, write_images
from tilt_scenes import write_series

import emrestore
from emrestore.commands import watching

WATCH = {"watch": True, "settle_seconds": 3, "idle_seconds": 50}


@pytest.fixture
def meanwhile(monkeypatch):
    """Run a generator beside the watch. It yields the seconds until its next action."""

    def start(story):
        clock = SimpleNamespace(now=0, next=0)

        def sleep(seconds):
            clock.now += seconds
            if clock.now >= clock.next:
                clock.next = clock.now + next(story, 1e9)

        fake = SimpleNamespace(sleep=sleep, monotonic=lambda: clock.now)
        monkeypatch.setattr(watching, "time", fake)
        return lambda: clock.next > 1e9

    return start


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in", tmp_path / "out"


def test_halves_are_taken_when_complete_and_the_first_ones_train(meanwhile, folders, tmp_path):
    (inbox, out), whole = folders, write_pair(tmp_path, pair=scene((16, 48, 48)))
    even, odd = (path.read_bytes() for path in whole)

    def story():
        for name in "AB":
            (inbox / f"{name}_even.mrc").write_bytes(even)
        (inbox / "A_odd.mrc").write_bytes(odd)
        yield 10
        (inbox / "B_odd.mrc").write_bytes(odd[:9000])
        yield 10
        assert not (out / "model.safetensors").exists()
        (inbox / "B_odd.mrc").write_bytes(odd)
        yield 10
        assert record(out / "model.safetensors")["figures"]["tomograms"] == 2
        # This writer gives the file its length first, and its voxels bit by bit.
        (inbox / "C_even.mrc").write_bytes(even)
        for end in range(20000, len(odd), 20000):
            (inbox / "C_odd.mrc").write_bytes(odd[:end].ljust(len(odd), b"\0"))
            os.utime(inbox / "C_odd.mrc", (end, end))
            yield 2
            assert not (out / "C_denoised.mrc").exists()
        (inbox / "C_odd.mrc").write_bytes(odd)

    has_ended = meanwhile(story())
    outcome = emrestore.denoise(inbox, inbox, out, train_on_first=2, **WATCH, **QUICK)
    assert has_ended()
    assert [item.name for item in outcome.items] == ["A", "B", "C"]
    assert len({path.read_bytes() for path in out.glob("*.mrc")}) == 1
    assert rows(out / "denoise_report.html") == [(n, "done") for n in ("A", "B", "C", "model")]

    write_pair(inbox, "D", scene((16, 48, 48)))
    again = emrestore.denoise(inbox, inbox, out, **WATCH, **QUICK)
    assert [item.skipped for item in (again.model, *again.items)] == [True] * 4 + [False]


def test_a_bad_pair_and_a_lone_half_stop_nothing_and_are_named_at_the_end(meanwhile, folders, run):
    (inbox, out), (even, odd, _) = folders, scene((16, 48, 48))
    write_pair(inbox, "bad", (even, even))
    write_pair(inbox, "good", (even, odd))
    write_pair(inbox, "lone", (even, odd))[1].unlink()
    meanwhile(iter(()))
    code, text = run("denoise", even=inbox, odd=inbox, output=out, **WATCH, **QUICK)
    assert (code, text.count("emrestore: ")) == (1, 2)
    assert "lone_even.mrc has no odd half" in text
    assert rows(out / "denoise_report.html")[:2] == [("bad", "failed"), ("good", "done")]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_that_is_open_for_writing_waits_and_one_that_changes_is_redone(meanwhile, folders):
    inbox, out = folders
    result, seen = out / "a_deconvolved.tif", []

    def story():
        with (write_images(inbox, "ab") / "a.tif").open("r+b"):
            yield 20
            assert (result.exists(), (out / "b_deconvolved.tif").exists()) == (False, True)
            assert "still open for writing" in (out / "deconvolve_report.html").read_text()
        yield 5
        seen.append(result.read_bytes())
        shutil.copy(inbox / "b.tif", inbox / "a.tif")

    meanwhile(story())
    emrestore.deconvolve(inbox, out, **WATCH, **SHARPEN)
    assert seen[0] != result.read_bytes() == (out / "b_deconvolved.tif").read_bytes()


def test_a_result_of_another_run_is_not_replaced(meanwhile, folders, run):
    inbox, out = folders
    write_images(inbox, "ab")
    mine = (write_images(out, ["a_deconvolved"]) / "a_deconvolved.tif").read_bytes()
    meanwhile(iter(()))
    code, text = run("deconvolve", input=inbox, output=out, **WATCH, **SHARPEN)
    assert (code, "--overwrite" in text) == (1, True)
    assert (out / "a_deconvolved.tif").read_bytes() == mine
    assert (out / "b_deconvolved.tif").exists()


def test_files_of_one_name_in_many_folders_each_get_a_result(meanwhile, folders):
    inbox, out = folders

    def story():
        for name in ("one", "two", "three"):
            write_images(inbox / name, ["scan"])
            yield 10

    meanwhile(story())
    emrestore.deconvolve(inbox / "*/scan.tif", out, **WATCH, **SHARPEN)
    assert len(list(out.glob("*_scan_deconvolved.tif"))) == 3


def test_a_stack_waits_for_its_angles_and_is_redone_for_late_transforms(
    meanwhile, folders, tmp_path
):
    (inbox, out), given = folders, {"thickness": 32, "bin": 2, "device": "cpu"}
    emrestore.reconstruct(write_series(tmp_path), tmp_path / "whole.mrc", **given)

    def story():
        for name in ("TS.mrc", "TS.tlt", "TS.xf"):
            assert (out / "TS_rec.mrc").exists() == (name == "TS.xf")
            shutil.copy(tmp_path / name, inbox)
            yield 10

    meanwhile(story())
    emrestore.reconstruct(inbox, out, **WATCH, **given)
    assert np.array_equal(mrcfile.read(out / "TS_rec.mrc"), mrcfile.read(tmp_path / "whole.mrc"))


def test_a_tilt_series_is_taken_only_when_its_acquisition_has_ended(meanwhile, folders, tmp_path):
    (inbox, out), source = folders, tmp_path / "source"
    emrestore.simulate(source, name="TS", shape=(16, 32, 32), particles=9, movies=2, tilts=3)
    head, *blocks = (source / "TS.mdoc").read_text().split("[ZValue")

    def story():
        shutil.copytree(source, inbox, ignore=lambda *_: ["TS.mdoc"], dirs_exist_ok=True)
        for count in (1, 2, 3):
            (inbox / "TS.mdoc").write_text("[ZValue".join([head, *blocks[:count]]))
            yield 20
        (inbox / "TS.openTS").touch()
        yield 45
        assert not list(out.glob("*.mrc"))
        (inbox / "TS.openTS").unlink()

    has_ended = meanwhile(story())
    (item,) = emrestore.halves(inbox, out, device="cpu", **WATCH).items
    assert (has_ended(), len(item.figures["views"])) == (True, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "in"}, "would be taken for arrivals"),
        ({"output": "a.tif"}, "needs a folder"),
        ({"input": "nowhere/*.tif"}, "nowhere does not exist"),
        ({"target": "in"}, "Train first"),
        ({"model": "none.safetensors"}, "cannot be read"),
        ({"device": "cuda:63"}, "cannot be used"),
    ],
)
def test_mistakes_are_found_before_anything_arrives(folders, monkeypatch, options, message):
    monkeypatch.chdir(folders[0].parent)
    with pytest.raises(emrestore.UserError, match=message):
        emrestore.denoise(**{"input": "in", "output": "out", "watch": True} | options)
