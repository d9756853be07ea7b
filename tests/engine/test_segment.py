import json

import mrcfile
import numpy as np
import pytest
import tifffile
from helpers import write
from scipy import ndimage

import emrestore
from emrestore.bindings.imod_models import read_model
from emrestore.bindings.particles import read_star
from emrestore.commands.label_files import grid_of
from emrestore.contract.positions import Grid, Positions, star_text
from emrestore.io.images import open_image
from emrestore.quality.detections import match

SHAPE = (18, 61, 50)
QUICK = {"steps": 2, "batch": 1, "device": "cpu"}


def balls(seed):
    """Dark balls of radius 4 on a shaken grid, so close that many touch."""
    rng = np.random.default_rng(seed)
    sites = np.stack(np.meshgrid([8], range(5, 58, 8), range(5, 46, 8)), -1).reshape(-1, 3)
    centres = sites[rng.random(len(sites)) < 0.6]
    centres = centres + rng.uniform(-1, 1, centres.shape) * (2, 0.4, 0.4)
    away = np.linalg.norm(np.indices(SHAPE)[..., None] - centres.T[:, None, None, None], axis=0)
    volume = rng.normal(0, 0.3, SHAPE) - np.clip(4.5 - away.min(-1), 0, 1)
    return volume.astype(np.float32), Positions.at(centres, radii=4)


