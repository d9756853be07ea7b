import mrcfile
import numpy as np
import pytest
import sandbox
from pwem import Domain
from pwem.protocols import ProtImportMicrographs
from pyworkflow.viewer import DESKTOP_TKINTER
from sandbox import launch_new

from emrestore_plugin import protocols, viewers
from emrestore_plugin.viewers.spectra import SliceAndSpectrum
from emrestore_plugin.viewers.training import TrainingPlot

pytestmark = pytest.mark.long


def test_tilt_series_become_tomograms_that_overlay_back_projection(project, etomo):
    series = {"tilt_series": (etomo, "tilt_series")}
    trained = launch_new(project, protocols.ProtEmrestoreFitTrain, **series, steps=10, patch=24)
    assert "19 views of slabs" in trained.summary()[0]
    assert "FIT: TRec" in str(trained.model)
    assert TrainingPlot(trained).panels[0].lines
    given = {**series, "model": (trained, "model"), "thickness": 40}
    run = launch_new(project, protocols.ProtEmrestoreFitReconstruct, **given)
    ours, plain = (sandbox.by_id(one.tomograms)["TS"] for one in (run, etomo))
    assert (ours.getShiftsFromOrigin(), ours.getDim()) == (
        plain.getShiftsFromOrigin(),
        (64, 80, 40),
    )
    # The darkest blob is in the same place.
    assert mrcfile.read(ours.getFileName()).ravel()[mrcfile.read(plain.getFileName()).argmin()] < 0
    assert "inferred" in " ".join(run.summary())
    assert Domain.findViewers(run, DESKTOP_TKINTER)[0] is viewers.EmrestoreSpectrumViewer
    view = SliceAndSpectrum("TS", run.results()["TS"], axis=1)
    view.position.set_val(20)
    shown, spectrum = (panel.images[0].get_array() for panel in view.panels)
    assert np.array_equal(shown, mrcfile.read(ours.getFileName())[:, 20])
    assert spectrum[18:23, 30:35].mean() > spectrum[:4].mean() + 1


def test_micrographs_are_enlarged_with_a_finer_sampling_rate(project, tmp_path):
    waves = np.sin(np.add.outer(np.arange(30), np.arange(40)) / 3).astype(np.float32)
    mrcfile.write(tmp_path / "a.mrc", waves)
    files = {"filesPath": str(tmp_path), "filesPattern": "*.mrc", "samplingRate": 6}
    images = {"images": (launch_new(project, ProtImportMicrographs, **files), "outputMicrographs")}
    kind = protocols.ProtEmrestoreFitTrain
    assert "References" in sandbox.new(project, kind, super_resolution=True).validate()[0]
    model = {
        "model": (launch_new(project, kind, **images, super_resolution=True, steps=2), "model")
    }
    wrong = sandbox.new(project, protocols.ProtEmrestoreImagePredict, **images, **model)
    assert "FIT super-resolution" in wrong.validate()[0]
    settings = {"factor": 2, "allow_other_voxel_size": True}
    run = launch_new(project, protocols.ProtEmrestoreFitUpsample, **images, **model, **settings)
    assert (run.upsampled.getSamplingRate(), run.upsampled.getDim()) == (3, (80, 60, 1))
    assert run.upsampled.getFirstItem().getSamplingRate() == 3
    (path,) = run.results().values()
    assert np.abs(mrcfile.read(path).reshape(30, 2, 40, 2).mean((1, 3)) - waves).mean() < 0.05
