"""The MCP SDK's own client, against the real command."""

import asyncio
import base64
import io
import json
import os
import re
import subprocess
import sys

import PIL.Image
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
        assert not [name for name in tools if "accept" in name or "trust" in name]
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


def serve(folder, talk, *arguments, **options):
    async def main():
        server = StdioServerParameters(
            command=sys.executable,
            args=[*COMMAND, "mcp", *arguments],
            cwd=folder,
            env=dict(os.environ),
        )
        async with Client(server, **options) as client:
            await talk(client)

    asyncio.run(main())


ANALYSIS = """
import os, pandas as pd
table = pd.read_csv(PATH)
table.plot(x='month').figure.savefig(os.path.join(os.path.dirname(PATH), 'plot.png'))
table.sales.sum().item()
"""


@pytest.mark.parametrize(
    "arguments", [(), ("--profile", "untrusted")], ids=["default", "untrusted"]
)
def test_a_client_uploads_a_table_and_downloads_its_plot_with_no_profile_file(tmp_path, arguments):
    async def talk(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        told = tools["run_code"].description
        place = "private and writable" if arguments else f"{tmp_path}. It is not writable"
        assert place in told and re.search(r"pandas \d", told) and "no network" in told
        assert ("eval-timeout 30s" in told) == bool(arguments)

        upload = {"path": "sales.csv", "content": "month,sales\n1,10\n2,32\n"}
        path = (await client.call_tool("put_file", upload)).structured_content["path"]
        ran = await client.call_tool("run_code", {"code": ANALYSIS.replace("PATH", repr(path))})
        assert ran.structured_content["value"] == "42" and not ran.structured_content["denials"]
        assert [part.type for part in ran.content] == ["text", "image"]
        (plot,) = (await client.call_tool("get_file", {"path": "plot.png"})).content
        assert PIL.Image.open(io.BytesIO(base64.b64decode(plot.data))).size == (640, 480)
        listing = await client.call_tool("list_files", {"path": os.path.dirname(path)})
        assert {"plot.png", "sales.csv"} <= {
            e["name"] for e in listing.structured_content["entries"]
        }

        await client.call_tool(
            "put_file", {"path": "a.bin", "content": "AP8=", "encoding": "base64"}
        )
        assert (await client.call_tool("get_file", {"path": "a.bin"})).content[
            0
        ].resource.blob == "AP8="
        wrong = await client.call_tool(
            "put_file", {"path": "b", "content": "é", "encoding": "base64"}
        )
        assert wrong.is_error and "not valid base64" in wrong.content[0].text
        assert (await client.call_tool("get_file", {"path": "/etc/shadow"})).is_error

    serve(tmp_path, talk, *arguments)
    assert not os.listdir(tmp_path)


def test_marks_progress_a_timeout_and_a_reset(tmp_path):
    async def talk(client):
        async def run(code, progress=None, **more):
            reply = await client.call_tool(
                "run_code", {"code": code, **more}, progress_callback=progress
            )
            return reply.structured_content

        await run("x = 1")
        mark = (await client.call_tool("mark")).structured_content
        assert (await run("x = open('made', 'w').write('ab')"))["changes"]["count"] == 1
        rewound = (await client.call_tool("rewind", mark)).structured_content
        assert rewound["changes"]["files"] == [{"path": f"{tmp_path}/made", "kind": "deleted"}]
        assert "undo" in (await client.call_tool("undo")).content[0].text
        assert (await client.call_tool("rewind", {"mark": 99})).is_error

        heard = []

        async def progress(done, total, message):
            heard.append(message)

        ended = await run("print('epoch 1', flush=True); sum(range(10**12))", progress, timeout=2.5)
        assert ended["error"]["ename"] == "BudgetExceeded" and "epoch 1" in heard
        assert (await run("x"))["value"] == "1"
        many = await run("for n in range(300):\n  try: open(f'/{n}', 'w')\n  except OSError: pass")
        assert len(json.dumps(many)) < 8000 and many["denial_count"] >= 200
        await client.call_tool("reset")
        assert (await run("x"))["error"]["ename"] == "NameError"

    serve(tmp_path, talk, "--profile", "workspace")


def test_a_dismissed_question_stays_pending(project):
    async def person(context, params):
        return ElicitResult(action="cancel")

    async def talk(client):
        answer = (await propose(client, "net=example.org")).structured_content
        assert answer["status"] == "pending" and "dismissed" in answer["message"]

    serve(project.folder, talk, elicitation_callback=person)


def test_a_client_with_only_url_elicitation_gets_pending(project):
    capabilities = {"elicitation": {"url": {}}}
    hello = {"protocolVersion": "2025-11-25", "capabilities": capabilities}
    call = {"name": "propose_rule", "arguments": {"rule": "net=example.org", "reason": "why"}}
    messages = [
        {
            "id": 1,
            "method": "initialize",
            "params": hello | {"clientInfo": {"name": "t", "version": "1"}},
        },
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": call},
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *COMMAND, "mcp"], cwd=project.folder, **pipes) as server:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            answer = json.loads(server.stdout.readline()) if "id" in message else None
    assert answer["result"]["structuredContent"]["status"] == "pending"