def blobs(seed, shape=(2, 70, 90)):
    """Bright and dark regions, their true labels, and every eighth row of those."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=shape), (0, 5, 5))
    truth = (1 + (field > 0.6 * field.std()) + 4 * (field < -0.6 * field.std())).astype(np.uint8)
    sparse = np.zeros_like(truth)
    sparse[0, ::8] = truth[0, ::8]
    image = np.array([0, 120, 170, 0, 0, 70])[truth] + rng.normal(0, 15, shape)
    return image.clip(0, 255).astype(np.uint8), truth, sparse


def write_star(path, positions):
    path.write_text(star_text(positions, path.stem, Grid(SHAPE, 14.0)))
    return path


@pytest.fixture(scope="module")
def picked(tmp_path_factory):
    """Two tomograms, of which one has picks, and the run that segments both."""
    folder = tmp_path_factory.mktemp("picked")
    inputs = [write(folder / f"TS_{seed}_rec.mrc", balls(seed)[0]) for seed in (1, 2)]
    labels = write_star(folder / "TS_1_picks.star", balls(1)[1])
    settings = {"labels": labels, "radius": 4, "steps": 120, "patch": 20, "device": "cpu"}
    return folder, settings, emrestore.segment(inputs, folder / "out", **settings)


@pytest.fixture(scope="module")
def scribbled(tmp_path_factory):
    folder, (image, _, sparse) = tmp_path_factory.mktemp("scribbled"), blobs(0)
    tifffile.imwrite(folder / "stack.tif", image)
    tifffile.imwrite(folder / "labels.tif", sparse)
    settings = {"labels": folder / "labels.tif", "steps": 120, "patch": 48, "device": "cpu"}
    return folder, emrestore.segment(folder / "stack.tif", folder / "out", **settings)


@pytest.mark.long
def test_touching_particles_of_another_tomogram_are_found_one_by_one(picked):
    folder, _, outcome = picked
    truth, outputs = balls(2)[1], outcome.items[1].outputs
    grid = grid_of(open_image(folder / "TS_2_rec.mrc"))
    found = read_star(folder / outputs["particles"])[0].on(grid, None)
    partners = match(found, truth, 3)
    assert sorted(partners) == list(range(len(truth)))
    misses = found.points - truth.points[partners]
    assert np.abs(misses.mean(axis=0)).max() < 0.25
    in_imod = read_model(folder / outputs["imod_model"]).on(grid, None)
    assert np.allclose(in_imod.points, found.points, atol=1e-3)
    assert mrcfile.validate(outputs["mask"])
    mask = mrcfile.read(outputs["mask"])
    assert np.unique(mask).tolist() == [1, 2]
    assert ndimage.label(mask == 2)[1] < len(truth)
    assert outcome.model.figures["held_out"]["2"]["dice"] > 0.7


@pytest.mark.long
def test_a_rerun_keeps_the_model_and_only_new_settings_detect_again(picked, tmp_path):
    folder, settings, _ = picked
    again = emrestore.segment(folder / "TS_*_rec.mrc", folder / "out", **settings)
    assert all(record.skipped for record in (again.model, *again.items))
    with pytest.raises(emrestore.UserError, match="--overwrite"):
        emrestore.segment(folder / "TS_*_rec.mrc", folder / "out", min_size=5, **settings)
    applied = {"model": folder / "out/model.safetensors", "min_size": 10**6, "device": "cpu"}
    (record,) = emrestore.segment(folder / "TS_2_rec.mrc", tmp_path / "m.mrc", **applied).items
    assert not len(read_star(tmp_path / "m_particles.star")[0].on(None, None))
    assert record.figures["classes"]["2"]["candidates"] >= len(balls(2)[1])
    assert "but 0 were detected" in record.figures["notes"][0]


@pytest.mark.long
def test_tiles_and_grey_scale_change_nothing_and_ice_has_no_particles(picked):
    model, volume = picked[0] / "out/model.safetensors", np.tile(balls(2)[0], (1, 2, 2))
    whole = emrestore.segment_image(volume, model=model, device="cpu")
    tiled = emrestore.segment_image(volume * 1e-5, model=model, tile_memory_gb=0.008, device="cpu")
    assert (whole.mask != tiled.mask).mean() < 1e-4
    assert np.allclose(*(np.sort(one.particles.points, 0) for one in (whole, tiled)), atol=0.05)
    ice = np.random.default_rng(0).normal(size=SHAPE)
    empty = emrestore.segment_image(ice, model=model, device="cpu")
    assert not len(empty.particles)
    assert ["noisier" in note for note in empty.figures["notes"]] == [True]
    assert not whole.figures["notes"]
    inverted = emrestore.segment_image(-balls(2)[0], model=model, device="cpu")
    assert "inverted" in inverted.figures["notes"][0]


@pytest.mark.long
def test_the_curve_of_the_candidates_is_scored_and_drawn(picked, run, tmp_path):
    folder = picked[0]
    truth = write_star(tmp_path / "truth.star", balls(2)[1])
    files = {"labels": truth, "image": folder / "TS_2_rec.mrc", "output": tmp_path}
    code, text = run("score", input=folder / "out/TS_2_rec_candidates.star", radius=4, **files)
    assert (code, "F1 1.000" in text) == (0, True)
    figures = json.loads((tmp_path / "TS_2_rec_candidates.score.json").read_text())["figures"]
    recalls = [row[2] for row in figures["classes"]["2"]["objects"]["curve"]]
    assert recalls == sorted(recalls, reverse=True)
    assert (tmp_path / "TS_2_rec_candidates.score.png").stat().st_size > 10_000


@pytest.mark.long
def test_sparse_labels_give_a_whole_mask_with_the_same_numbers(scribbled):
    folder, outcome = scribbled
    mask = tifffile.imread(outcome.items[0].outputs["mask"])
    assert np.unique(mask).tolist() == [1, 2, 5]
    assert (mask == blobs(0)[1])[1].mean() > 0.85
    model = folder / "out/model.safetensors"
    binary = emrestore.segment_image(blobs(0)[0], model=model, zero_background=True, device="cpu")
    assert np.array_equal(binary.mask, np.where(mask == 1, 0, mask))


@pytest.mark.long
def test_a_data_bar_is_left_unlabelled(scribbled, tmp_path):
    image, truth, _ = blobs(1, (1, 70, 90))
    tifffile.imwrite(tmp_path / "a.tif", image[0])
    tifffile.imwrite(tmp_path / "labels.tif", np.where(truth == 5, 1, truth)[0])
    files = {"labels": tmp_path / "labels.tif", "model": scribbled[0] / "out/model.safetensors"}
    emrestore.segment(tmp_path / "a.tif", tmp_path / "out", data_bar_rows=9, **files, **QUICK)
    mask = tifffile.imread(tmp_path / "out/a_mask.tif")
    assert (mask.shape, mask[61:].max(), mask[:61].min()) == ((70, 90), 0, 1)
    assert (mask == truth[0])[:61].mean() > 0.8


@pytest.mark.long
def test_labels_that_miss_their_objects_are_noticed():
    image, labels = blobs(0, (1, 70, 180))[0], blobs(7, (1, 70, 180))[1].clip(0, 2)
    found = emrestore.segment_image(image, labels, steps=30, patch=48, device="cpu")
    assert "hardly finds class 2" in found.figures["training"]["notes"][0]


@pytest.mark.long
def test_models_are_refused_where_they_do_not_belong(picked, scribbled, run, tmp_path):
    of_volumes, stack = picked[0] / "out/model.safetensors", scribbled[0] / "stack.tif"
    finer = write(tmp_path / "finer.mrc", balls(1)[0], voxel_size=7)
    for command, image, message in (
        ("segment", stack, "--model is for volumes"),
        ("segment", finer, "voxel size of 7"),
        ("denoise", finer, "--model is for segmentation"),
    ):
        code, text = run(command, input=image, model=of_volumes, output=tmp_path / "out")
        assert (code, message in text) == (1, True), text


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("shape", [(3, 5), (2, 9, 7)])
def test_any_shape_is_segmented(shape, preset):
    image, points = np.random.default_rng(0).normal(size=shape), [[1] * len(shape)]
    settings = {"radius": 1.5, "volume": True, "preset": preset, **QUICK}
    assert emrestore.segment_image(image, positions=points, **settings).mask.shape == shape


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.ones((18, 50, 61)), "is 18×61×50 but its labels"),
        (np.ones(SHAPE), "only one class, 1"),
        (np.indices(SHAPE)[1] // 40 * 255, "only one class, 255. 0 is unlabelled"),
        (np.zeros(SHAPE), "nothing but 0"),
        (np.indices(SHAPE)[1] // 40 + 2, "mark no background"),
        (np.indices(SHAPE)[1], "limit is 16 classes"),
        (np.indices(SHAPE)[1] / 2, "holds the value 0.5"),
        (Positions.at([[3, 3, 3], [3, 3, 52]]), "1 of the 2 positions"),
        (Positions.at([[3, 3, 3]]), "need the particles' --radius"),
        (Positions.at([]), "no positions"),
    ],
)
def test_bad_labels_get_a_clear_message(labels, message, run, tmp_path):
    image = write(tmp_path / "a.mrc", np.random.default_rng(0).random(SHAPE, np.float32))
    if isinstance(labels, Positions):
        path = write_star(tmp_path / "a.star", labels)
    else:
        path = write(tmp_path / "labels.mrc", labels.astype(np.float32))
    code, text = run("segment", input=image, labels=path, output=tmp_path / "out")
    assert (code, message in text) == (1, True), text
    assert not (tmp_path / "out").exists()


def test_masks_are_scored_only_where_labelled(tmp_path):
    truth, found = np.ones((2, 30, 40), np.uint8)
    truth[5:15, 5:15], truth[25:] = 2, 0
    found[5:15, 7:17] = found[26:29, 3:9] = found[20:22, 30:32] = 2
    for name, mask in (("truth", truth), ("found", found)):
        tifffile.imwrite(tmp_path / f"{name}.tif", mask)

    def scored(**more):
        outcome = emrestore.score(tmp_path / "found.tif", labels=tmp_path / "truth.tif", **more)
        return outcome.items[0].figures["classes"]["2"]

    figures = scored(output=tmp_path / "out")
    assert (figures["voxels"]["dice"], figures["voxels"]["recall"]) == (160 / 204, 0.8)
    assert figures["voxels"]["mean_hausdorff_pixels"] == pytest.approx((20 + 2 + 14) / 36)
    assert figures["objects"]["curve"] == [[4, 0.5, 1], [100, 1, 1]]
    upper = scored(rows=(0, 18))
    assert (upper["voxels"]["dice"], upper["objects"]["f1"]) == (0.8, 1)
    tifffile.imwrite(tmp_path / "truth.tif", (truth == 2).astype(np.uint8))
    with pytest.raises(emrestore.UserError, match="add --zero-background"):
        scored()
    with pytest.raises(emrestore.UserError, match="has no 0"):
        scored(zero_background=True)


def test_filter_writes_a_file_like_its_input(run, tmp_path):
    volume = balls(0)[0]
    path = write(tmp_path / "a.mrc", volume)
    assert run("filter", input=path, output=tmp_path, method="median", kind="images")[0] == 0
    with mrcfile.open(tmp_path / "a_median.mrc") as file:
        assert np.array_equal(file.data, ndimage.median_filter(volume, (1, 3, 3)))
        assert file.voxel_size.x == 14
    code, text = run("filter", input=path, output=tmp_path, size=4)
    assert (code, "--size is for --method median" in text, "odd" in text) == (1, True, True)
