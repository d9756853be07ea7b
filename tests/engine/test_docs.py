import glob
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = "<!-- The tests run the examples on this page. -->"


@pytest.mark.long
@pytest.mark.parametrize("page", [p.stem for p in PAGES if RUNNABLE in p.read_text()])
def test_the_examples_run(page, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / f"docs/{page}.md").read_text(), {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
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
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
