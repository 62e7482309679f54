"""The manual's Python examples run, its profiles are valid, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pysb_kernel
from pysb_kernel.cli import COMMANDS, main
from tests.support.batch import sheet_of, write_notebook
from tests.support.manual import blocks

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    titles = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", ["README.md", "docs/api.md", "docs/agents.md"])
def test_the_python_examples_run(name, tmp_path):
    programs = [block for block in blocks(ROOT / name, "python") if "pysb_kernel" in block]
    assert programs
    (tmp_path / "example.py").write_text("\n".join(programs))
    (tmp_path / "work").mkdir()
    subprocess.run([sys.executable, "../example.py"], cwd=tmp_path / "work", check=True)


def commands(name, *programs):
    lines = "".join(blocks(ROOT / "docs" / name, "sh")).splitlines()
    return [line for line in lines if line.startswith(programs) and "--scheduler" not in line]


def shell(line, folder):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(line, shell=True, cwd=folder, env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize(
    ("programs", "results"),
    [
        (["pysb-kernel"], ["results/report.json", "results/downloaded.ipynb"]),
        pytest.param(["papermill", "jupyter"], ["out.ipynb", "in.html"], marks=pytest.mark.slow),
    ],
)
def test_the_commands_for_batches_run(tmp_path, programs, results):
    for name in ("reports/a", "downloads/downloaded", "in"):
        write_notebook(tmp_path / f"{name}.ipynb", "1 + 1")
    for line in commands("batch.md", *programs):
        shell(line, tmp_path)
    assert [name for name in results if not (tmp_path / name).exists()] == []


def test_the_example_for_marking_gives_its_points(tmp_path):
    (tmp_path / "test_statistics.py").write_text(blocks(ROOT / "docs/teaching.md", "python")[0])
    write_notebook(tmp_path / "submissions/a.ipynb", "def mean(v): return sum(v) / len(v)")
    shell(commands("teaching.md", "pysb-kernel")[0], tmp_path)
    assert sheet_of(tmp_path / "marks")[1] == ["a.ipynb", "marked", "3", "3", "1", "2"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_whole_profile_files_are_valid_and_links_lead_somewhere(page, tmp_path):
    for text in blocks(page, "yaml"):
        if re.search(r"^version: 1", text, re.M):
            (tmp_path / "sandbox.yaml").write_text(text)
            assert main(["check", str(tmp_path / "sandbox.yaml")]) == 0, text
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_index_lists_every_page():
    index = (ROOT / "docs/index.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"]({page.name})" not in index] == [
        "index.md"
    ]


def test_every_command_and_public_name_is_listed():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in [*COMMANDS, *pysb_kernel.__all__] if name not in page] == []
