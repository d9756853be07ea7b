"""The batch runner: shards, locks, faults of single items, and the report."""

import errno
import html
import math
import os
import re
import subprocess
import sys
import urllib.parse
from html.parser import HTMLParser

import emtable
import pytest
import tifffile
import torch
from helpers import record, scene, write_pair
from image_helpers import noisy, tissue
from test_pipelines import write_star
from tilt_scenes import write_series
from workloads import WORKLOADS

import emrestore
from emrestore.commands import deconvolve, locks
from emrestore.contract.options import COMMANDS
from emrestore.contract.options.base import InputOptions
from emrestore.contract.options.batch import BatchOptions, ClusterOptions
from emrestore.contract.options.tomography import SeriesOptions
from emrestore.io.models import read_tensors
from emrestore.learning.methods.cryocare import Recorrupted

QUICK = {"steps": 2, "patch": 16, "device": "cpu"}
SHARPEN = {"sigma": 0.8, "device": "cpu"}


def write_images(folder, names):
    folder.mkdir(exist_ok=True)
    for seed, name in enumerate(names):
        tifffile.imwrite(folder / f"{name}.tif", noisy(tissue((48, 48)), seed))
    return folder


def rows(report):
    """Give each row's name and state."""
    found = re.findall(r'<tr class="(\w+)"><th scope="row"><p>(.*?)</p>', report.read_text())
    return [(html.unescape(name), state.replace("noted", "done")) for state, name in found]


def test_every_command_with_a_result_for_each_input_is_a_batch():
    single = {"psf", "simulate", "train", "fit train"}
    for name, options in COMMANDS.items():
        if issubclass(options, InputOptions | SeriesOptions) and name not in single:
            assert issubclass(options, BatchOptions), name
    for line in WORKLOADS.values():
        if "--steps" in line:
            assert issubclass(COMMANDS[line.partition(" --")[0]], ClusterOptions), line


def test_shards_divide_the_items_train_once_and_share_one_report(tmp_path):
    for name in "ABC":
        write_series(tmp_path, name, noise=10, halves=True)
    given = {"input": tmp_path, "output": tmp_path / "out", "thickness": 32, "bin": 2, **QUICK}
    report = tmp_path / "out/denoise_report.html"
    second = emrestore.denoise(shard="2/2", **given)
    assert [item.name for item in second.items] == ["B"]
    assert (second.model.skipped, second.model.figures["tomograms"]) == (False, 3)
    assert rows(report) == [("A", "waiting"), ("C", "waiting"), ("B", "done"), ("model", "done")]
    first = emrestore.denoise(shard="1/2", **given)
    assert ([item.name for item in first.items], first.model.skipped) == (["A", "C"], True)
    assert rows(report) == [(name, "done") for name in ("A", "B", "C", "model")]
    assert all(item.skipped for item in emrestore.denoise(**given).items)
    # With a model, a shard reconstructs only its own halves, and may have none.
    given |= {"model": tmp_path / "out/model.safetensors", "output": tmp_path / "more"}
    assert [len(emrestore.denoise(shard=f"{n}/4", **given).items) for n in (3, 4)] == [1, 0]
    assert {path.name[0] for path in (tmp_path / "more/halves").iterdir()} == {"C"}


def test_each_stage_can_be_run_alone(tmp_path):
    for name in "AB":
        write_series(tmp_path, name, noise=10, halves=True)
    out = tmp_path / "out"
    given = {"input": tmp_path, "output": out, "thickness": 32, "bin": 2, **QUICK}
    emrestore.denoise(stage="halves", shard="2/2", **given)
    assert sorted(path.name for path in out.rglob("*.mrc")) == ["B_even_rec.mrc", "B_odd_rec.mrc"]
    assert emrestore.denoise(stage="model", **given).model.figures["tomograms"] == 2
    assert not [*out.glob("*.mrc"), *out.glob("*.html")]


