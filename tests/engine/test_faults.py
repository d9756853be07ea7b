"""Every command is killed, and meets a full disk, a read-only folder and a vanishing input."""

import itertools
import json
import random
import re
import signal
import sys
from functools import partial

import forked
import pytest
from workloads import TRAINING, WORKLOADS, clear_output, write_inputs

from emrestore.contract.options import COMMANDS
from emrestore.io.models import read_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and clocks")
#: Those that hold the time taken, and so differ from run to run.
RECORD = re.compile(r"\.(result|training|halves|scene|score|outcome)\.json$|\.html$")
WRITING = [name for name in WORKLOADS if name != "doctor"]
READING = [name for name, line in WORKLOADS.items() if " in/" in line or name == "run"]


def cases(names, *usual):
    """All run in `make test-slow`, and the usual ones in `make test`."""
    marks = {True: pytest.mark.long, False: pytest.mark.slow}
    params = [pytest.param(name, marks=marks[name in usual]) for name in names]
    return pytest.mark.parametrize("workload", params, indirect=True)


def files(folder):
    return {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}


class Workload:
    """A command line, and what it gives when nothing goes wrong."""

    def __init__(self, root, name):
        self.root, self.name, self.out = root, name, root / "out"
        self.inputs = self._inputs()
        self.unbroken = self.start()
        assert self.unbroken.code == 0, self.unbroken.text
        self.expected = {name: path.read_bytes() for name, path in files(self.out).items()}

    def _inputs(self):
        paths = files(self.root / "in")
        return {name: (p.read_bytes(), p.stat().st_mtime_ns) for name, p in paths.items()}

    def run(self, *fault, **options):
        return forked.run_forked(WORKLOADS[self.name].split(), self.root, *fault, **options)

    def start(self, *fault, **options):
        clear_output(self.root, self.name)
        return self.run(*fault, **options)

    def check_nothing_is_partial(self):
        for name, path in files(self.out).items():
            if path.name.startswith("."):
                continue
            if path.suffix == ".checkpoint":
                read_tensors(path)
            elif path.suffix == ".jsonl":
                assert self.expected[name].startswith(path.read_bytes())
            elif path.suffix == ".html":
                assert path.read_text().rstrip().endswith("</html>")
            elif RECORD.search(name):
                json.loads(path.read_bytes())
            else:
                assert path.read_bytes() == self.expected[name], name

    def done(self):
        """Give the time of each result that a record vouches for."""
        paths = [p for name, p in files(self.out).items() if RECORD.search(name)]
        records = [json.loads(path.read_bytes()) for path in paths if path.suffix == ".json"]
        results = [path for record in records for path in record.get("outputs", {}).values()]
        return {path: (self.root / path).stat().st_mtime_ns for path in results}

    def check_recovery(self):
        """The same command again finishes the work, keeps what was done, and leaves no litter."""
        self.check_nothing_is_partial()
        done, again = self.done(), self.run()
        assert again.code == 0, again.text
        assert done.items() <= self.done().items()
        assert list(files(self.out)) == list(self.expected)
        self.check_nothing_is_partial()
        for name in (name for name in self.expected if name.endswith(".jsonl")):
            assert (self.out / name).read_bytes() == self.expected[name]
        assert self._inputs() == self.inputs
        return again


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    write_inputs(root)
    return root


@pytest.fixture(scope="module")
def workloads():
    return {}


@pytest.fixture
def workload(request, root, workloads):
    if request.param not in workloads:
        workloads[request.param] = Workload(root, request.param)
    return workloads[request.param]


def check_messages(ended, *expected):
    """Each item that failed has one line, which gives the cause."""
    assert (ended.code, bool(ended.messages)) == (1, True), ended.text
    assert len(set(ended.messages)) == len(ended.messages) <= 2, ended.text
    for message, pattern in itertools.product(ended.messages, expected):
        assert re.search(pattern, message), ended.text


def test_every_command_has_a_workload():
    for command in (*COMMANDS, "run"):
        assert any(line.startswith(f"{command} ") for line in WORKLOADS.values()), command


