"""A LangChain tool that runs a model's code in a session. Needs the `langchain` extra."""

import asyncio

from langchain_core.tools import BaseTool, StructuredTool

from pysb_kernel.agents.report import HOW_IT_WORKS, as_text
from pysb_kernel.api.results import Result
from pysb_kernel.api.session import Session


def python_tool(session: Session, name: str = "python") -> BaseTool:
    """The model reads text; the whole `Result` is the tool message's artifact."""

    def run(code: str) -> tuple[str, Result]:
        result = session.finish(session.begin(lambda inner: inner.run_pinned(code)))
        return as_text(result), result

    async def run_async(code: str) -> tuple[str, Result]:
        result = await asyncio.wrap_future(session.begin(lambda inner: inner.run_pinned(code)))
        return as_text(result), result

    return StructuredTool.from_function(
        run, run_async, name, HOW_IT_WORKS, response_format="content_and_artifact"
    )
