import os
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import sandbox
from sandbox import launch_new
from tomo.objects import SetOfTiltSeries
from tomo.protocols import ProtImportTs

from emrestore.bindings.imod.project import read_project
from emrestore.bindings.mrc.header import read_header
from emrestore_plugin import Plugin, protocols
from emrestore_plugin.conversion import append, read_set

pytestmark = pytest.mark.long


def volumes(run):
    (tomogram,) = sandbox.by_id(run.tomograms).values()
    paths = [tomogram.getFileName(), *tomogram.getHalfMaps(asList=True)]
    return tomogram, np.array([mrcfile.read(path) for path in paths])


def offered(project, series, sampling_rate=5.0):
    """Make a set of one series, as another plugin's run would."""
    holder = project.newProtocol(ProtImportTs)
    project.saveProtocol(holder)
    holder.makeWorkingDir()
    output = SetOfTiltSeries.create(holder._getPath())
    output.setSamplingRate(sampling_rate)
    series.series.setSamplingRate(sampling_rate)
    append(output, series)
    output.write()
    holder._defineOutputs(series=output)
    holder.setStatus("finished")
    project._storeProtocol(holder)
    return holder, "series"


def test_a_project_comes_in_with_its_alignment_exclusions_and_halves(project, etomo, projects):
    series = read_set(etomo.tilt_series).items["TS"]
    assert [view.getIndex() for view in series.views if not view.isEnabled()] == [1, 14]
    assert (etomo.tilt_series.hasOddEven(), etomo.tilt_series.getAnglesCount()) == (True, 21)
    assert series.series.getAcquisition().getTiltAxisAngle() == pytest.approx(85, abs=0.01)
    matrix = series.views[2].getTransform().getMatrix()
    assert np.allclose(
        [*matrix[:2, :2].ravel(), *matrix[:2, 2]], np.loadtxt(projects / "one/TS.xf")[2]
    )
    tomogram, (full, odd, even) = volumes(etomo)
    assert (etomo.tomograms.getSamplingRate(), tomogram.getDim()) == (5, (64, 80, 40))
    assert tomogram.getShiftsFromOrigin() == pytest.approx((-160, -200, -100))
    assert tomogram.getAcquisition().getAngleMin() == -54
    assert np.allclose(even + odd, full, atol=1e-2)
    assert "1 with halves from frames" in " ".join(etomo.summary())
    again = sandbox.launch(project, etomo)
    assert (again.tilt_series.getSize(), again.tomograms.getSize()) == (1, 1)


def test_another_series_lends_its_alignment_and_exclusions(project, etomo, tmp_path):
    bare, binned = (read_set(etomo.tilt_series).items["TS"] for _ in range(2))
    for view in bare.views:
        view.setTransform(None)
        view.setEnabled(True)
        view.setTiltAngle(3 - view.getTiltAngle())
        # One file a view, as some motion correctors leave them.
        path = tmp_path / f"{view.getIndex()}.mrc"
        mrcfile.write(path, mrcfile.read(view.getFileName())[view.getIndex() - 1])
        view.setLocation(1, str(path))
    for view in binned.views:
        view.getTransform().getMatrix()[:2, 2] /= 4
        view.setAcquisitionOrder(22 - view.getAcquisitionOrder())
    del binned.views[0]
    kind, given = protocols.ProtEmrestoreHalfTomograms, offered(project, bare)
    problems = sandbox.new(project, kind, tilt_series=given, thickness=40).validate()
    assert "TS has no alignment" in problems[0]
    assert '"Thickness (px)"' in sandbox.new(project, kind, tilt_series=given).validate()[0]
    lent = offered(project, binned, 20.0)
    run = launch_new(project, kind, tilt_series=given, alignment_from=lent, thickness=40)
    assert np.allclose(volumes(run)[1], volumes(etomo)[1], atol=0.02)
    for path in tmp_path.glob("*.mrc"):
        mrcfile.write(path, mrcfile.read(path)[::-1].copy(), overwrite=True)
    assert "same orientation" in sandbox.launch(project, run, finishes=False).failures()["TS"]


def test_an_exported_project_has_the_series_geometry(project, etomo, projects):
    inputs = {"tilt_series": (etomo, "tilt_series"), "tomograms": (etomo, "tomograms")}
    run = launch_new(project, protocols.ProtEmrestoreExportImod, **inputs)
    place = run._folder() / "TS"
    ours, theirs = read_project(place / "tilt.com"), read_project(projects / "one/tilt.com")
    assert (ours.used, ours.reconstruction.thickness) == (theirs.used, 40)
    assert np.allclose(*(one.alignment.transforms[one.used] for one in (ours, theirs)))
    assert np.array_equal(*(mrcfile.read(one.halves[0][0].path) for one in (ours, theirs)))
    own = read_header(Path(volumes(etomo)[0].getFileName()))
    assert read_header(place / "TS_denoised.mrc").imod_origin == own.imod_origin
    assert "1 project(s)" in run.summary()[0]


def test_the_template_goes_from_movies_to_a_denoised_tomogram(project, tmp_path):
    script = (
        "import sys, emrestore\n"
        "movies, rest = sys.argv[1:]\n"
        "emrestore.simulate(movies, name='TS', movies=4, shape=(32, 96, 96), tilts=21, snr=1)\n"
        "emrestore.halves(f'{movies}/TS.mdoc', rest)\n"
        "emrestore.export(f'{rest}/TS.mrc', f'{rest}/project', thickness=32)\n"
    )
    sandbox.in_engine(script, tmp_path / "movies", tmp_path / "etomo")
    (template,) = [t for t in Plugin().getTemplates() if t.name == "movies_to_denoised"]
    template.replaceEnvVariables()
    template.parseContent()
    values = {"movies": tmp_path / "movies", "projects": tmp_path / "etomo", "gpu": "false"}
    for alias, value in {**values, "thickness": 32, "binning": 1}.items():
        template.setParamValue(alias, str(value))
    path = template.createTemplateFile()
    runs = list(project.loadProtocols(path).values())
    os.remove(path)
    runs[4].steps.set(100)
    for run in runs:
        sandbox.launch(project, run)
    (result,) = sandbox.by_id(runs[-1].denoised_tomograms).values()
    truth = mrcfile.read(tmp_path / "movies/TS_truth.mrc")[:, 8:-8, 20:-20].ravel()
    before, after = (
        np.corrcoef(volume[:, 8:-8, 20:-20].ravel(), truth)[0, 1]
        for volume in (volumes(runs[3])[1][0], mrcfile.read(result.getFileName()))
    )
    assert after > before + 0.05 > 0.5
