import os
import subprocess

import mrcfile
import numpy as np
import pytest
import sandbox
import tifffile
from pwem import Domain
from pyworkflow.viewer import DESKTOP_TKINTER
from sandbox import launch_new

from emrestore_plugin import Plugin, protocols, viewers
from emrestore_plugin.protocols.deconvolve import FROM_FILE, NO_BLUR, SIGMA

Deconvolve, Estimate = protocols.ProtEmrestoreDeconvolve, protocols.ProtEmrestoreEstimatePsf
SCENES = """
import sys, emrestore
common = {"output": sys.argv[1], "cross": True}
emrestore.simulate(name="a", size=(256, 256), sigma=3, pixel_size_nm=2, scans=2, **common)
emrestore.simulate(name="b", size=(128, 128), sigma=1.5, pixel_size_nm=4, **common)
"""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crosses")
    subprocess.run([sandbox.ENGINE, "-c", SCENES, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def scans(shared_project, scenes):
    """A stack of two scans at 2 nm, and a micrograph by the same beam at 4 nm."""
    kind = protocols.ProtEmrestoreImportSem
    return launch_new(shared_project, kind, filesPath=str(scenes / "*_scan.tif"))


@pytest.fixture(scope="module")
def measured(shared_project, scans):
    return launch_new(shared_project, Estimate, images=(scans, "stacks"))


@pytest.mark.long
def test_the_psf_is_measured_and_shown(project, measured):
    assert measured.psf._sigma_nm.get() == pytest.approx(6, rel=0.03)
    assert "SEM PSF (sigma" in str(measured.psf)
    assert "Gaussian sigma" in measured.summary()[0]
    assert "2 scan(s)" in measured.methods()[0]
    for shown in (measured, measured.psf):
        assert Domain.findViewers(shown, DESKTOP_TKINTER)[0] is viewers.EmrestorePsfViewer
    fits, report = viewers.EmrestorePsfViewer(project=project)._visualize(measured)
    assert "Line-spread function" in [axes.get_title() for axes in fits.figure.axes]
    assert report.figure.axes[0].images


@pytest.mark.long
def test_micrographs_are_deconvolved_with_the_rescaled_psf(project, scenes, scans, measured):
    run = launch_new(project, Deconvolve, images=(scans, "micrographs"), psf=(measured, "psf"))
    ((before, after),) = run.beforeAndAfter().values()
    truth = tifffile.imread(scenes / "b_truth.tif")
    assert np.std(mrcfile.read(after) - truth) < 0.7 * np.std(mrcfile.read(before) - truth)
    assert run.restored_images.getSamplingRate() == pytest.approx(40)
    assert "The PSF was rescaled from 2 to 4 nm a pixel." in run.summary()
    assert "NLMS-SCD" in run.methods()[0]
    assert Domain.findViewers(run, DESKTOP_TKINTER)[0] is viewers.EmrestoreImagesViewer


@pytest.mark.long
def test_a_stack_is_denoised(project, scans):
    run = launch_new(project, Deconvolve, images=(scans, "stacks"), blur_from=NO_BLUR)
    stack = run.restored_images.getFirstItem()
    assert (stack.getTsId(), stack.getDim()) == ("a_scan", (256, 256, 2))
    assert np.diff(mrcfile.read(stack.getFileName()), axis=1).std() < 4


@pytest.mark.long
def test_the_form_names_what_is_missing(project, scans, measured):
    def problems(**values):
        return sandbox.new(project, Deconvolve, images=(scans, "stacks"), **values).validate()

    assert problems(blur_from=SIGMA) == ['Give a "Sigma (pixels)".']
    assert "must be odd" in problems(blur_from=SIGMA, sigma=1, patch=4)[0]
    assert "cannot be read" in problems(blur_from=FROM_FILE, psf_file="absent.json")[0]
    assert problems(blur_from=FROM_FILE, psf_file=measured.psf.getFileName()) == []


def test_the_template_is_a_connected_workflow(project):
    (template,) = [t for t in Plugin().getTemplates() if t.name == "deconvolve_sem"]
    template.replaceEnvVariables()
    template.parseContent()
    for alias, value in {"target": "/t", "images": "/i", "gpu": "false"}.items():
        template.setParamValue(alias, value)
    path = template.createTemplateFile()
    target, estimate, images, deconvolve = project.loadProtocols(path).values()
    os.remove(path)
    assert (target.filesPath.get(), images.filesPath.get()) == ("/t", "/i")
    links = (estimate.images, target), (deconvolve.images, images), (deconvolve.psf, estimate)
    for pointer, source in links:
        assert pointer.getObjValue() is source
        assert pointer.getExtended() in source._possibleOutputs
