import json

import imodmodel
import mrcfile
import numpy as np
import pytest
import tifffile
from helpers import FIXTURES, write
from scipy import ndimage

from emrestore.bindings.imod_models import model_bytes, read_model
from emrestore.bindings.particles import read_star
from emrestore.commands.label_files import grid_of, mask_of, pair_labels
from emrestore.contract.errors import UserError
from emrestore.contract.positions import Grid, Positions, star_text
from emrestore.contract.volumes import whole
from emrestore.io.images import open_image

GRID = Grid((20, 40, 60), 10.0)
POINTS = Positions.at([[3, 10, 50], [15.25, 30.5, 7]], [2, 3], 4, [100, 30], [0.9, 0.5])
PLAIN = "rlnCoordinateX rlnCoordinateY rlnCoordinateZ"


def star(folder, columns, *rows, before=""):
    labels = [f"_{label} #{n}" for n, label in enumerate(columns.split(), start=1)]
    (folder / "a.star").write_text("\n".join([before, "data_particles", "loop_", *labels, *rows]))
    return read_star(folder / "a.star")


@pytest.mark.parametrize("positions", [POINTS, POINTS[:0]])
@pytest.mark.parametrize("name", ["TS_1", "# a 'b'"])
def test_our_star_file_is_read_back(tmp_path, positions, name):
    (tmp_path / "a.star").write_text(star_text(positions, name, GRID))
    (read,) = read_star(tmp_path / "a.star")
    assert read.grid == GRID
    for column in ("points", "labels", "sizes", "scores"):
        assert np.array_equal(getattr(read.on(None, None), column), getattr(positions, column))


def test_centred_coordinates_follow_the_binning_as_in_relion(tmp_path):
    (tmp_path / "a.star").write_text(star_text(POINTS, "a", GRID))
    finer = read_star(tmp_path / "a.star")[0].on(Grid((40, 80, 120), 5.0), None)
    assert np.allclose(finer.points, 2 * POINTS.points)


def test_refined_shifts_are_turned_and_subtracted_as_in_relion(tmp_path):
    angles = "rlnTomoSubtomogramRot rlnTomoSubtomogramTilt rlnTomoSubtomogramPsi"
    (read,) = star(
        tmp_path, f"{PLAIN} rlnOriginXAngst {angles}", "9 9 9 20 0 0 0", "9 9 9 20 0 90 0"
    )
    assert np.allclose(read.on(GRID, None).points, [[9, 9, 7], [7, 9, 9]])


def test_another_pixel_size_is_not_guessed_at(tmp_path):
    optics = "data_optics\nloop_\n_rlnOpticsGroup\n_rlnTomoTiltSeriesPixelSize\n1 2.5\n"
    (read,) = star(tmp_path, PLAIN, "8 12 16", before=optics)
    with pytest.raises(UserError, match=r"rlnTomoTiltSeriesPixelSize 2\.5.*--positions-pixel"):
        read.on(GRID, None)
    assert read.on(GRID, 2.5).points.tolist() == [[4, 3, 2]]


def test_one_star_file_labels_several_tomograms_by_name(tmp_path):
    rows = "Tomo/TS_01.tomostar 1 1 1", "Tomo/TS_02.tomostar 2 2 2", "Tomo/TS_09.tomostar 9 9 9"
    found = star(tmp_path, f"rlnMicrographName {PLAIN}", *rows)
    paired = pair_labels(found, ["TS_02_denoised", "TS_03_denoised", "TS_01_denoised"])
    assert [one and one.on(GRID, None).points[0, 0] for one in paired] == [2, None, 1]
    assert pair_labels(found, ["TS_09_denoised"])[0].name == "TS_09"
    lone = star(tmp_path, f"rlnTomoName {PLAIN}", "TS_03 3 3 3")
    assert pair_labels(lone, ["TS_02_denoised", "TS_03_denoised"]) == [None, *lone]


def test_flat_positions_are_not_put_on_another_binning_unasked(tmp_path):
    (tmp_path / "a.star").write_text(star_text(Positions.at([0, 4, 6]), "a", Grid((1, 9, 9), 8)))
    (read,), finer = read_star(tmp_path / "a.star"), Grid((1, 18, 18), 4)
    with pytest.raises(UserError, match="written for 1×9×9 pixels"):
        read.on(finer, None)
    assert read.on(finer, 8).points.tolist() == [[0, 8, 12]]


