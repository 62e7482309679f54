"""The MCP SDK's own client, against the real command."""

import asyncio
import base64
import json
import os
import re
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult

from tests.support.kernels import make_project
from tests.support.users import REPOSITORY

COMMAND = ["-P", "-m", "pysb_kernel.cli"]
READ = {"code": "kept, open('../outside/notes.txt').read()"}


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


def converse(project, talk, **options):
    async def main():
        server = StdioServerParameters(
            command=sys.executable, args=[*COMMAND, "mcp"], cwd=project.folder, env=dict(os.environ)
        )
        async with Client(server, **options) as client:
            await client.call_tool("run_code", {"code": "kept = 1"})
            refused = await client.call_tool("run_code", READ)
            assert refused.is_error and "add expose-ro" in refused.content[0].text
            await talk(client, refused.structured_content["denials"][0]["rule"])
            recovered = await client.call_tool("run_code", READ)
            assert recovered.structured_content["value"] == "(1, 'private notes')"

    asyncio.run(main())


def test_the_manuals_configuration_starts_a_server_under_its_profile(tmp_path):
    page = (REPOSITORY / "docs/agents.md").read_text()
    profiles, client = re.findall(r"^```(?:yaml|json)\n(.*?)^```", page, re.M | re.S)
    (tmp_path / "sandbox.yaml").write_text(profiles)
    arguments = [*COMMAND, *json.loads(client)["args"]]

    async def main():
        server = StdioServerParameters(
            command=sys.executable, args=arguments, cwd=tmp_path, env=dict(os.environ)
        )
        async with Client(server) as client:
            return await client.call_tool("run_code", {"code": "open('sandbox.yaml')"})

    assert asyncio.run(main()).structured_content["denials"][0]["profile"] == "agent"


async def propose(client, rule, **extra):
    return await client.call_tool("propose_rule", {"rule": rule, "reason": "I need\nit", **extra})


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_person_accepts_by_elicitation(project, mode):
    answers = [
        ElicitResult(action="decline"),
        ElicitResult(action="accept", content={"allow": "no"}),
        ElicitResult(action="accept", content={"allow": "session"}),
    ]
    asked = []

    async def person(context, params):
        asked.append(params.message)
        return answers[len(asked) - 1]

    async def talk(client, rule):
        for _ in range(2):
            assert (await propose(client, rule)).structured_content["status"] == "refused"
            assert (await client.call_tool("run_code", READ)).is_error
        assert (await propose(client, rule)).structured_content["status"] == "accepted"
        assert rule in asked[0] and "I need\nit" not in asked[0]
        assert rule in (await client.call_tool("list_allowed")).structured_content["rules"]

    converse(project, talk, elicitation_callback=person, mode=mode)


def test_the_agent_cannot_accept_but_a_person_can_by_the_command(project):
    async def talk(client, rule):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert set(tools) == {"run_code", "list_allowed", "propose_rule"}
        assert set(tools["propose_rule"].input_schema["properties"]) == {"rule", "reason"}
        await propose(client, rule, answer={"action": "accept", "data": {"allow": "saved"}})
        assert (await client.call_tool("run_code", READ)).is_error
        assert (await propose(client, "nonsense")).is_error

        plot = await client.call_tool("run_code", {"code": "import pylab; pylab.plot([1]);"})
        assert base64.b64decode(plot.content[1].data).startswith(b"\x89PNG")

        answer = (await propose(client, f"expose-ro={project.outside}")).structured_content
        assert answer["status"] == "pending"
        subprocess.run([sys.executable, *COMMAND, *answer["message"].split()[-2:]], check=True)

    converse(project, talk)


def test_images_that_are_left_out_are_counted(project):
    code = "for _ in range(10): display({'image/png': PNG}, raw=True)"
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()

    async def talk(client, rule):
        reply = await client.call_tool("run_code", {"code": code.replace("PNG", repr(png))})
        assert [part.type for part in reply.content].count("image") == 8
        assert "2 images left out" in reply.content[-1].text
        await propose(client, rule)

    async def person(context, params):
        return ElicitResult(action="accept", content={"allow": "session"})

    converse(project, talk, elicitation_callback=person)


def test_text_that_is_not_unicode_does_not_end_the_server(project):
    (project.outside / "a\udcff").touch()
    code = r"""
print('\ud800'); display({'image/png': '\ud800'}, raw=True)
try: open(b'../outside/a\xff')
except OSError: raise ValueError('\ud800')
"""

    async def talk(client, rule):
        odd = await asyncio.wait_for(client.call_tool("run_code", {"code": code}), 60)
        assert odd.structured_content["stdout"] == "\ufffd\n"
        assert odd.structured_content["denials"][0]["target"].endswith("a\ufffd")
        await propose(client, rule)

    async def person(context, params):
        return ElicitResult(action="accept", content={"allow": "session"})

    converse(project, talk, elicitation_callback=person)
