"""Real agents, with scripted models, run code, meet a denial and recover."""

import asyncio

import pytest
import smolagents
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from pysb_kernel.agents.langchain import python_tool
from pysb_kernel.agents.smolagents import SandboxExecutor
from tests.support.kernels import make_project
from tests.support.sessions import session_in

PROFILES = "profiles: {wide: {extends: notebook, expose-ro: [../outside]}}\n"
REFUSED = "kept = 2\nprint('trying')\nopen('../outside/notes.txt').read()"
WIDER = "%%sandbox wide\nopen('../outside/notes.txt').read()"


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("agents"), PROFILES)
    (project.folder / "number.txt").write_text("20")
    with session_in(project) as session:
        yield session


class ScriptedModel(smolagents.Model):
    def __init__(self, steps):
        super().__init__()
        self.steps = iter(steps)
        self.read = ""

    def generate(self, messages, **_):
        self.read = str(messages)
        return smolagents.ChatMessage(
            role="assistant", content=f"<code>\n{next(self.steps)}\n</code>"
        )


def test_a_smolagents_code_agent(session):
    @smolagents.tool
    def plus(a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: Another.
        """
        return a + b

    recover = "final_answer(plus(int(open('number.txt').read()) * kept, b=bonus))\nkept = 0"
    model = ScriptedModel([REFUSED, WIDER, recover])
    agent = smolagents.CodeAgent(
        [plus], model, executor=SandboxExecutor(session), verbosity_level=-1
    )
    assert agent.run("Work it out.", additional_args={"bonus": 2}) == 42
    assert "add expose-ro:" in model.read and "trying" in model.read
    assert "private notes" not in model.read
    assert session.run("kept").value == 2


class ScriptedChat(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


@pytest.mark.parametrize("is_async", [False, True])
def test_a_langchain_agent(session, is_async):
    codes = [REFUSED, WIDER, "int(open('number.txt').read()) * kept"]
    calls = [{"name": "python", "args": {"code": c}, "id": str(n)} for n, c in enumerate(codes)]
    script = [*(AIMessage("", tool_calls=[call]) for call in calls), AIMessage("Done.")]
    agent = create_agent(ScriptedChat(messages=iter(script)), [python_tool(session)])
    question = {"messages": [("user", "Work it out.")]}
    state = asyncio.run(agent.ainvoke(question)) if is_async else agent.invoke(question)
    refused, wider, recovered = [m for m in state["messages"] if m.type == "tool"]
    assert "add expose-ro:" in refused.content and "\x1b" not in refused.content
    assert [m.artifact.denials[0].kind for m in (refused, wider)] == ["file", "profile"]
    assert recovered.content == "40"
