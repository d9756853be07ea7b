"""Noise2Void, CARE and their prediction, as real runs."""

import json
import os
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import sandbox
import tifffile
from pwem import Domain
from pyworkflow.viewer import DESKTOP_TKINTER
from sandbox import launch, new
from scipy import ndimage
from tomo.objects import SetOfTiltSeries, TiltImage, TiltSeries, TomoAcquisition
from tomo.protocols import ProtImportTs

from emrestore_plugin import Plugin, protocols, viewers
from emrestore_plugin.protocols import ProtEmrestoreCareTrain as Care
from emrestore_plugin.protocols import ProtEmrestoreImagePredict as Predict
from emrestore_plugin.protocols import ProtEmrestoreNoise2voidTrain as Noise2Void
from emrestore_plugin.protocols.care_train import NEIGHBOURS, OWN_HALVES, TWO_SETS
from emrestore_plugin.viewers.training import TrainingPlot

pytestmark = pytest.mark.long
RNG = np.random.default_rng(0)
CLEAN = 120 + 300 * ndimage.gaussian_filter(RNG.normal(size=(2, 128, 128)), (0, 3, 3))
BRIEFLY = {"steps": 2, "patch": 32, "batch": 2}


def noisy(clean, sd=20):
    return np.float32(clean + RNG.normal(0, sd, clean.shape))


@pytest.fixture(scope="module")
def scans(shared_project, tmp_path_factory):
    """Fast scans as `micrographs`, and two slow scans of the first field as `micrographs_2`."""
    folder = tmp_path_factory.mktemp("scans")
    files = {f"cell {n}, fast": (noisy(CLEAN[n]), 4) for n in (0, 1)}
    # A pixel size that differs a little gives the slow scans a set of their own.
    files.update({f"cell 0, slow {n}": (noisy(CLEAN[0], 3), 4.03) for n in (1, 2)})
    for name, (values, size) in files.items():
        tags = {"resolution": (1 / size,) * 2, "metadata": {"unit": "nm"}}
        tifffile.imwrite(folder / f"{name}.tif", values, imagej=True, **tags)
    os.chdir(shared_project.path)
    kind = protocols.ProtEmrestoreImportSem
    return launch(shared_project, new(shared_project, kind, filesPath=str(folder)))


@pytest.fixture(scope="module")
def care(shared_project, scans):
    sets = {"images": (scans, "micrographs"), "partners": (scans, "micrographs_2")}
    return launch(shared_project, new(shared_project, Care, steps=50, patch=32, **sets))


@pytest.fixture
def series(project, tmp_path):
    """A tilt series with halves, stored out of the order of its angles."""
    halves = {half: noisy(np.stack([CLEAN[0]] * 3)) for half in ("odd", "even")}
    for name, values in {**halves, "full": sum(halves.values())}.items():
        mrcfile.write(tmp_path / f"{name}.mrc", values)
    holder = project.newProtocol(ProtImportTs)
    project.saveProtocol(holder)
    holder.makeWorkingDir()
    output, one = SetOfTiltSeries.create(holder._getPath()), TiltSeries(tsId="TS")
    output.setSamplingRate(40.0)
    output.setAcquisition(TomoAcquisition(magnification=1.0))
    output.append(one)
    for index, angle in enumerate((0.0, 3.0, -3.0), start=1):
        view = TiltImage(location=(index, str(tmp_path / "full.mrc")), tsId="TS", tiltAngle=angle)
        view.setOddEven([str(tmp_path / f"{half}.mrc") for half in halves])
        one.append(view)
    output.update(one)
    output.write()
    holder._defineOutputs(series=output)
    holder.setStatus("finished")
    project._storeProtocol(holder)
    return holder, "series"


def job(protocol):
    return json.loads(Path(protocol._getExtraPath("jobs/train.json")).read_text())["options"]