@pytest.mark.parametrize(
    ("columns", "row", "message"),
    [
        (PLAIN, "1,5 2 3", "'1,5' under rlnCoordinateX is not a number"),
        (PLAIN, "1 nan 3", "not a number"),
        (PLAIN, "1 2", "does not have 3 values"),
        ("rlnCoordinateX rlnCoordinateY", "1 2", "no rlnCoordinateZ"),
        ("rlnAngleRot", "1", "no data block with rlnCoordinateX"),
        (f"{PLAIN} emrestoreLabel", "1 2 3 2.5", "whole number"),
    ],
)
def test_bad_star_files_name_their_fault(tmp_path, columns, row, message):
    with pytest.raises(UserError, match=message):
        star(tmp_path, columns, row)[0].on(GRID, None)


def test_models_have_imods_half_voxel_and_count_tiff_rows_upwards(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(GRID.shape, np.float32))
    write(tmp_path / "a.mrc", np.zeros(GRID.shape, np.float32))
    for name, y in (("a.mrc", 10.5), ("a.tif", 29.5)):
        grid = grid_of(open_image(tmp_path / name))
        (tmp_path / "a.mod").write_bytes(model_bytes(POINTS, [2, 3], grid))
        assert imodmodel.read(tmp_path / "a.mod").to_numpy()[0].tolist() == [0, 0, 50.5, y, 3]
        read = read_model(tmp_path / "a.mod").on(grid, None)
        assert np.array_equal(read.points, POINTS.points)
        assert (read.labels.tolist(), read.radii.tolist()) == ([2, 3], [4, 4])


def test_spheres_are_where_imod_paints_them():
    """IMOD's point2model made the model, and imodmop painted it in signed bytes."""
    painted = open_image(FIXTURES / "imod/spheres.mrc")
    picks = read_model(FIXTURES / "imod/spheres.mod").on(grid_of(painted), None)
    mask = mask_of(painted)[whole(painted.shape)]
    assert set(np.unique(mask)) == {0, 1}
    centres = ndimage.center_of_mass(mask, ndimage.label(mask)[0], [1, 2])
    assert np.allclose(centres, picks.points, atol=0.2)


def test_a_model_follows_binning_trimming_and_rotation_as_in_imod(tmp_path):
    """The expected points are those of IMOD's imodTransFromRefImage."""
    for case in json.loads((FIXTURES / "imod/model_frames.json").read_text()):
        old, new = Grid((99, 98, 97), 1, case["old"]), Grid((50, 50, 50), 1, case["new"])
        (tmp_path / "a.mod").write_bytes(model_bytes(POINTS, [2, 3], old))
        moved = read_model(tmp_path / "a.mod").on(new, None).points[:, ::-1] + (0.5, 0.5, 0)
        assert np.allclose(moved, case["points"], atol=1e-3)


def test_outlines_and_cut_models_are_refused(tmp_path):
    ring = imodmodel.models.Contour(points=np.array([[1.0, 1, 4], [5, 1, 4], [3, 6, 4]]))
    path = tmp_path / "a.mod"
    path.write_bytes(model_bytes(POINTS, [2, 3], GRID)[:-4])
    with pytest.raises(UserError, match="ends too early"):
        read_model(path)
    with pytest.warns(DeprecationWarning, match="dict"):
        imodmodel.ImodModel(objects=[imodmodel.models.Object(contours=[ring])]).to_file(path)
    with pytest.raises(UserError, match=r"outlines.*imodmop"):
        read_model(path).on(GRID, None)


def test_labels_are_numbers_whatever_their_palette_or_type(tmp_path):
    labels = np.random.default_rng(0).integers(0, 3, (1, 20, 20)).astype(np.uint8)
    palette = np.zeros((3, 256), np.uint16)
    palette[:, 1], palette[0, 2] = 65535, 65535
    tifffile.imwrite(tmp_path / "a.tif", labels[0], photometric="palette", colormap=palette)
    tifffile.imwrite(tmp_path / "b.tif", labels[0].astype(np.int64))
    mrcfile.write(tmp_path / "c.mrc", labels.astype(np.int8))
    mrcfile.write(tmp_path / "d.mrc", labels.astype(np.float32))
    for path in tmp_path.iterdir():
        assert np.array_equal(mask_of(open_image(path))[whole(labels.shape)], labels), path
