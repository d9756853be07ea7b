import json
import subprocess
import sys

import mrcfile
import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from emrestore.commands.image_files import open_inputs, result_item, write_result
from emrestore.contract.errors import UserError
from emrestore.contract.image_names import match_names
from emrestore.contract.options.images import ImageResultOptions
from emrestore.contract.volumes import whole
from emrestore.io.images import data_bar, open_image, write_tiff
from emrestore.io.images.scratch import planes_in_order
from emrestore.io.images.tones import to_type

STACK = np.random.default_rng(0).integers(0, 200, (6, 37, 50)).astype(np.uint8)
GREYS = np.arange(256, dtype=np.uint16)[None].repeat(3, 0) * 257


def read(image):
    return image[whole(image.shape)]


def tiles(values, side=16):
    depth, height, width = values.shape
    for x in reversed(range(0, width, side)):
        for z in range(0, depth, 4):
            for y in range(0, height, side):
                box = tuple(
                    slice(start, min(size, start + step))
                    for start, size, step in zip((z, y, x), values.shape, (4, side, side))
                )
                yield box, values[box]


def restore(path, output, change=lambda values: values + 10.4, kind="auto", **options):
    options = ImageResultOptions(**options)
    (image,) = open_inputs([path], "--input", options, kind)
    item = result_item(image, "new", output, {}, options, only=True)
    write_result(item, tiles(change(read(image).astype(np.float32)), 300), image, options, "test")
    return image, item.outputs["result"]