def test_care_trains_on_repeated_slow_scans_and_restores_another_field(project, scans, care):
    assert (len(job(care)["input"]), len(job(care)["target"])) == (1, 2)
    assert "CARE, default preset, 40.00 Å/px, 2D" in str(care.model)
    inputs = {"images": (scans, "micrographs"), "model": (care, "model")}
    run = launch(project, new(project, Predict, **inputs))
    before, after = map(mrcfile.read, run.beforeAndAfter()["cell 1, fast"])
    assert np.var(after - CLEAN[1]) < np.var(before - CLEAN[1]) / 3
    assert (run.denoised.getSize(), run.denoised.getSamplingRate()) == (2, 40)
    assert "2 item(s)" in run.summary()[0]
    assert "a CARE model" in run.methods()[0]
    assert "50 steps" in care.methods()[0]
    assert Domain.findViewers(care, DESKTOP_TKINTER)[0] is viewers.EmrestoreTrainingViewer
    assert len(TrainingPlot(care).panels[1].lines) == 2


def test_noise2void_on_a_tilt_series_gives_a_tilt_series(project, series):
    trained = launch(project, new(project, Noise2Void, images=series, preset=1, **BRIEFLY))
    assert "Noise2Void, paper preset" in str(trained.model)
    assert "plain Noise2Void (ups)" in trained.summary()[1]
    run = launch(project, new(project, Predict, images=series, model=(trained, "model")))
    views = [view.clone() for view in run.denoised.getFirstItem().iterItems()]
    assert [(view.getIndex(), view.getTiltAngle()) for view in views] == [(1, 0), (2, 3), (3, -3)]
    assert mrcfile.read(views[0].getFileName()).shape == (3, 128, 128)
    assert "Reconstruct from the raw" in run.summary()[-1]


def test_noise2void_on_tomograms_trains_in_3d_and_suits_only_volumes(project, imported, scans):
    volumes = {"images": (imported, "tomograms")}
    trained = launch(project, new(project, Noise2Void, first_images=1, **volumes, **BRIEFLY))
    assert "half tomograms instead" in str(trained.summary())
    model = {"model": (trained, "model")}
    assert new(project, Predict, **volumes, **model).validate() == []
    assert "in 3D" in new(project, Predict, images=(scans, "micrographs"), **model).validate()[0]
    halves = new(
        project, protocols.ProtEmrestoreCryocarePredict, tomograms=volumes["images"], **model
    )
    assert "denoise images" in halves.validate()[0]


@pytest.mark.parametrize(
    ("way", "name"), [(OWN_HALVES, "image pairs"), (NEIGHBOURS, "neighbouring")]
)
def test_cryocare_trains_on_the_projections_of_a_tilt_series(project, series, way, name):
    trained = launch(project, new(project, Care, learn_from=way, images=series, **BRIEFLY))
    assert name in str(trained.model)
    if way == NEIGHBOURS:
        assert Path(job(trained)["input"][0]).with_suffix(".tlt").read_text() == "0.0\n3.0\n-3.0\n"


def test_forms_refuse_what_cannot_work(project, scans, trained):
    fast, slow = (scans, "micrographs"), (scans, "micrographs_2")
    for kind, values, message in (
        (Care, {"images": fast, "partners": fast}, "the same set"),
        (Care, {"images": fast, "partners": slow, "learn_from": TWO_SETS}, "name of none"),
        (Care, {"images": fast, "learn_from": NEIGHBOURS}, "needs a set of tilt series"),
        (Noise2Void, {"images": fast, "blind_radius": 9}, '"Blind radius (pixels)" must be'),
        (Predict, {"images": fast, "model": (trained, "model")}, "cryoCARE predict"),
    ):
        assert message in new(project, kind, **values).validate()[0]


@pytest.mark.parametrize(("given", "size"), [("", None), ("2.5", 2.5)])
def test_the_sem_template_loads_as_a_connected_workflow(project, given, size):
    (template,) = [t for t in Plugin().getTemplates() if t.name == "denoise_sem"]
    template.replaceEnvVariables()
    template.parseContent()
    for alias, value in {"images": str(sandbox.ROOT), "pixel": given, "gpu": "false"}.items():
        template.setParamValue(alias, value)
    path = template.createTemplateFile()
    first, middle, last = project.loadProtocols(path).values()
    os.remove(path)
    assert first.pixel_size_nm.get() == size
    assert last.images.getObjValue() is middle.images.getObjValue() is first
    assert last.images.getExtended() in first._possibleOutputs
    assert last.model.getObjValue() is middle
