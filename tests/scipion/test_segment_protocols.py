import mrcfile
import numpy as np
import pytest
import sandbox
import tifffile
from pwem import Domain
from pyworkflow.viewer import DESKTOP_TKINTER
from sandbox import launch_new
from scipy import ndimage
from tomo.constants import BOTTOM_LEFT_CORNER
from tomo.objects import Coordinate3D, SetOfCoordinates3D, SetOfTomoMasks
from tomo.protocols import ProtImportTomograms

from emrestore_plugin import protocols, viewers
from emrestore_plugin.protocols.labels_input import COORDINATES, FILES, MASKS
from emrestore_plugin.viewers.training import TrainingPlot

Train, Segment = protocols.ProtEmrestoreSegmentTrain, protocols.ProtEmrestoreSegment
SHAPE = (20, 60, 48)
pytestmark = pytest.mark.long


def centres(seed):
    rng = np.random.default_rng(seed)
    sites = np.stack(np.meshgrid([9], range(7, 56, 11), range(7, 44, 11)), -1).reshape(-1, 3)
    return sites[rng.random(len(sites)) < 0.7] + rng.uniform(-2, 2, 3)


def balls(seed):
    away = np.linalg.norm(
        np.indices(SHAPE)[..., None] - centres(seed).T[:, None, None, None], axis=0
    )
    noise = np.random.default_rng(seed).normal(0, 0.3, SHAPE)
    return (noise - np.clip(4.5 - away.min(-1), 0, 1)).astype(np.float32)


def imported(project, folder, volumes, size):
    for name, volume in volumes.items():
        mrcfile.write(folder / f"{name}.mrc", volume, voxel_size=size)
    files = {"filesPath": str(folder), "filesPattern": "{TS}.mrc", "samplingRate": size}
    return launch_new(project, ProtImportTomograms, **files), "Tomograms"


def picks_in(project, tomograms, points):
    """Make a set of coordinates, as another plugin's picker would."""
    holder = project.newProtocol(ProtImportTomograms)
    project.saveProtocol(holder)
    holder.makeWorkingDir()
    picks, volumes = SetOfCoordinates3D.create(holder._getPath()), tomograms[0].Tomograms
    picks.setPrecedents(volumes)
    picks.setSamplingRate(volumes.getSamplingRate())
    for name, tomogram in sandbox.by_id(volumes).items():
        for point in points.get(name, ()):
            coordinate = Coordinate3D()
            coordinate.setVolume(tomogram)
            coordinate.setPosition(*point[::-1].tolist(), BOTTOM_LEFT_CORNER)
            picks.append(coordinate)
    holder._defineOutputs(picks=picks)
    holder.setStatus("finished")
    project._storeProtocol(holder)
    return holder, "picks"


def assert_on_particles(run, **truths):
    found = {name: [] for name in truths}
    for one in run.coordinates.iterCoordinates():
        found[one.getTomoId()].append(one.getPosition(BOTTOM_LEFT_CORNER)[::-1])
    run.coordinates.close()
    for name, truth in truths.items():
        assert len(found[name]) == len(truth)
        assert np.linalg.norm(truth[:, None] - found[name], axis=2).min(axis=1).max() < 0.7


def viewer_of(project, run):
    viewer = viewers.EmrestoreOverlayViewer(project=project, protocol=run)
    viewer.setProtocol(run)
    return viewer


@pytest.fixture(scope="module")
def detected(shared_project, tmp_path_factory):
    """A model learns from picks in one tomogram, and another has true picks to score against."""
    volumes = {"A": balls(1), "B": balls(2)}
    tomograms = imported(shared_project, tmp_path_factory.mktemp("balls"), volumes, 10)
    given = {"images": tomograms, "labels_from": COORDINATES, "radius": 4}
    picks = picks_in(shared_project, tomograms, {"A": centres(1)})
    trained = launch_new(
        shared_project, Train, label_coordinates=picks, steps=120, patch=20, **given
    )
    truth = picks_in(shared_project, tomograms, {"B": centres(2)})
    given.update(label_coordinates=truth, model=(trained, "model"))
    return trained, launch_new(shared_project, Segment, **given), tomograms


def test_coordinates_land_on_the_particles(project, detected):
    trained, run, _ = detected
    assert_on_particles(run, A=centres(1), B=centres(2))
    assert (run.coordinates.getBoxSize(), run.coordinates.getSamplingRate()) == (12, 10)
    assert run.coordinates.isStreamClosed()
    assert isinstance(run.masks, SetOfTomoMasks)
    mask = sandbox.by_id(run.masks)["B"]
    assert np.array_equal(mrcfile.read(mask.getVolName()), balls(2))
    assert (mrcfile.read(mask.getFileName())[tuple(centres(2).round().astype(int).T)] == 2).all()
    assert run.summary()[1].startswith("B, class 2: precision 1.000, recall 1.000")
    assert "Otsu" in run.methods()[0]
    assert "particle positions" in trained.methods()[0]
    assert "held-out" in TrainingPlot(trained).figure._suptitle.get_text()


