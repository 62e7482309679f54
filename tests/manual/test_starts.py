"""Follows each of the manual's three starts, and gets what the page shows."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

from tests.support.manual import DOCS, blocks
from tests.support.person import person_in

BIN = os.path.dirname(sys.executable)
# Other tests install the package, run the doctor and open JupyterLab.
LEFT_OUT = re.compile(r"-m venv|pip install|pysb-kernel doctor|^jupyter lab")


def steps(page):
    """Each block's language and text, after the prose that leads to it."""
    return re.findall(r"(.*?)\s*^```(\w+)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def follow(page, home):
    """Save the page's files and run its commands. Return the folder in which they end."""
    folder = home
    environ = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    environ |= {"HOME": str(home), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}

    def shell(script):
        command = ["bash", "-ec", script]
        ran = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
        assert ran.returncode == 0, ran
        return ran.stdout

    for lead, language, text in steps(page):
        if saved := re.search(r"Save [^.]* as\s`([^`]+)`:$", lead):
            (folder / saved[1]).write_text(text)
        elif language == "sh":
            lines = [line for line in text.splitlines() if not LEFT_OUT.search(line)]
            folder = Path(shell("\n".join([*lines, "pwd"])).splitlines()[-1])
        elif language == "console":
            command, shown = text.removeprefix("$ ").split("\n", 1)
            assert shell(command).removeprefix("\ufeff") == shown.replace("/home/ada", str(home))
    return folder


def test_the_start_for_notebooks(tmp_path):
    page = "start-notebooks.md"
    folder = follow(page, tmp_path) / "notebooks"
    read, write, mistake, look, distrusted, best = blocks(page, "python")

    with person_in(folder, tmp_path) as person:
        first, (asked,) = person.run(read, lambda denial: person.allow(denial, "saved"))
        assert asked["choices"][0]["label"] == "Read the project's data folder"
        assert "data" in (folder / "sandbox.yaml").read_text()
        assert len(person.run(write)[1]) == 1

        spoiled, asked = person.run(mistake)
        assert (len(spoiled.pysb["changes"]), asked) == (1, [])
        assert person.request("undo")["op"] == "undone"
        restored = person.run(look)[0]

        assert person.run(distrusted)[0].pysb["profile"] == "untrusted"
        results = [f"{ran.result}\n" for ran in (first, restored, person.run(best)[0])]
    assert results == blocks(page, "text")


def test_the_start_for_agents(tmp_path):
    assert (follow("start-agents.md", tmp_path) / "candidates.py").exists()
    entry = json.loads(blocks("start-agents.md", "json")[0].replace("/home/ada", str(tmp_path)))
    server = StdioServerParameters(
        command=f"{BIN}/pysb-kernel", args=entry["args"], cwd="/", env=dict(os.environ)
    )

    async def read():
        async with Client(server) as client:
            return await client.call_tool("run_code", {"code": "open('data/sales.csv').read()"})

    assert "north,120" in asyncio.run(read()).structured_content["value"]


def test_the_start_for_teaching(tmp_path):
    folder = follow("start-teaching.md", tmp_path)
    assert (folder / "marks/report.html").exists()
    pages = [page.read_text() for page in (folder / "feedback").iterdir()]
    assert len(pages) == 3
    assert not any("test_one_number" in page for page in pages)