@cases(WORKLOADS)
def test_a_kill_at_20_random_moments(workload):
    rng, kills, longest = random.Random(workload.name), 0, workload.unbroken.cpu_seconds
    while kills < 20:
        number = signal.SIGTERM if kills % 4 == 3 else signal.SIGKILL
        ended = workload.start(signal_after=(number, rng.uniform(0, longest)))
        assert ended.code in (0, -number, 128 + number), ended.text
        assert "Traceback" not in ended.text
        if ended.code:
            kills += 1
            workload.check_recovery()
        else:
            longest = min(longest, ended.cpu_seconds)


@cases(WRITING, "reconstruct", "deconvolve slices")
def test_a_kill_as_each_file_gets_its_name(workload):
    for count in itertools.count():
        ended = workload.start(partial(forked.killed_at_rename, count))
        if ended.code == 0:
            break
        assert ended.code == -signal.SIGKILL, ended.text
        workload.check_recovery()
        assert not list(workload.root.glob("tmp/emrestore*"))
    assert count


@cases(WRITING, "train", "halves", "deconvolve")
def test_a_full_disk(workload):
    sizes = sorted(len(content) for content in workload.expected.values())
    for most_bytes in sorted({0, sizes[len(sizes) // 2] // 2, sizes[-1] * 9 // 10}):
        ended = workload.start(partial(forked.full_disk, most_bytes))
        check_messages(ended, "File too large", "out/|/tmp")
        assert not [name for name in files(workload.out) if name.endswith(".part")]
        workload.check_recovery()


@cases(WRITING, "reconstruct", "cryocare extract", "run")
def test_a_read_only_folder(workload):
    clear_output(workload.root, workload.name)
    workload.out.chmod(0o555)
    try:
        ended = workload.run(forked.without_privileges)
    finally:
        workload.out.chmod(0o755)
    check_messages(ended, "not writable|Permission denied", "out")
    assert "Wrote" not in ended.text
    workload.check_recovery()


@cases(READING, "halves", "deconvolve")
def test_a_vanishing_input(workload):
    for count in (0, 1, 2, 4, 7, 12, 20, 35, 60, 100, 200, 400):
        ended = workload.start(partial(forked.vanishing_input, count))
        if not (gone := re.search("vanished: (.*)", ended.text)):
            break
        (workload.root / "gone").rename(workload.root / "in" / gone[1])
        if ended.code == 0:
            # It went only as the report wanted a picture of it.
            assert "_report.html" in ended.text.partition("vanished: ")[2]
            workload.check_nothing_is_partial()
            break
        check_messages(ended, re.escape(gone[1].split("/")[-1]) + "|has no even half")
        assert "cannot be written" not in ended.text
        workload.check_recovery()
    assert count


@cases(TRAINING, "denoise a project")
def test_a_diverging_loss(workload):
    check_messages(workload.start(forked.diverging_loss), "diverged")
    assert not list(workload.out.rglob("*.safetensors"))
    # The same rate would diverge again, so the result is not that of an unbroken run.
    done, again = workload.done(), workload.run()
    assert again.code == 0, again.text
    assert done.items() <= workload.done().items()
    assert list(files(workload.out)) == list(workload.expected)


@cases(TRAINING, "denoise images")
def test_sigterm_checkpoints_first(workload):
    ended = workload.start(partial(forked.terminated_at_step, 2))
    assert ended.code in (-signal.SIGTERM, 128 + signal.SIGTERM), ended.text
    assert "Resuming from step 2." in workload.check_recovery().text


@pytest.mark.long
@pytest.mark.parametrize("workload", ["filter"], indirect=True)
def test_sigterm_in_a_finaliser_is_not_lost(workload):
    ended = workload.start(forked.terminated_in_a_finaliser)
    assert ended.code == -signal.SIGTERM, ended.text
    assert "stopped by SIGTERM" in ended.messages[0]
    workload.check_recovery()
