import os
import shutil
import tempfile
from pathlib import Path

import pytest
import sandbox

# pyworkflow reads its settings on import, so this must come first.
HOME = Path(tempfile.mkdtemp(prefix="emrestore-scipion-"))
os.environ.update(sandbox.environment(HOME), MPLBACKEND="Agg")

from pwem import Domain  # noqa: E402
from pyworkflow.project import Manager  # noqa: E402

from emrestore_plugin import protocols  # noqa: E402

Domain.getProtocols()
NAMES = ("TS_1", "seven_even, 5% 'b'", "TS_3")


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def halves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "a b, \"c\" 'd' 50%"
    sandbox.simulate(folder, NAMES)
    return folder


@pytest.fixture(scope="session")
def shared_project():
    return Manager().createProject("tests")


@pytest.fixture
def project(shared_project, monkeypatch):
    monkeypatch.chdir(shared_project.path)
    return shared_project


@pytest.fixture(scope="session")
def imported(shared_project, halves):
    files = {"even_files": str(halves), "odd_files": str(halves), "tilt_axis_deg": 85.3}
    return sandbox.launch_new(shared_project, protocols.ProtEmrestoreImportHalves, **files)


@pytest.fixture(scope="session")
def trained(shared_project, imported):
    settings = {"tomograms": (imported, "tomograms"), "steps": 60, "patch": 24}
    return sandbox.launch_new(shared_project, protocols.ProtEmrestoreCryocareTrain, **settings)


@pytest.fixture(scope="session")
def denoised(shared_project, imported, trained):
    inputs = {"tomograms": (imported, "tomograms"), "model": (trained, "model")}
    kind = protocols.ProtEmrestoreCryocarePredict
    return sandbox.launch_new(shared_project, kind, numberOfThreads=3, **inputs)


@pytest.fixture(scope="session")
def projects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eTomo projects")
    script = "import sys, pathlib, tilt_scenes as t\n"
    script += "t.write_project(pathlib.Path(sys.argv[1]), 'EXCLUDELIST 1,14', noise=2, halves=True)"
    sandbox.in_engine(script, folder / "one")
    return folder


@pytest.fixture(scope="session")
def etomo(shared_project, projects):
    return sandbox.launch_new(
        shared_project, protocols.ProtEmrestoreImportEtomo, projects=str(projects)
    )


@pytest.fixture
def source(project, imported):
    """Make a set that a test fills by hand, as another plugin's run would."""
    from tomo.objects import SetOfTomograms
    from tomo.protocols import ProtImportTomograms

    def source(items, is_open=False):
        holder = project.newProtocol(ProtImportTomograms)
        project.saveProtocol(holder)
        holder.makeWorkingDir()
        tomograms = SetOfTomograms.create(holder._getPath())
        tomograms.setSamplingRate(10.0)
        holder.add = lambda items, is_open: _add(holder, tomograms, items, is_open)
        holder.add(items, is_open)
        holder.setStatus("running" if is_open else "finished")
        project._storeProtocol(holder)
        return holder, "tomograms"

    return source


def _add(holder, tomograms, items, is_open):
    if tomograms.getSize():
        tomograms.enableAppend()
    for item in items:
        item = item.clone()
        item.cleanObjId()
        tomograms.append(item)
    tomograms.setStreamState(tomograms.STREAM_OPEN if is_open else tomograms.STREAM_CLOSED)
    tomograms.write()
    holder._updateOutputSet("tomograms", tomograms, tomograms.getStreamState())
