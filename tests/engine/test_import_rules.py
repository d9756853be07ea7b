import ast
import subprocess
import sys
from pathlib import Path

import pytest
from workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
ARCHIVE = ROOT / "tests/data/cryocare/tiny_depth2.tar.gz"
NUMERICAL = {"learning", "tomography", "sem", "quality", "simulation"}
LAYERS = [{"contract"}, NUMERICAL, {"io", "bindings"}, {"commands"}, {"cli"}, {"__main__"}]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
SCIPION = {"pyworkflow", "pwem", "tomo", "scipion", "emrestore_plugin"}
BASE_INSTALL = {"numpy", "mrcfile", "emtable"}
LIGHT = (["bindings", "mrc"], ["bindings", "imod"])


def sources(*folders):
    return sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def folder_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return parts[1] if parts[0] == "emrestore" else parts[0]


ENGINE = [path for path in sources("emrestore", "bindings") if folder_of(path) != "__init__"]
SCIPION_SIDE = sources("emrestore_plugin", "protocols", "viewers")


def test_engine_imports_go_one_way_and_never_to_scipion():
    for path in ENGINE:
        own = folder_of(path)
        for top, *rest in imports(path):
            assert top not in SCIPION, path
            if top == "emrestore" and rest != ["__version__"]:
                peers = {own, rest[0]} <= NUMERICAL or (own, rest[0]) == ("io", "bindings")
                assert rest[0] == own or peers or RANK[rest[0]] < RANK[own], (path, rest)


def test_numerical_folders_open_no_path_and_print_nothing():
    for path in (path for path in ENGINE if folder_of(path) in NUMERICAL):
        forbidden = {"pathlib", "os", "mrcfile", "logging", "tqdm", "safetensors", "h5py"}
        assert not forbidden & {top for top, *_ in imports(path)}, path
        names = {n.id for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Name)}
        assert not names & {"open", "print"}, path


def test_scipion_side_is_python_38_and_takes_only_the_contract():
    for path in SCIPION_SIDE + sources("emrestore/contract", "bindings/mrc", "bindings/imod"):
        ast.parse(path.read_text(), feature_version=(3, 8))
        allowed = BASE_INSTALL | set(sys.stdlib_module_names) | {"emrestore"}
        if path in SCIPION_SIDE:
            allowed |= SCIPION | {"matplotlib"}
        for top, *rest in imports(path):
            assert top in allowed, (path, top)
            shared = rest[:1] in ([], ["contract"], ["__version__"]) or rest[:2] in LIGHT
            assert top != "emrestore" or shared, path


def test_nothing_reads_a_pickle():
    for path in ENGINE + SCIPION_SIDE:
        assert "pickle" not in {top for top, *_ in imports(path)}
        assert "torch.load(" not in path.read_text()


@pytest.mark.parametrize(
    "words",
    [
        ["denoise", "--help"],
        ["denoise", "--even", "a.mrc", "--odd", "b.mrc", "--output", "out"],
        ["denoise", "--even", "a.mrc", "--odd", "b.mrc", "--output", "out", "--model", ARCHIVE],
    ],
)
def test_help_and_header_errors_come_before_torch_loads(words, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.mrc").write_text("not a tomogram")
    command = [sys.executable, "-X", "importtime", "-m", "emrestore", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "usage" in done.stdout or "a.mrc is truncated" in done.stderr
    assert " torch" not in done.stderr


def test_no_command_loads_a_large_library_before_it_has_seen_its_inputs(tmp_path):
    """The inputs are absent, and the output is a file."""
    (tmp_path / "out").touch()
    script = (
        "import sys; from emrestore.cli import main\n"
        "for line in sys.argv[1:]:\n"
        "    assert main(line.split()) == 1, line\n"
        "    large = {'torch', 'scipy.fft', 'scipy.ndimage', 'matplotlib'} & set(sys.modules)\n"
        "    assert not large, (line, large)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *WORKLOADS.values()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
