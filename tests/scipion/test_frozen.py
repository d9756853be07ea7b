"""What projects of 0.1.0 store still opens."""

import shutil

import frozen
import mrcfile
import numpy as np
import pytest
import sandbox
from pyworkflow.project import Manager

from emrestore_plugin import objects, protocols


def test_no_name_is_lost_and_every_name_is_frozen():
    stored, current = frozen.stored_names(), frozen.current_names()
    assert not stored - current, "Projects and scripts use these names."
    assert not current - stored, "Run make generated."


@pytest.fixture
def old(monkeypatch):
    manager = Manager()
    shutil.unpack_archive(str(frozen.PROJECT), manager.PROJECTS)
    monkeypatch.chdir(manager.getProjectPath("frozen"))
    project = manager.loadProject("frozen")
    yield project
    project.closeMapper()
    shutil.rmtree(project.path)


def test_an_old_project_shows_its_runs(old):
    runs = old.getRuns()
    assert len(runs) == 5
    for run in runs:
        assert type(run).__name__ in protocols.__all__
        assert run.isFinished()
        assert run.summary()
        assert "ERROR" not in str(run.summary() + run.methods())
    _, imported, denoised, _, measured = runs
    assert isinstance(imported.model, objects.EmrestoreModel)
    assert "cryoCARE, default preset" in str(imported.model)
    assert denoised.allow_other_voxel_size.get()
    assert all(path.is_file() for path in denoised.volumes("TS_1"))
    assert measured.psf._sigma_nm.get() == pytest.approx(6, rel=0.1)


@pytest.mark.long
def test_a_copy_of_an_old_run_gives_its_result(old):
    earlier = old.getRuns()[2]
    again = sandbox.launch(old, old.copyProtocol(earlier))
    before, after = (mrcfile.read(run.volumes("TS_1")[2]) for run in (earlier, again))
    assert np.abs(after - before).max() < 1e-3 * before.std()
