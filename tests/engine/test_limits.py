"""What is over a limit, or claims more than it holds, is refused before memory is taken."""

import bz2
import gzip
import io
import struct
import sys
import tarfile
import zlib
from functools import partial

import forked
import h5py
import numpy as np
import PIL.Image
import pytest
import tifffile
from helpers import patch_bytes, write, write_pair
from movie_files import write_mdoc, write_tiff
from test_models import repacked
from tilt_scenes import write_project

import emrestore

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")
PIXELS = np.ones((2, 16, 16), np.uint8)
IMAGE_COMMANDS = ("denoise", "deconvolve --sigma 1", "psf", "score --reference {}", "halves")


def mrc(path, shape, is_whole=False):
    """A file that is whole takes no room, since it is one hole."""
    patch_bytes(write(path, PIXELS.view(np.int8)), 0, shape[::-1])
    if is_whole:
        with path.open("r+b") as file:
            file.truncate(1024 + int(np.prod(shape)))
    return path


def tiff(path, side, **tags):
    write_tiff(path, PIXELS, **tags)
    with tifffile.TiffFile(path, mode="r+b") as file:
        for page in list(file.pages):
            for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                if name in page.tags:
                    page.tags[name].overwrite(side)


def png(path, side):
    PIL.Image.fromarray(PIXELS[0]).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def packed(path, module):
    path.write_bytes(module.compress(mrc(path.with_name("plain"), (8, 16000, 16000)).read_bytes()))


def check_refused(folder, line, *expected):
    ended = forked.run_forked(
        f"{line} --output out".split(), folder, partial(forked.memory_cap, 200)
    )
    assert (ended.code, len(ended.messages)) == (1, 1), ended.text
    assert all(words in ended.messages[0] for words in expected), ended.text
    assert not [path for path in folder.glob("out/*") if path.suffix not in (".json", ".html")]


LIARS = {
    "a.mrc": partial(mrc, shape=(500, 8000, 8000)),
    "a.mrc.gz": partial(packed, module=gzip),
    "a.mrc.bz2": partial(packed, module=bz2),
    "plain.tif": partial(tiff, side=16000, compression=None),
    "lzw.tif": partial(tiff, side=16000),
    "tiled.tif": partial(tiff, side=48, tile=(16, 16)),
    "a.png": partial(png, side=30000),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LIARS)
def test_a_header_that_claims_more_than_its_file_holds(tmp_path, name):
    LIARS[name](tmp_path / name)
    for command in IMAGE_COMMANDS[: 4 if name == "a.png" else 5]:
        check_refused(tmp_path, f"{command.format(name)} --input {name}", name, "is truncated")


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "shape", "limit"),
    [
        ("denoise", (1, 16, 32769), "32,768 voxels a side"),
        ("denoise", (2**20 + 1, 1, 1), "1,048,576 planes"),
        ("denoise", (65, 32768, 32768), "68,719,476,736 voxels"),
        ("halves", (1001, 16, 16), "1,000 frames"),
        ("halves", (2, 16385, 16384), "268,435,456 in all"),
        ("reconstruct --thickness 9", (1001, 16, 16), "limit of 1,000"),
        ("reconstruct --thickness 9 --angles two.tlt", (2, 8193, 16384), "134,217,728 pixels"),
        ("reconstruct --thickness 32000 --angles two.tlt", (2, 8000, 8000), "Raise --bin"),
        ("psf", (65, 16, 16), "limit of 64"),
    ],
)
def test_dimensions_over_a_limit(tmp_path, command, shape, limit):
    mrc(tmp_path / "a.mrc", shape, is_whole=True)
    (tmp_path / "two.tlt").write_text("0\n3\n")
    kind = {"denoise": " --kind volume"}.get(command, "")
    check_refused(tmp_path, f"{command} --input a.mrc{kind}", limit)


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "name", "mib"),
    [
        ("reconstruct --input .", "TS.tlt", 2),
        ("reconstruct --input .", "TS.xf", 2),
        ("reconstruct --input .", "tilt.com", 2),
        ("reconstruct --input a.aln", "a.aln", 2),
        ("reconstruct --input a.star", "a.star", 64),
        ("halves --input a.mdoc", "a.mdoc", 16),
        ("halves --input movie.tif --defects a.txt", "a.txt", 2),
        ("deconvolve --input movie.tif --psf a.json", "a.json", 2),
        ("denoise --input movie.tif --model a.safetensors", "a.safetensors", 1024),
    ],
)
def test_files_over_a_limit(tmp_path, command, name, mib):
    write_project(tmp_path)
    write_tiff(tmp_path / "movie.tif", np.ones((2, 32, 32), np.uint8))
    with (tmp_path / name).open("wb") as file:
        file.truncate(mib * 2**20 + 1)
    check_refused(tmp_path, command, name, "1 GiB" if mib == 1024 else f"limit of {mib} MiB")


