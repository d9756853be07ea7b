import mrcfile
import numpy as np
import pytest
import sandbox
import tifffile
from sandbox import launch_new

from emrestore.bindings.mrc.volume import MrcVolume
from emrestore_plugin import protocols
from emrestore_plugin.protocols.base import Work
from emrestore_plugin.protocols.images_input import RestoresImages
from emrestore_plugin.viewers import EmrestoreImagesViewer, EmrestoreScoreViewer
from emrestore_plugin.viewers.slices import BeforeAndAfter

CLEAN = np.random.default_rng(0).integers(20, 200, (8, 48, 64)).astype(np.uint8)


def save(path, values, size_nm):
    path.parent.mkdir(exist_ok=True)
    tags = {"resolution": (1 / size_nm,) * 2, "metadata": {"unit": "nm"}}
    tifffile.imwrite(path, values, imagej=True, **tags)


@pytest.fixture(scope="module")
def sem(shared_project, tmp_path_factory):
    """Two scans at 4 nm, a stack, and their references, which claim 5 nm and so get a set."""
    folder = tmp_path_factory.mktemp("sem") / "a, b"
    for index, name in enumerate(("cell 2", "cell 10")):
        save(folder / f"{name} fast.tif", CLEAN[index] + 10**index, 4)
        save(folder / f"{name} slow.tif", CLEAN[index], 5)
    save(folder / "block.tif", CLEAN, 4)
    kind = protocols.ProtEmrestoreImportSem
    return launch_new(shared_project, kind, filesPath=str(folder), data_bar_rows=8)


@pytest.fixture(scope="module")
def scored(shared_project, sem):
    sets = {"images": (sem, "micrographs"), "reference": (sem, "micrographs_2")}
    return launch_new(shared_project, protocols.ProtEmrestoreScore, **sets)


def viewer_of(kind, project, protocol):
    viewer = kind(project=project, protocol=protocol)
    viewer.setProtocol(protocol)
    return viewer


@pytest.mark.long
def test_import_gives_a_set_for_each_kind_and_pixel_size(project, sem):
    assert [item.getMicName() for item in sem.micrographs] == ["cell 2 fast", "cell 10 fast"]
    sets = sem.micrographs, sem.micrographs_2, sem.stacks
    assert [one.getSamplingRate() for one in sets] == [40, 50, 40]
    assert sem.micrographs.getDim() == (64, 48, 1)
    stack = sem.stacks.getFirstItem()
    assert (stack.getTsId(), stack.getDim()) == ("block", (64, 48, 8))
    assert np.array_equal(mrcfile.read(stack.getFileName()), CLEAN)
    assert "micrographs_2: 2 at 5 nm a pixel." in sem.summary()


def test_import_names_a_folder_without_images(project, tmp_path):
    protocol = sandbox.new(project, protocols.ProtEmrestoreImportSem, filesPath=str(tmp_path))
    assert "holds no MRC, TIFF or PNG file" in protocol.validate()[0]


@pytest.mark.long
def test_scores_are_columns_and_are_shown(project, scored):
    psnr = {item.getMicName(): item._emrestore_psnr_db.get() for item in scored.scored}
    assert psnr == pytest.approx({"cell 2 fast": 48.13, "cell 10 fast": 28.13}, abs=0.01)
    assert scored.records()["cell 2 fast"].figures["shape"] == [1, 40, 64]
    assert "Mean PSNR 38.13 dB" in scored.summary()[1]
    viewer = viewer_of(EmrestoreScoreViewer, project, scored)
    assert [row[:2] for row in viewer.rows()][1] == ["cell 10 fast", "28.13 dB"]
    (plot,) = viewer._getVisualizeDict()["curve"]("curve")
    assert min(plot.figure.axes[0].lines[0].get_ydata()) > 0.999
    (view,) = viewer._getVisualizeDict()["sides"]("sides")
    assert np.array_equal(view.images[1].get_array(), CLEAN[0])
    assert np.ptp(view.images[2].get_array()) == 0


@pytest.mark.long
def test_the_image_viewer_shows_a_result_beside_its_input(project, sem, monkeypatch):
    protocol = sandbox.new(project, protocols.ProtEmrestoreScore, images=(sem, "micrographs"))
    results = [item.getFileName() for item in sem.micrographs_2]
    project.saveProtocol(protocol)
    protocol.makeWorkingDir()
    protocol.scored = protocol._new_set("scored")
    for item, path in zip(sem.micrographs, results):
        protocol.scored.append(protocol._restored(Work(source=item), path))
    protocol.scored.write()
    files = RestoresImages.beforeAndAfter(protocol)
    monkeypatch.setattr(protocol, "beforeAndAfter", lambda: files, raising=False)
    viewer = viewer_of(EmrestoreImagesViewer, project, protocol)
    (view,) = viewer._getVisualizeDict()["sides"]("sides")
    assert np.array_equal([image.get_array() for image in view.images], [CLEAN[0] + 1, CLEAN[0]])
    assert view.panels[0].get_ylim() == (47.5, -0.5)
    assert not view.position.ax.get_visible()


def test_a_large_image_is_thinned_until_it_is_zoomed(tmp_path):
    with mrcfile.new_mmap(tmp_path / "large.mrc", (9000, 9000), mrc_mode=1) as file:
        file.data[4000:4010, 4000:4010] = np.arange(100).reshape(10, 10)
    view = BeforeAndAfter("large", *[tmp_path / "large.mrc"] * 2)
    assert view.images[0].get_array().shape == (1800, 1800)
    view.panels[1].set(xlim=(4000, 4009), ylim=(4000, 4009))
    zoomed = MrcVolume(tmp_path / "large.mrc")[0:1, 4000:4010, 4000:4010][0]
    assert np.array_equal(view.images[0].get_array(), zoomed)


def test_a_tiff_micrograph_is_shown(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", CLEAN[0])
    view = BeforeAndAfter("a", *[tmp_path / "a.tif"] * 2)
    assert np.array_equal(view.images[1].get_array(), CLEAN[0])