def test_the_last_shard_leaves_a_star_file_of_all_tomograms(tmp_path):
    star = write_star(tmp_path)
    text = star.read_bytes()
    star.write_bytes(text + text.splitlines()[-1].replace(b"TS_1 ", b"TS_2 "))
    series = star.with_name("TS_1.star")
    series.write_text(f"{series.read_text()}\n\n{series.read_text().replace('a_TS_1', 'a_TS_2')}")
    for shard, names in (("2/2", ["TS_2"]), ("1/2", ["TS_1", "TS_2"])):
        emrestore.reconstruct(star, tmp_path / "out", shard=shard, bin=4, device="cpu")
        table = emtable.Table(fileName=str(tmp_path / "out/tomograms.star"), tableName="global")
        assert table.getColumnValues("rlnTomoName") == names


@pytest.mark.long
def test_shards_that_start_together_train_once_and_spoil_nothing(tmp_path):
    for name in "ABC":
        write_pair(tmp_path, name, scene((16, 48, 48)))
    line = "-m emrestore denoise --even . --odd . --output out --steps 30 --patch 16 --device cpu"
    shards = [
        subprocess.Popen(
            [sys.executable, *line.split(), "--shard", shard], cwd=tmp_path, stderr=subprocess.PIPE
        )
        for shard in ("1/2", "2/2", "2/2")
    ]
    text = "".join(shard.communicate()[1].decode() for shard in shards)
    assert [shard.returncode for shard in shards] == [0, 0, 0], text
    assert (text.count("Trained 30 steps"), text.count("_denoised.mrc, on cpu")) == (1, 3)
    assert len({path.read_bytes() for path in tmp_path.glob("out/*.mrc")}) == 1
    assert {state for _, state in rows(tmp_path / "out/denoise_report.html")} == {"done"}


def test_a_lock_lets_one_process_in_at_a_time(tmp_path):
    script = """
import sys, pathlib
from emrestore.commands.locks import locked
path = pathlib.Path(sys.argv[1])
for _ in range(300):
    with locked(path, wait=True, required=True):
        path.write_text(str(int(path.read_text()) + 1))
"""
    (count := tmp_path / "count").write_text("0")
    workers = [subprocess.Popen([sys.executable, "-c", script, count]) for _ in range(4)]
    assert [worker.wait() for worker in workers] == [0] * 4
    assert (count.read_text(), os.listdir(tmp_path)) == ("1200", ["count"])


def test_without_locks_a_run_alone_goes_on_and_a_shard_is_refused(run, tmp_path, monkeypatch):
    def lockf(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(locks.fcntl, "lockf", lockf)
    given = {"input": write_images(tmp_path / "in", "a"), "output": tmp_path / "out", **SHARPEN}
    code, text = run("deconvolve", shard="1/2", **given)
    assert (code, text.count("has no locks")) == (1, 1)
    assert run("deconvolve", **given)[0] == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (OSError(errno.EIO, "Input/output error"), "b_deconvolved.tif cannot be used: Input/"),
        (MemoryError(), "not enough memory to make"),
        (os.unlink, "b.tif has vanished"),
        (lambda path: os.utime(path, (1, 1)), "b.tif changed while it was being read"),
        (KeyError("a fault of ours"), "b met an unexpected error"),
    ],
)
def test_one_item_s_fault_loses_no_other(run, tmp_path, monkeypatch, fault, message):
    def write(image, *rest):
        if image.name == "b":
            if isinstance(fault, Exception):
                raise fault
            fault(image.path)
        return real(image, *rest)

    real, out = deconvolve._write, tmp_path / "out"
    monkeypatch.setattr(deconvolve, "_write", write)
    with pytest.raises(KeyError if isinstance(fault, KeyError) else emrestore.UserError):
        emrestore.deconvolve(write_images(tmp_path / "in", "abc"), out, **SHARPEN)
    assert sorted(path.name[0] for path in out.glob("*.tif")) == ["a", "c"]
    assert message in record(out / "b_deconvolved.tif")["message"]
    assert rows(out / "deconvolve_report.html") == [("b", "failed"), ("a", "done"), ("c", "done")]