def test_the_overlay_follows_the_plane(project, detected):
    run = detected[1]
    assert Domain.findViewers(run, DESKTOP_TKINTER)[0] is viewers.EmrestoreOverlayViewer
    viewer = viewer_of(project, run)
    viewer.image.set(1)
    (view,) = viewer._overlay("overlay")
    mask, (z, y, x) = mrcfile.read(run.overlay("B")[1]), centres(2)[0]
    view.plane.set_active(1)
    view.position.set_val(round(y))
    assert np.array_equal(view.tint.get_array()[..., 3] > 0, mask[:, round(y)] == 2)
    circles = np.reshape(view.rings[0].get_xydata(), (-1, 26, 2))[:, :24].mean(axis=1)
    assert np.linalg.norm(circles - (x, z), axis=1).min() < 0.7
    assert viewer._score("score")[0].figure.axes[0].images


def test_continue_replaces_the_coordinates(project, detected):
    run = detected[1]
    kept = run.overlay("B")[1].stat().st_mtime_ns
    with mrcfile.open(run.overlay("A")[0], "r+") as file:
        file.data[:] = balls(3)
    run.setSaved()
    sandbox.launch(project, run)
    assert run.overlay("B")[1].stat().st_mtime_ns == kept
    assert_on_particles(run, A=centres(3), B=centres(2))


@pytest.fixture(scope="module")
def binned(shared_project, tmp_path_factory):
    volumes = {"A": balls(1)[::2, ::2, ::2]}
    return imported(shared_project, tmp_path_factory.mktemp("binned"), volumes, 20)


def test_picks_at_another_binning_are_moved_and_bad_forms_are_refused(project, detected, binned):
    trained, _, tomograms = detected
    picks = picks_in(project, binned, {"A": np.array([[2.0, 5, 7]])})
    form = sandbox.new(
        project, Train, images=tomograms, labels_from=COORDINATES, label_coordinates=picks
    )
    assert '"Radius (voxels)"' in form.validate()[0]
    star = form._with_labels(form._offer_images()).work["A"].detail.star
    assert star.split()[-5:] == ["A", "14", "10", "4", "2"]
    model = {"images": binned, "model": (trained, "model")}
    assert "voxel size" in sandbox.new(project, Segment, **model).validate()[0]
    denoising = sandbox.new(project, protocols.ProtEmrestoreImagePredict, **model)
    assert 'Use it in "segment"' in denoising.validate()[0]


def test_a_tomogram_is_filtered_in_3d(project, binned):
    run = launch_new(project, protocols.ProtEmrestoreFilter, images=binned, method=2)
    ((before, after),) = (map(mrcfile.read, pair) for pair in run.beforeAndAfter().values())
    assert np.array_equal(after, ndimage.median_filter(before, 3))
    assert "a median, in emrestore (size 3)" in run.methods()[0]


@pytest.mark.slow
def test_sem_stacks_are_filtered_and_segmented_from_masks(project, tmp_path):
    truth = 1 + (np.indices((2, 64, 80))[2] // 20 % 2) * (np.arange(64)[:, None] < 40)
    scan = truth * 60 + np.random.default_rng(0).normal(0, 15, truth.shape)
    sparse = np.where(np.arange(64)[:, None] % 5, 0, truth)
    for name, stack in (("cell", scan), ("cell_labels", sparse), ("cell_truth", truth)):
        tifffile.imwrite(tmp_path / f"{name}.tif", stack.clip(0, 255).astype(np.uint8))
    settings = {"filesPath": str(tmp_path / "cell.tif"), "pixel_size_nm": 5}
    stacks = launch_new(project, protocols.ProtEmrestoreImportSem, **settings), "stacks"
    settings["filesPath"] = str(tmp_path / "cell_labels.tif")
    masks = launch_new(project, protocols.ProtEmrestoreImportSem, **settings), "stacks"
    smooth = launch_new(project, protocols.ProtEmrestoreFilter, images=stacks, in_3d=False)
    ((before, after),) = (map(mrcfile.read, pair) for pair in smooth.beforeAndAfter().values())
    assert np.std(after - truth * 60) < 0.6 * np.std(before - truth * 60)
    given = {"images": (smooth, "filtered"), "labels_from": MASKS, "label_masks": masks}
    trained = launch_new(project, Train, in_3d=False, steps=40, patch=48, **given)
    given = {"images": (smooth, "filtered"), "model": (trained, "model"), "labels_from": FILES}
    run = launch_new(project, Segment, label_files=str(tmp_path / "cell_truth.tif"), **given)
    (mask,) = sandbox.by_id(run.masks).values()
    assert (mrcfile.read(mask.getFileName()) == truth).mean() > 0.95
    assert "mean Hausdorff distance" in run.summary()[1]
    radii = run.overlay(mask.getTsId())[2].radii
    assert np.allclose(np.pi * radii**2, 800, rtol=0.15)
