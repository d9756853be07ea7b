import contextlib
import gzip
import io
import warnings

import mrcfile
import numpy as np
import pytest
from helpers import FIXTURES, patch_bytes, write
from hypothesis import given
from hypothesis import strategies as st

from emrestore import UserError
from emrestore.bindings.mrc.volume import MrcVolume, read_array
from emrestore.bindings.mrc.writing import Layout
from emrestore.contract.volumes import whole
from emrestore.io.volumes import new_mrc, write_like

IMOD_STAMP = 1146047817
VALUES = np.random.default_rng(0).integers(1, 100, (4, 6, 8))


def copy(source, target):
    """Pass a file through the reader and the writer, in two pieces."""
    volume = MrcVolume(source)
    values, rest = read_array(volume), whole(volume.shape)[:2]
    pieces = [((*rest, side), values[..., side]) for side in (slice(0, 3), slice(3, None))]
    write_like(target, pieces, volume, "copied")
    report = io.StringIO()
    assert mrcfile.validate(target, report), report.getvalue()
    return values


def origin_as_imod_reads_it(path):
    header = path.read_bytes()[:1024]
    version, (stamp, flags) = np.frombuffer(header, "<i4")[27], np.frombuffer(header, "<i4")[38:40]
    negated = version >= 20140 or (stamp == IMOD_STAMP and flags & 4)
    return np.frombuffer(header, "<f4")[49:52] * (-1 if negated else 1)


@pytest.mark.parametrize("dtype", ["i1", "<i2", "<f4", "<u2", "<f2", ">i2", ">f4"])
def test_every_mode_and_byte_order(tmp_path, dtype):
    source = write(tmp_path / "in.mrc", VALUES.astype(dtype), 13.48)
    assert np.array_equal(copy(source, tmp_path / "out.mrc"), VALUES)
    with mrcfile.open(tmp_path / "out.mrc") as out:
        assert np.array_equal(out.data, VALUES)
        assert out.voxel_size.item() == pytest.approx((13.48,) * 3)
        assert (out.header.dmean, out.header.rms) == pytest.approx((VALUES.mean(), VALUES.std()))


def test_every_sample_format(data, tmp_path):
    paths = [p for p in (data / "formats").iterdir() if p.suffix not in (".dm4", ".mdoc")]
    assert len(paths) >= 12
    for path in paths:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with mrcfile.open(path, permissive=True) as source:
                expected, size = source.data.copy(), source.voxel_size.x
        if path.name == "serialem_mode0.rec":
            expected = expected.view(np.uint8)
        assert np.array_equal(copy(path, tmp_path / "out.mrc").squeeze(), expected), path.name
        with mrcfile.open(tmp_path / "out.mrc") as out:
            assert out.voxel_size.x == pytest.approx(max(size, 0)), path.name


@pytest.mark.parametrize("change", [{}, {108: 20140}, {156: 13}])
def test_origin_stays_where_imod_puts_it(tmp_path, change):
    source = tmp_path / "in.mrc"
    source.write_bytes((FIXTURES / "imod/TS_even_rec.mrc").read_bytes())
    for offset, value in change.items():
        patch_bytes(source, offset, value)
    copy(source, tmp_path / "out.mrc")
    assert origin_as_imod_reads_it(source).any()
    assert np.array_equal(
        origin_as_imod_reads_it(tmp_path / "out.mrc"), origin_as_imod_reads_it(source)
    )
    assert (tmp_path / "out.mrc").read_bytes()[172:196] == source.read_bytes()[172:196]


@pytest.mark.parametrize(
    ("stamp", "version", "extremes", "signed"),
    [
        ([IMOD_STAMP, 0], 0, [0, 0], False),
        ([IMOD_STAMP, 1], 0, [0, 255], True),
        ([0, 0], 0, [100, 160], False),
        ([0, 0], 0, [0, 0], False),
        ([0, 0], 20140, [0, -1], True),
    ],
)
def test_bytes_are_signed_or_not_as_imod_decides(tmp_path, stamp, version, extremes, signed):
    values = (VALUES + 78).astype(np.uint8)
    path = write(tmp_path / "in.mrc", values.view(np.int8))
    patch_bytes(path, 152, stamp)
    patch_bytes(path, 108, version)
    patch_bytes(path, 76, extremes, "<f4")
    assert np.array_equal(read_array(MrcVolume(path)), values.view(np.int8) if signed else values)