@pytest.mark.parametrize(
    ("values", "how"),
    [
        (STACK, {}),
        (STACK[:3].astype(np.uint16), {"photometric": "rgb", "planarconfig": "separate"}),
        (STACK.astype(np.uint16), {"bigtiff": True, "byteorder": ">"}),
        (STACK.astype(np.uint16), {"compression": "lzw", "predictor": True, "rowsperstrip": 5}),
        (STACK.astype(np.int16), {"compression": "zlib", "tile": (16, 32)}),
        (STACK, {"compression": "packbits"}),
        (STACK.astype(np.uint16), {"imagej": True, "metadata": {"axes": "ZYX"}}),
        (STACK.astype(np.uint16), {"imagej": True, "truncate": True}),
        (STACK.reshape(3, 2, 37, 50), {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        (STACK.reshape(2, 3, 37, 50), {"ome": True, "metadata": {"axes": "TZYX"}}),
        (STACK[0], {"photometric": "palette", "colormap": GREYS}),
        (STACK[0, :, :, None].repeat(3, -1), {"photometric": "rgb", "compression": "lzw"}),
    ],
)
def test_every_kind_of_tiff_is_read_and_written_back_alike(tmp_path, values, how):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, values, **{"photometric": "minisblack"} | how)
    image, result = restore(path, tmp_path / "out")
    assert np.array_equal(read(image), STACK[: image.shape[0]])
    assert np.array_equal(image[0:1, 3:30:2, 7:9], STACK[0:1, 3:30:2, 7:9])
    with tifffile.TiffFile(path) as before, tifffile.TiffFile(result) as after:
        assert np.array_equal(after.asarray(), values + 10)
        assert after.asarray().dtype == values.dtype
        for flag in ("is_imagej", "is_ome", "is_bigtiff"):
            assert getattr(after, flag) == getattr(before, flag)
        assert (after.pages[0].compression == 1) == (before.pages[0].compression == 1)
        if "metadata" in how:
            assert after.series[0].axes == before.series[0].axes
    assert [file.name for file in result.parent.iterdir()] == ["a_new.tif"]


@pytest.mark.parametrize("mode", ["L", "I;16", "RGB", "RGBA", "LA", "P"])
def test_png_keeps_its_mode(tmp_path, mode):
    grey = PIL.Image.fromarray(STACK[0].astype(np.uint16 if mode == "I;16" else np.uint8))
    saved = grey.convert(mode)
    if mode == "P":
        # An optimised palette holds only the greys that occur, in an order of its own.
        saved = PIL.Image.fromarray(199 - STACK[0])
        saved.putpalette(np.arange(200, dtype=np.uint8)[::-1].repeat(3).tobytes())
    saved.save(tmp_path / "a.png")
    image, result = restore(tmp_path / "a.png", tmp_path / "b.png", pixel_size_nm=2.5)
    assert np.array_equal(read(image)[0], STACK[0])
    with PIL.Image.open(result) as png:
        assert png.mode == mode
        assert np.array_equal(png if mode == "I;16" else png.convert("L"), STACK[0] + 10)
    assert open_image(result).pixel_size_angstrom == 25
    _, exact = restore(tmp_path / "a.png", tmp_path, result_type="float32")
    assert np.allclose(tifffile.imread(exact), STACK[0] + 10.4)


def test_mrc_results_are_float_unless_asked(tmp_path):
    mrcfile.write(tmp_path / "a.mrcs", STACK.astype(np.int16), voxel_size=3.5)
    for result_type, expected in (("auto", STACK + np.float32(10.4)), ("same", STACK + 10)):
        _, result = restore(tmp_path / "a.mrcs", tmp_path / result_type, result_type=result_type)
        assert mrcfile.validate(result)
        with mrcfile.open(result) as file:
            assert np.allclose(file.data, expected)
            assert file.voxel_size.x == pytest.approx(3.5)


@pytest.mark.parametrize(
    ("name", "size_nm", "bar"),
    [
        ("zeiss_grid", 593.3, range(58, 64)),
        ("zeiss_512", 11.65, range(33, 36)),
        ("tescan", 2501.2, [120]),
        ("fei_helios", 1825.05, [79]),
        ("jeol_grid", None, range(60, 80)),
    ],
)
def test_vendors_files_keep_their_size_tags_and_bar(data, tmp_path, name, size_nm, bar):
    path = data / "sem" / "vendor" / f"{name}.tif"
    image, result = restore(path, tmp_path, lambda values: values * 0 + 101)
    assert image.bar_rows in bar
    assert image.pixel_size_angstrom == (size_nm and pytest.approx(10 * size_nm, rel=1e-3))
    assert open_image(result).pixel_size_angstrom == image.pixel_size_angstrom
    with tifffile.TiffFile(path) as before, tifffile.TiffFile(result) as after:
        assert np.array_equal(after.asarray()[image.shape[1] :], before.asarray()[image.shape[1] :])
        assert (after.asarray()[: image.shape[1]] == 101).all()
        assert np.array_equal(after.pages[0].colormap, before.pages[0].colormap)
        assert after.sem_metadata == before.sem_metadata
        assert after.fei_metadata == before.fei_metadata


def found_bar(image):
    return data_bar.bar_rows(image[len(image) - data_bar.searched_rows(*image.shape) :])


def test_bars_are_found_without_tags_and_not_in_pictures(data):
    for name, rows in (("tescan", 120), ("fei_helios", 79)):
        assert found_bar(tifffile.imread(data / "sem" / "vendor" / f"{name}.tif")) == rows
    pictures = [
        tifffile.imread(data / "sem" / "n2v_sem_validation.tif").astype(np.uint16),
        tifffile.imread(data / "sem" / "cryo_fibsem_charging.tif"),
        tifffile.imread(data / "sem" / "vendor" / "zeiss_grid.tif")[:690],
        tifffile.imread(data / "sem" / "vendor" / "fei_helios.tif")[:1024],
        *np.load(data / "benchmarks" / "bsd68.npz").values(),
        *np.load(data / "sem" / "vnc_sstem.npz")["labels"][:3],
    ]
    assert [found_bar(picture) for picture in pictures] == [0] * len(pictures)


def test_a_drawn_bar_is_found_but_a_blank_margin_or_few_counts_are_not():
    rng = np.random.default_rng(1)
    picture = rng.poisson(60, (300, 400)).astype(np.uint8)
    picture[260:] = 0
    assert found_bar(picture) == 0
    drawn = PIL.Image.fromarray(picture)
    PIL.ImageDraw.Draw(drawn).text((8, 272), "HV 5.00 kV   WD 4.1 mm   500 nm", 255, font_size=16)
    assert found_bar(np.asarray(drawn)) == 40
    for counts in (0.02, 0.1, 0.5):
        assert found_bar(rng.poisson(counts, (300, 400)).astype(np.uint8)) == 0


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int32"])
def test_a_pixel_size_is_written_and_read(tmp_path, dtype):
    write_tiff(tmp_path / "a.tif", STACK.astype(dtype), 46.0)
    assert open_image(tmp_path / "a.tif").pixel_size_angstrom == pytest.approx(46)
    for options, size in (({}, 46), ({"pixel_size_nm": 7}, 70)):
        _, result = restore(tmp_path / "a.tif", tmp_path / "out", **options)
        assert open_image(result).pixel_size_angstrom == pytest.approx(size)


@pytest.mark.parametrize(("spacing_nm", "expected_nm"), [(50, 50), (5, 7)])
def test_a_new_pixel_size_keeps_the_spacing_unless_voxels_were_cubes(
    tmp_path, spacing_nm, expected_nm
):
    mrcfile.write(tmp_path / "a.mrc", STACK.astype("f4"), voxel_size=(50, 50, 10 * spacing_nm))
    with mrcfile.open(restore(tmp_path / "a.mrc", tmp_path, pixel_size_nm=7)[1]) as file:
        assert file.voxel_size.item() == pytest.approx((70, 70, 10 * expected_nm))
    metadata = {"axes": "ZYX", "unit": "um", "spacing": spacing_nm / 1000}
    tifffile.imwrite(
        tmp_path / "a.tif", STACK, imagej=True, resolution=(200, 200), metadata=metadata
    )
    with tifffile.TiffFile(restore(tmp_path / "a.tif", tmp_path, pixel_size_nm=7)[1]) as file:
        assert file.imagej_metadata["unit"] == "nm"
        assert file.imagej_metadata["spacing"] == pytest.approx(expected_nm)


@pytest.mark.parametrize("dtype", ["float16", "int64", "uint16"])
def test_rare_types_take_a_pixel_size(tmp_path, dtype):
    palette = (
        {"colormap": np.tile(np.arange(2**16, dtype="u2"), (3, 1))} if dtype == "uint16" else {}
    )
    tifffile.imwrite(tmp_path / "a.tif", STACK.astype(dtype), **palette)
    _, result = restore(tmp_path / "a.tif", tmp_path, lambda values: values + 1, pixel_size_nm=3)
    assert open_image(result).pixel_size_angstrom == pytest.approx(30)
    assert np.array_equal(tifffile.imread(result), STACK + 1)


def test_imagejs_units_value_calibration_and_hilo_table(tmp_path):
    text = "ImageJ=1.53\nunit=µm\ncf=0\nc0=-128\nc1=1\nvunit=µA\n".encode()
    hilo, values = GREYS.copy(), STACK[0].copy()
    hilo[:, 0], hilo[:, 255], values[:2] = (0, 0, 65535), (65535, 0, 0), [[0], [255]]
    tags = {"description": text, "metadata": None, "resolution": (200, 200), "colormap": hilo}
    tifffile.imwrite(tmp_path / "a.tif", values, **tags)
    image, result = restore(tmp_path / "a.tif", tmp_path, lambda values: values // 2)
    assert np.array_equal(read(image)[0], values)
    assert open_image(result).pixel_size_angstrom == 50
    with tifffile.TiffFile(result) as file:
        assert np.array_equal(file.asarray(), values // 2)
        assert file.imagej_metadata.items() >= {"c0": -128, "vunit": "\\u00B5A"}.items()


@pytest.mark.parametrize("result_type", ["same", "float32"])
@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.mrc"])
def test_a_result_remembers_its_data_bar(tmp_path, name, result_type):
    if name == "a.mrc":
        mrcfile.write(tmp_path / name, STACK[0])
    else:
        PIL.Image.fromarray(STACK[0]).save(tmp_path / name)
    _, result = restore(tmp_path / name, tmp_path, data_bar_rows=9, result_type=result_type)
    assert open_image(result).bar_rows == 9
    assert open_image(restore(result, tmp_path, data_bar_rows=5)[1]).bar_rows == 5


def test_mixed_pixel_sizes_jpeg_and_planar_colour_are_refused(tmp_path):
    with tifffile.TiffWriter(tmp_path / "two.ome.tif") as writer:
        for size in (2, 20):
            writer.write(STACK[0], metadata={"PhysicalSizeX": size / 1000})
            write_tiff(tmp_path / "slices" / f"{size}.tif", STACK[0], 10 * size)
    tifffile.imwrite(tmp_path / "jpeg.tif", STACK[0], compression="jpeg")
    tifffile.imwrite(tmp_path / "rgb.tif", STACK[:3], photometric="rgb", planarconfig="separate")
    for name, message in (
        ("two.ome.tif", "pixels of 2 and of 20 nm"),
        ("slices", "has pixels of 2 nm but"),
        ("jpeg.tif", "JPEG compression"),
        ("rgb.tif", "is a colour image"),
    ):
        with pytest.raises(UserError, match=message):
            open_inputs([tmp_path / name], "--input", ImageResultOptions(), "volume")


def test_a_folder_is_images_of_any_size_or_one_volume_in_natural_order(tmp_path):
    folder = tmp_path / "run.1"
    for index, plane in zip((1, 2, 9, 10, 11, 100), STACK):
        write_tiff(folder / f"Slice {index}.TIF", plane)
    (folder / "._Slice 1.TIF").write_text("left by macOS")
    (folder / "notes.txt").write_text("")
    image, result = restore(folder, tmp_path / "out", kind="volume")
    assert np.array_equal(read(image), STACK)
    assert result == tmp_path / "out" / "run.1_new" / "Slice 1.TIF"
    assert np.array_equal(tifffile.imread(result.with_name("Slice 10.TIF")), STACK[3] + 10)
    write_tiff(folder / "Slice 3.tif", STACK[0, :20])
    images = open_inputs([folder], "--input", ImageResultOptions())
    assert [(one.name, one.shape[1]) for one in images[1:3]] == [("Slice 2", 37), ("Slice 3", 20)]
    with pytest.raises(UserError, match=r"Slice 1.TIF is 37×50 uint8 but .*Slice 3.tif is 20×50"):
        open_inputs([folder], "--input", ImageResultOptions(), "volume")


@given(st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "i8"]), st.floats(-1e30, 1e30))
def test_integers_are_rounded_and_clipped(dtype, value):
    stored, limits = np.float32(value), np.iinfo(dtype)
    expected = min(limits.max, max(limits.min, round(float(stored))))
    assert int(to_type(np.array([stored]), np.dtype(dtype))[0]) == pytest.approx(expected, 1e-15)


def test_pieces_in_any_order_give_the_planes(tmp_path):
    planes = planes_in_order(tiles(STACK), STACK.shape, tmp_path / "a.tif")
    assert np.array_equal([plane[:, :].copy() for plane in planes], STACK)
    assert not list(tmp_path.iterdir())


def test_bad_files_are_all_named_and_bad_results_are_not_kept(tmp_path):
    tifffile.imwrite(tmp_path / "good.tif", STACK, compression="lzw")
    content = (tmp_path / "good.tif").read_bytes()
    (tmp_path / "cut.tif").write_bytes(content[: len(content) // 2])
    (tmp_path / "text.png").write_text("no image")
    with tifffile.TiffWriter(tmp_path / "mixed.tif") as writer:
        writer.write(STACK[0])
        writer.write(STACK[0, :9])
    with pytest.raises(UserError, match=r"(?s)cut.tif is trunc.*mixed.tif has pages.*text.png is"):
        open_inputs([tmp_path], "--input", ImageResultOptions())
    PIL.Image.fromarray(STACK[:3].transpose(1, 2, 0)).save(tmp_path / "colour.png")
    with pytest.raises(UserError, match="is a colour image"):
        open_image(tmp_path / "colour.png")
    with pytest.raises(UserError, match="another format"):
        restore(tmp_path / "good.tif", tmp_path / "out.mrc")
    with pytest.raises(UserError, match="not finite"):
        restore(tmp_path / "good.tif", tmp_path / "out", lambda values: values * np.nan)
    assert not list((tmp_path / "out").iterdir())


def test_names_pair_by_what_tells_them_apart():
    flags = ("--input", "--target")
    assert match_names(["fast_2", "fast_10"], ["slow_010", "slow_002"], flags) == [1, 0]
    assert match_names(["b_denoised", "a_denoised"], ["a", "b", "c"], flags) == [1, 0]
    with pytest.raises(UserError, match="fast_3 in --input has no partner in --target"):
        match_names(["fast_1", "fast_3"], ["slow_1", "slow_2"], flags)


@pytest.mark.long
def test_memory_does_not_follow_the_size_of_an_image(tmp_path):
    script = """
import json, sys, numpy as np
from pathlib import Path
from emrestore.io.images import open_image
from emrestore.io.images.tiff_writing import Form, write_strips
def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
before, form = peak(), Form((10_000, 10_000), "YX", np.dtype("f4"), compression=50000)
write_strips(Path("a.tif"), form, (np.ones((s.stop - s.start, 10_000), "f4") for s in form.strips), "")
image, sides = open_image(Path("a.tif")), [slice(n, n + 1000) for n in range(0, 10_000, 1000)]
boxes = [(slice(0, 1), y, x) for y in sides for x in sides]
image.write([Path("b.tif")], ((box, image[box] * 2) for box in boxes), image.dtype, "")
print(json.dumps([peak() - before, float(open_image(Path("b.tif"))[boxes[-1]].mean())]))
"""  # noqa: E501
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    growth_mb, mean = json.loads(done.stdout or done.stderr)
    assert mean == 2
    assert growth_mb < 200
