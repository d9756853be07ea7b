import glob
import re
import runpy
import shlex
from pathlib import Path

import pytest

from emrestore import cli
from emrestore.contract.jobs import Outcome

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = "<!-- The tests run the examples on this page. -->"


@pytest.mark.long
@pytest.mark.parametrize("page", [p.stem for p in PAGES if RUNNABLE in p.read_text()])
def test_the_examples_run(page, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / f"docs/{page}.md").read_text(), {}
    for language, name, block in re.findall(r"```(\w+) ?(\S*)\n(.*?)```", text, re.DOTALL):
        if language == "text":
            continue
        if name:
            Path(name).write_text(block)
            continue
        if language == "python":
            exec(block, names)
            continue
        if language == "json":
            Path("job.json").write_text(block)
            block = "emrestore run job.json"
        for line in block.splitlines():
            code, output = run(*shlex.split(line)[1:])
            assert code == 0, output
    assert glob.glob("*/*")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_that_need_a_users_data_are_well_formed(page, monkeypatch):
    monkeypatch.setattr(cli, "_run", lambda *_: Outcome())
    text = page.read_text()
    for line in re.findall(r"(?m)^(?:\.venv/bin/)?emrestore (\w+(?: \w+)? --.*)", text):
        if not re.search(r"[$\\]", line):
            assert cli.main(shlex.split(line, comments=True)) == 0, line


def test_the_reference_is_that_of_the_code():
    writer = runpy.run_path(str(ROOT / "docs/write_reference.py"))
    assert writer["PAGE"].read_text() == writer["text"](), "Run docs/write_reference.py"
