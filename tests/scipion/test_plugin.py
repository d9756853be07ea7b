"""Discovery, forms and validation. Nothing is launched but the shared runs."""

import configparser
import dataclasses
import importlib.util
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import sandbox
from pwem import Domain
from pyworkflow.protocol import LEVEL_NORMAL
from pyworkflow.viewer import DESKTOP_TKINTER
from sandbox import by_id, new

import emrestore
from emrestore.contract.options.training import TrainingOptions
from emrestore_plugin import Plugin, installation, protocols, viewers
from emrestore_plugin.conversion import file_name
from emrestore_plugin.protocols import ProtEmrestoreCryocarePredict as Predict
from emrestore_plugin.protocols import ProtEmrestoreCryocareTrain as Train
from emrestore_plugin.protocols import ProtEmrestoreImportHalves as ImportHalves


def test_scipion_has_no_torch():
    assert importlib.util.find_spec("torch") is None


def test_everything_is_discovered_and_in_the_menu():
    found = {
        n for n, kind in Domain.getProtocols().items() if "Emrestore" in n and not kind.isBase()
    }
    assert found == set(protocols.__all__)
    assert set(viewers.__all__) <= set(Domain.getViewers())
    assert "EmrestoreModel" in Domain.getObjects()
    assert emrestore.Plugin is Plugin
    assert Train.getClassLabel() == "emrestore - cryoCARE train"
    parser = configparser.ConfigParser()
    parser.read(Path(Plugin().getPath()) / "protocols.conf")
    menus = json.dumps([json.loads(menu) for menu in parser["PROTOCOLS"].values()])
    assert all(f'"{name}"' in menus for name in found)


@pytest.mark.parametrize("name", protocols.__all__)
def test_forms_are_short_and_every_field_has_help(project, name):
    protocol = project.newProtocol(getattr(protocols, name))
    sections = {s.label.get(): s for s in protocol.getDefinition().iterSections()}
    fields = dict(sections["Input"].iterParams())
    assert all(field.help.get() for field in fields.values())
    shown = [
        n
        for n, f in fields.items()
        if f.expertLevel == LEVEL_NORMAL and protocol.evalParamCondition(n)
    ]
    assert len(shown) <= 7
    assert protocol.validate()
    assert "Traceback" not in str(protocol.validate() + protocol.summary())
    assert "ERROR" not in str(protocol.methods())
    assert re.search("Buchholz|Roels", str(protocol.citations()))


def test_the_training_form_has_the_engines_defaults_and_ranges(project, imported):
    protocol = new(project, Train, tomograms=(imported, "tomograms"))
    assert dataclasses.asdict(TrainingOptions()).items() <= protocol._settings().items()
    assert protocol.validate() == []
    protocol.steps.set(0)
    assert protocol.validate() == ['"Training steps" must be from 1 to 1e+08, not 0.']


def test_missing_halves_and_unmatched_ids_are_caught_before_launch(
    project, imported, trained, source
):
    first, second, third = by_id(imported.tomograms).values()
    third.setHalfMaps([])
    for kind, extra in ((Train, {}), (Predict, {"model": (trained, "model")})):
        (problem,) = new(project, kind, tomograms=source([first, third]), **extra).validate()
        assert f"{third.getTsId()} has no half maps" in problem
        sets = {"even_tomograms": source([first, second]), "odd_tomograms": source([second, third])}
        assert new(project, kind, halves_from=1, **sets, **extra).validate() == [
            f"The odd set has no tomogram with the tsId {first.getTsId()}.",
            f"The even set has no tomogram with the tsId {third.getTsId()}.",
        ]


def test_a_comma_in_half_maps_and_one_set_twice_are_refused(project, imported, source):
    tomogram = by_id(imported.tomograms)["TS_1"]
    tomogram.setHalfMaps(["a,b/odd.mrc", "a,b/even.mrc"])
    tomograms = source([tomogram])
    assert "comma" in new(project, Train, tomograms=tomograms).validate()[0]
    both = new(project, Train, halves_from=1, even_tomograms=tomograms, odd_tomograms=tomograms)
    assert "the same set" in both.validate()[0]