def test_a_full_disk_is_one_message_for_all_items(run, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    images = write_images(tmp_path / "in", "abc")
    monkeypatch.setattr(type(tmp_path), "write_bytes", full)
    code, text = run("deconvolve", input=images, output=tmp_path / "out", **SHARPEN)
    assert (code, text.count("emrestore: ")) == (1, 1)
    assert "out cannot be written: No space left on device. Make room." in text


def test_a_diverged_run_goes_on_from_its_best_weights_at_half_the_rate(run, tmp_path, monkeypatch):
    even, odd = write_pair(tmp_path)
    given = {"even": even, "odd": odd, "output": tmp_path / "out", **QUICK, "steps": 8}
    monkeypatch.setattr(Recorrupted, "validation_is_due", lambda _, step, *__: step % 4 == 0)
    with monkeypatch.context() as patch:
        patch.setattr(
            Recorrupted, "rate", lambda _, fraction, __: math.inf if fraction > 0.6 else 1
        )
        code, text = run("train", **given)
    assert (code, text.count("emrestore: ")) == (1, 1)
    assert "diverged by step 8" in text
    assert "goes on from step 4" in text
    kept = read_tensors(tmp_path / "out/model.checkpoint")[0]
    assert all(torch.isfinite(tensor).all() for tensor in kept.values())
    assert "Resuming from step 4." in run("train", **given)[1]
    figures = record(tmp_path / "out/model.safetensors")["figures"]
    assert (figures["rate_factor"], [point[0] for point in figures["curve"]]) == (0.5, [4, 8])


def test_a_damaged_checkpoint_is_not_in_the_way(run, tmp_path):
    even, odd = write_pair(tmp_path)
    (tmp_path / "model.checkpoint").write_bytes(bytes(100))
    code, text = run("train", even=even, odd=odd, output=tmp_path, **QUICK)
    assert (code, "is damaged. Starting afresh" in text) == (0, True)


def test_the_report_needs_no_other_file_and_shows_names_as_text(tmp_path):
    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

    names, tags = ["<script>alert(1)<", '"><img src=x onerror=y>', "javascript:a &amp; 5% #é"], []
    out = tmp_path / "<i>"
    emrestore.deconvolve(write_images(tmp_path / "in", names), out, **SHARPEN)
    first = (out / "deconvolve_report.html").read_text()
    Tags().feed(first)
    assert {name for name, _ in rows(out / "deconvolve_report.html")} == set(names)
    assert not {"script", "i", "link"} & {tag for tag, _ in tags}
    pictures = [given["src"][:22] for tag, given in tags if tag == "img"]
    assert pictures == ["data:image/jpeg;base64"] * 6
    links = {urllib.parse.unquote(given["href"]) for tag, given in tags if tag == "a"}
    assert links == {f"./{name}_deconvolved.tif" for name in names}
    assert first.count("Noise SD") == 3


def test_the_report_replaces_no_file_of_the_user_s(run, tmp_path):
    given = {"input": write_images(tmp_path / "in", "a"), "output": tmp_path, **SHARPEN}
    (tmp_path / "deconvolve_report.html").write_text("mine")
    assert "--no-report" in run("deconvolve", **given)[1]
    assert run("deconvolve", no_report=True, **given)[0] == 0
    assert (tmp_path / "deconvolve_report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "0/4"}, "from 1 to N"),
        ({"shard": "5/4"}, "from 1 to N"),
        ({"shard": "1/2", "slurm": True}, "its own shards"),
        ({"sbatch": "partition=gpu"}, "--sbatch needs --slurm"),
        ({"slurm": True, "sbatch": "mem=1\nrm"}, "long options such as"),
        ({"slurm": True, "sbatch": "time=5"}, "--slurm-minutes"),
        ({"device": "cuda:0,0"}, "names a GPU twice"),
        ({"device": "cpu,cuda:0"}, "a list such as"),
        ({"watch": True, "shard": "1/2"}, "takes no --shard"),
        ({"idle_seconds": 5}, "needs --watch"),
    ],
)
def test_mistakes_get_one_message(options, message):
    with pytest.raises(emrestore.UserError, match=message):
        emrestore.denoise("a", "b", "c", **options)