@pytest.mark.parametrize("kind", [b"", b"SERI"])
def test_extended_header_and_labels(tmp_path, kind):
    with mrcfile.new(tmp_path / "in.mrc", VALUES.astype("f4")) as source:
        source.set_extended_header(np.full(333, 7, "u1"))
        source.header.exttyp = kind
        source.header.label, source.header.nlabl = [f"label {i}" for i in range(10)], 10
    copy(tmp_path / "in.mrc", tmp_path / "out.mrc")
    with mrcfile.open(tmp_path / "out.mrc") as out:
        assert np.array_equal(out.data, VALUES)
        assert out.header.nsymbt == (333 if kind else 0)
        assert out.get_labels() == ["label 0", *(f"label {i}" for i in range(2, 10)), "copied"]


def test_truncated_files_are_named(tmp_path):
    content = write(tmp_path / "whole.mrc", VALUES.astype("f4")).read_bytes()
    (tmp_path / "cut.mrc").write_bytes(content[:-1])
    (tmp_path / "cut.mrc.gz").write_bytes(gzip.compress(content[:-1]))
    for name in ("cut.mrc", "cut.mrc.gz"):
        with pytest.raises(UserError, match=f"{name} is truncated"):
            read_array(MrcVolume(tmp_path / name))


@given(st.lists(st.tuples(st.integers(0, 55), st.integers(-(2**31), 2**31 - 1)), max_size=3))
def test_a_damaged_header_gives_a_valid_file_or_a_message(tmp_path_factory, damage):
    folder = tmp_path_factory.mktemp("damage")
    source = write(folder / "in.mrc", VALUES.astype("i2"))
    for word, value in damage:
        patch_bytes(source, 4 * word, value)
    with contextlib.suppress(UserError):
        if MrcVolume(source).shape == VALUES.shape:
            assert copy(source, folder / "out.mrc").shape == VALUES.shape


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    like = MrcVolume(write(tmp_path / "in.mrc", VALUES.astype("f4")))
    (tmp_path / "out.mrc").write_text("old")
    with pytest.raises(UserError, match="not finite"):
        write_like(tmp_path / "out.mrc", [(whole(like.shape), VALUES * np.nan)], like, "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.mrc", "out.mrc"]
    assert (tmp_path / "out.mrc").read_text() == "old"


@pytest.mark.parametrize(("width", "old_form"), [(7, False), (8, False), (8, True)])
def test_four_bit_files(tmp_path, width, old_form):
    values = np.random.default_rng(0).integers(16, size=(3, 5, width), dtype=np.uint8)
    padded = np.pad(values, ((0, 0), (0, 0), (0, width % 2)))
    path = write(tmp_path / "a.mrc", (padded[..., ::2] + 16 * padded[..., 1::2]).view(np.int8))
    if old_form:
        patch_bytes(path, 152, [1146047817, 16])
    else:
        patch_bytes(path, 0, [width, 5, 3, 101])
    volume = MrcVolume(path)
    assert np.array_equal(read_array(volume), values)
    assert np.array_equal(volume[slice(1, 3), slice(0, 2), slice(3, 6)], values[1:3, :2, 3:6])


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "f2", "f4"])
def test_written_values_are_rounded_and_clipped_and_the_origin_is_imods(tmp_path, dtype):
    values = np.linspace(-300.3, 320.3, 60, dtype=np.float32).reshape(3, 4, 5)
    layout = Layout.new(values.shape, 2.5, ["a"], dtype=dtype, is_stack=True, imod_origin=(1, 2, 3))
    with new_mrc(tmp_path / "a.mrc", layout) as put:
        put(whole((3, 1, 5)), values[:, :1])
        for columns in (slice(0, 2), slice(2, 5)):
            put((slice(0, 3), slice(1, 4), columns), values[:, 1:, columns])
    volume = MrcVolume(tmp_path / "a.mrc")
    if dtype[0] != "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert np.array_equal(read_array(volume), values.astype(dtype))
    assert (volume.header.imod_origin, volume.header.voxel_size_angstrom) == ((1, 2, 3), 2.5)
    assert volume.header.is_stack
    assert dtype in ("u1", "f2") or mrcfile.validate(tmp_path / "a.mrc")