def test_another_voxel_size_is_refused_in_the_forms_words(project, imported, trained, source):
    other = source(by_id(imported.tomograms).values())
    other[0].tomograms.setSamplingRate(5.0)
    protocol = new(project, Predict, tomograms=other, model=(trained, "model"))
    assert 'insist with "Allow other voxel size"' in protocol.validate()[0]
    protocol.allow_other_voxel_size.set(True)
    assert protocol.validate() == []


def test_import_names_unpaired_and_truncated_files(project, halves, tmp_path):
    shutil.copy(halves / "TS_1_even.mrc", tmp_path)
    protocol = new(project, ImportHalves, even_files=str(tmp_path), odd_files=str(tmp_path))
    assert "TS_1_even.mrc has no odd half" in protocol.validate()[0]
    (tmp_path / "TS_1_odd.mrc").write_bytes((halves / "TS_1_odd.mrc").read_bytes()[:9999])
    assert "TS_1_odd.mrc is truncated" in protocol.validate()[0]


def test_file_names_are_safe_and_distinct():
    ids = ["TS_1", "a,b", "a b", "a@b", "../x", "a%sb", "x" * 300]
    names = [file_name(ts_id) for ts_id in ids]
    assert names[0] == "TS_1"
    assert len(set(names)) == len(ids)
    assert all(name.replace("_", "").isalnum() and len(name) < 100 for name in names)


def test_a_missing_or_mismatched_engine_names_the_command_that_mends_it(monkeypatch, tmp_path):
    assert Plugin.validateInstallation() == []
    old = tmp_path / "python"
    old.write_text("#!/bin/sh\necho emrestore 0.0.1\n")
    old.chmod(0o755)
    for python, cause in (
        ("", "is not installed"),
        (old, "is emrestore 0.0.1"),
        (tmp_path / "no", "cannot run"),
    ):
        monkeypatch.setitem(Plugin._vars, "EMRESTORE_PYTHON", str(python))
        (problem,) = Plugin.validateInstallation()
        assert cause in problem
        assert problem.endswith("scipion3 installb emrestore")


def test_scipions_search_paths_do_not_reach_the_engine(tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    given = {"PYTHONPATH": "x", "LD_LIBRARY_PATH": f"/scipion/lib:{tmp_path}", "https_proxy": "p"}
    assert installation.without_scipion(given) == {
        "LD_LIBRARY_PATH": str(tmp_path),
        "https_proxy": "p",
    }


def test_installb_downloads_no_void_archive():
    from scipion.install.funcs import Environment

    environment = Environment()
    Plugin.defineBinaries(environment)
    commands = str(environment.getTarget("emrestore").getCommands())
    assert "wget" not in commands
    assert f"{sys.executable} -m emrestore_plugin.install" in commands


@pytest.mark.parametrize("name", ["denoise_halves", "denoise_with_model"])
def test_templates_load_as_connected_workflows(project, halves, name):
    (template,) = [t for t in Plugin().getTemplates() if t.name == name]
    template.replaceEnvVariables()
    template.parseContent()
    model = sandbox.ROOT / "tests/data/cryocare/tiny_depth2.tar.gz"
    for alias, value in {"even": "/e", "odd": "/o", "gpu": "false", "model": str(model)}.items():
        template.setParamValue(alias, value)
    path = template.createTemplateFile()
    first, middle, last = project.loadProtocols(path).values()
    os.remove(path)
    assert (first.even_files.get(), last.usesGpu()) == ("/e", False)
    assert last.tomograms.getObjValue() is first
    assert last.tomograms.getExtended() in first._possibleOutputs
    assert last.model.getObjValue() is middle
    assert last.model.getExtended() in middle._possibleOutputs


def test_our_viewers_come_first(project, trained, denoised):
    assert Domain.findViewers(trained, DESKTOP_TKINTER)[0] is viewers.EmrestoreTrainingViewer
    assert Domain.findViewers(denoised, DESKTOP_TKINTER)[0] is viewers.EmrestoreDenoisedViewer
