"""The names that Scipion's projects and users' scripts store, and a project that holds them.

`.venv-scipion/bin/python tests/scipion/frozen.py` adds new names to the snapshot, and refuses to
drop one. It writes the project only if that is missing.
"""

import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import sandbox

FROZEN = sandbox.ROOT / "tests/data/frozen"
NAMES, PROJECT = FROZEN / "names.txt", FROZEN / "project.tar.gz"


def current_names():
    """Give a line for each name. A project stores a choice by its number."""
    from emrestore.contract.options import JOBS
    from emrestore_plugin import objects, protocols

    lines = {f"option {job}: {name}" for job, options in JOBS.items() for name in options.types()}
    for name in objects.__all__:
        for attribute, value in getattr(objects, name)().getAttributes():
            lines.add(f"object {name}.{attribute}: {value.getClassName()}")
    for name in protocols.__all__:
        protocol = getattr(protocols, name)()
        outputs = {protocol.output_name, protocol.failed_name, *(protocol._possibleOutputs or ())}
        lines.update(f"output {name}.{output}" for output in outputs if output)
        for title, field in _own_fields(protocol):
            lines.add(f"field {name}.{title}: {field.paramClass.__name__}")
            choices = enumerate(getattr(field, "choices", ()))
            lines.update(f"choice {name}.{title}.{number}: {text}" for number, text in choices)
    return lines


def _own_fields(protocol):
    for section in protocol.getDefinition().iterSections():
        if section.label.get() not in ("General", "Parallelization"):
            fields = section.iterParams()
            yield from (one for one in fields if getattr(one[1], "paramClass", None))


def stored_names():
    return set(NAMES.read_text("utf-8").splitlines()) if NAMES.exists() else set()


def _write_names():
    lost, names = stored_names() - current_names(), current_names()
    if lost:
        sys.exit("\n".join(["Projects and scripts would break without:", *sorted(lost)]))
    NAMES.write_text("".join(f"{line}\n" for line in sorted(names)), "utf-8")


def _write_project():
    """Its inputs lie inside it, so that it can be moved."""
    from pyworkflow.project import Manager

    from emrestore_plugin import protocols

    def run(name, **values):
        return sandbox.launch_new(project, getattr(protocols, f"ProtEmrestore{name}"), **values)

    project = Manager().createProject("frozen")
    os.chdir(project.path)
    sandbox.simulate("Uploads", ["TS_1"], (16, 32, 32))
    shutil.copy(FROZEN / "halves.safetensors", "Uploads")
    script = "import sys, emrestore; emrestore.simulate(sys.argv[1], cross=True, size=(128, 128))"
    sandbox.in_engine(script, os.path.abspath("Uploads"))
    halves = run("ImportHalves", even_files="Uploads", odd_files="Uploads")
    model = run("ImportModel", model_file="Uploads/halves.safetensors")
    inputs = {"tomograms": (halves, "tomograms"), "model": (model, "model")}
    run("CryocarePredict", allow_other_voxel_size=True, **inputs)
    scans = run("ImportSem", filesPath="Uploads/scene_scan.tif", pixel_size_nm=4)
    run("EstimatePsf", images=(scans, "micrographs"))
    for link in filter(Path.is_symlink, Path().rglob("*")):
        target = os.path.relpath(link.resolve(), link.parent.resolve())
        link.unlink()
        link.symlink_to(target)
    with tarfile.open(PROJECT, "w:gz") as archive:
        archive.add(".", "frozen", filter=_without_logs)


def _without_logs(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    is_unused = member.name.endswith((".stdout", ".stderr", ".log", ".png", ".tif", "_truth.mrc"))
    return None if is_unused else member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(sandbox.environment(Path(home)))
        _write_names()
        if not PROJECT.exists():
            _write_project()