@pytest.mark.long
def test_too_many_views_in_a_file_under_its_limit(tmp_path):
    (write_project(tmp_path) / "TS.tlt").write_text("1.00\n" * 400_000)
    check_refused(tmp_path, "reconstruct --input .", "TS.tlt has 400,000 views")
    write_mdoc(tmp_path / "a.mdoc", [{"TiltAngle": n / 20} for n in range(1001)])
    check_refused(tmp_path, "halves --input a.mdoc", "a.mdoc has 1,001 views")


@pytest.mark.long
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_an_archive_whose_member_claims_gigabytes(tmp_path, kind):
    member = tarfile.TarInfo("m/weights_best.h5")
    member.size, member.type = 2**32, kind
    (tmp_path / "m.tar.gz").write_bytes(gzip.compress(member.tobuf() + bytes(1024)))
    write_pair(tmp_path)
    check_refused(tmp_path, "denoise --even . --odd . --model m.tar.gz", "m.tar.gz cannot be read")


def test_an_archives_links_and_paths_touch_no_file(tmp_path):
    (work := tmp_path / "work").mkdir()
    (outside := tmp_path / "norm.json").write_text('{"mean": 0, "std": 1}')
    sound = repacked(tmp_path / "sound.tar.gz", norm=None)
    for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
        with tarfile.open(sound) as old, tarfile.open(work / "m.tar", "w") as new:
            for member in old:
                new.addfile(member, old.extractfile(member))
            link = tarfile.TarInfo("m/norm.json")
            link.type, link.linkname = kind, str(outside)
            new.addfile(link)
            new.addfile(tarfile.TarInfo(str(tmp_path / "absolute")))
        with pytest.raises(emrestore.UserError, match=r"lacks norm\.json"):
            emrestore.load_model(work / "m.tar")
    assert {path.name for path in tmp_path.rglob("*")} == {
        "work",
        "m.tar",
        outside.name,
        sound.name,
    }


@pytest.mark.parametrize("way", ["external", "virtual", "filtered", "unwritten"])
def test_weights_come_only_from_the_archive(tmp_path, way):
    content, name = io.BytesIO(), "conv3d/bias:0"
    (tmp_path / "other").write_bytes(bytes(4))
    with h5py.File(content, "w") as file:
        if way == "virtual":
            layout = h5py.VirtualLayout((1,), "f4")
            layout[:] = h5py.VirtualSource(tmp_path / "other", "a", (1,))
            file.create_virtual_dataset(name, layout)
        else:
            storage = {
                "external": {"external": [(str(tmp_path / "other"), 0, 4)]},
                "filtered": {"compression": "gzip"},
                "unwritten": {"shape": (2**36,)},
            }
            file.create_dataset(name, **{"shape": (1,), "dtype": "f4"} | storage[way])
    with pytest.raises(emrestore.UserError, match=r"not stored as Keras|more weights than"):
        emrestore.load_model(repacked(tmp_path / "m.tar.gz", weights_best=content.getvalue()))
