import os
import time
import tracemalloc

import mrcfile
import numpy as np

from emrestore_plugin.viewers import EmrestoreDenoisedViewer
from emrestore_plugin.viewers.slices import BeforeAndAfter
from emrestore_plugin.viewers.training import TrainingPlot


def viewer_of(project, protocol):
    viewer = EmrestoreDenoisedViewer(project=project, protocol=protocol)
    viewer.setProtocol(protocol)
    return viewer


def test_slices_follow_the_controls_and_share_their_contrast(project, denoised):
    (view,) = viewer_of(project, denoised)._getVisualizeDict()["slices"]("slices")
    even, odd, result = map(mrcfile.read, denoised.volumes("TS_1"))
    assert np.array_equal(view.images[1].get_array(), result[16])
    view.plane.set_active(1)
    view.position.set_val(60)
    assert np.array_equal(view.images[0].get_array(), (even + odd)[:, 60] / 2)
    assert np.array_equal(view.images[1].get_array(), result[:, 60])
    assert view.images[0].get_clim() == view.images[1].get_clim()


def test_a_4_gb_tomogram_is_read_a_slice_at_a_time(tmp_path):
    mrcfile.new_mmap(tmp_path / "large.mrc", (1024, 1024, 1024), mrc_mode=2).close()
    tracemalloc.start()
    view = BeforeAndAfter("large", *[tmp_path / "large.mrc"] * 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert view.images[1].get_array().shape == (1024, 1024)
    assert peak < 2e8


def test_the_table_and_the_shell_plot_show_the_records(project, denoised):
    viewer, snr = viewer_of(project, denoised), denoised.records()["TS_1"].figures["snr"]
    assert viewer.rows()[0][:2] == ["TS_1", "32×64×64"]
    assert viewer.rows()[0][3].startswith(f"{snr['after']['db']:.1f} ±")
    (plot,) = viewer._getVisualizeDict()["shells"]("shells")
    drawn = plot.figure.axes[0].containers[1].lines[0].get_ydata()
    assert list(drawn) == [shell["after"]["db"] for shell in snr["shells"] if shell["after"]]


def test_3dmod_is_offered_only_when_it_is_on_the_path(project, denoised, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "imod" not in viewer_of(project, denoised)._getVisualizeDict()
    (tmp_path / "3dmod").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    (tmp_path / "3dmod").chmod(0o755)
    viewer_of(project, denoised)._getVisualizeDict()["imod"]("imod")
    while not ((tmp_path / "opened").exists() and (tmp_path / "opened").read_text()):
        time.sleep(0.01)
    assert os.path.samefile((tmp_path / "opened").read_text().strip(), denoised.volumes("TS_1")[2])


def test_the_curve_follows_a_running_training(project, trained, tmp_path, monkeypatch):
    assert "dB after" in TrainingPlot(trained).figure._suptitle.get_text()
    monkeypatch.setattr(trained, "_getExtraPath", lambda name: str(tmp_path / name))
    plot = TrainingPlot(trained)
    line = '{"step": 5, "training_loss": 0.5, "validation_loss": 0.25}\n'
    (tmp_path / "progress.jsonl").write_text(line + line[:20])
    plot.refresh()
    assert [list(curve.get_ydata()) for curve in plot.panels[0].lines] == [[0.5], [0.25]]
