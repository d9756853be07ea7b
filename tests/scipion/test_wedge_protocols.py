"""Filling the wedge and correcting the CTF, in a real project."""

import mrcfile
import pytest
from sandbox import by_id, launch, new, wait_until
from tomo.objects import CTFTomo, CTFTomoSeries, SetOfCTFTomoSeries
from tomo.protocols import ProtImportTomograms

from emrestore_plugin.protocols import ProtEmrestoreCryocarePredict as Denoise
from emrestore_plugin.protocols import ProtEmrestoreDewedgePredict as Predict
from emrestore_plugin.protocols import ProtEmrestoreDewedgeTrain as Train
from emrestore_plugin.viewers import EmrestoreDenoisedViewer
from emrestore_plugin.viewers.training import TrainingPlot


@pytest.fixture
def ctfs(project):
    """A series for TS_1 whose median is 3 µm, and one for TS_3 with no estimate."""
    holder = project.newProtocol(ProtImportTomograms)
    project.saveProtocol(holder)
    holder.makeWorkingDir()
    both = SetOfCTFTomoSeries.create(holder._getPath())
    for ts_id, defoci in (("TS_1", (20000, 30000, 80000, -999)), ("TS_3", (-999,))):
        series = CTFTomoSeries(tsId=ts_id)
        both.append(series)
        for index, defocus in enumerate(defoci, start=1):
            series.append(CTFTomo(index, defocusU=defocus + 500, defocusV=defocus - 500))
        series.write(properties=False)
        both.update(series)
    both.write()
    holder._defineOutputs(ctfs=both)
    holder.setStatus("finished")
    project._storeProtocol(holder)
    return holder, "ctfs"


@pytest.mark.long
def test_a_stream_is_filled_by_its_own_range_and_defocus(project, imported, trained, source, ctfs):
    good, bad = (by_id(imported.tomograms)[ts_id] for ts_id in ("TS_1", "TS_3"))
    stream = source([good], is_open=True)
    stream[0].tomograms.setAcquisition(good.getAcquisition())
    stream[0].add([], is_open=True)
    inputs = {"tomograms": stream, "ctf_series": ctfs}
    settings = {"start_model": (trained, "model"), "first_tomograms": 1, "steps": 3, "patch": 16}
    training = launch(project, new(project, Train, **inputs, **settings))
    assert "wedge outside -60° to 60°, and corrects the CTF" in training.summary()[1]
    assert "corrects the CTF" in str(training.model)
    assert "infers the wedge" in TrainingPlot(training).figure._suptitle.get_text()
    model = {"model": (training, "model")}
    assert "Give CTF series" in new(project, Predict, tomograms=stream, **model).validate()[0]
    assert '"dewedge predict"' in new(project, Denoise, **inputs, **model).validate()[0]

    run = new(project, Predict, **inputs, **model)
    project.launchProtocol(run)
    wait_until(project, run, lambda: run.hasAttribute("dewedged_tomograms"))
    stream[0].add([bad], is_open=False)
    wait_until(project, run, run.isFinished)
    (result,), figures = by_id(run.dewedged_tomograms).values(), run.records()["TS_1"].figures
    assert (figures["ctf"]["defocus_um"], figures["ctf"]["amplitude_contrast"]) == (3, 0.1)
    assert (result.ctfCorrected(), result.hasHalfMaps()) == (True, False)
    with mrcfile.open(result.getFileName()) as file:
        assert "wedge inferred" in file.get_labels()[-1]
    assert "no defocus for TS_3" in run.failures()["TS_3"]
    assert "wedge is inferred" in run.summary()[1]
    assert "doi.org" in run.methods()[0]
    viewer = EmrestoreDenoisedViewer(project=project, protocol=run)
    viewer.setProtocol(run)
    (view,) = viewer._getVisualizeDict()["report"]("report")
    assert view.figure.axes[0].images[0].get_array().shape[0] > 1000


def test_the_form_names_a_missing_range_and_the_wrong_model(project, imported, trained, source):
    tomogram = by_id(imported.tomograms)["TS_1"]
    tomogram.getAcquisition().setAngleMin(None)
    lacking = source([tomogram])
    assert "has no tilt range" in new(project, Train, tomograms=lacking).validate()[0]
    assert not new(project, Train, tomograms=lacking, tilt_min_deg=-60, tilt_max_deg=60).validate()
    inputs = {"tomograms": (imported, "tomograms"), "model": (trained, "model")}
    assert '"cryoCARE predict"' in new(project, Predict, **inputs).validate()[0]
    assert not new(project, Denoise, defocus_um=3, **inputs).validate()
