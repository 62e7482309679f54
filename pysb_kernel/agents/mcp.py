"""The MCP server. An agent runs code and proposes rules; only a person accepts one."""

import asyncio
import base64
import dataclasses
import itertools
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Context, Elicit, ElicitationResult, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, ToolAnnotations
from pydantic import BaseModel, Field

from pysb_kernel import __version__
from pysb_kernel.agents import mcp_files, mcp_marks, report
from pysb_kernel.api import text
from pysb_kernel.api.async_session import AsyncSession
from pysb_kernel.api.results import Result
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.description import rules_of
from pysb_kernel.session.approvals import ApprovalError, DenialRecord
from pysb_kernel.wire.frames import Message
from pysb_kernel.wire.messages import as_unicode

MAX_IMAGES = 8
PROGRESS_SECONDS = 1


class Decision(BaseModel):
    allow: Literal["no", "session", "saved"] = Field(
        "no", description="session: until the server ends. saved: written to the profile file."
    )


def make_server(session: AsyncSession) -> MCPServer[Any]:
    resolver = session.engine.resolver
    about = f"{report.HOW_IT_WORKS} {report.surroundings(resolver.default(), str(resolver.folder))}"
    server: MCPServer[Any] = MCPServer(
        "pysb-kernel", instructions=about, version=__version__, log_level="WARNING"
    )

    @server.tool(description=about)
    async def run_code(
        code: str,
        ctx: Context[Any, Any],
        timeout: Annotated[float | None, Field(gt=0, lt=10**9, description="Seconds")] = None,
    ) -> CallToolResult:
        result = await _run(session, code, timeout, ctx)
        return CallToolResult(
            content=[TextContent(type="text", text=report.as_text(result)), *_images(result)],
            structured_content=as_unicode(_structured(result)),
            is_error=not result.ok,
        )

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def list_allowed() -> dict[str, Any]:
        """List the rules of the profile that the code runs under. All else is refused."""
        try:
            resolver.refresh()
        except ProfileError as error:
            raise ToolError(str(error)) from None
        profile = resolver.default()
        return {
            "profile": profile.name,
            "folder": as_unicode(str(resolver.folder)),
            "rules": as_unicode(list(rules_of(profile))),
        }

    _add_proposing(server, session)
    mcp_files.add_tools(server, session)
    mcp_marks.add_tools(server, session)
    return server


async def _run(
    session: AsyncSession, code: str, timeout: float | None, ctx: Context[Any, Any]
) -> Result:
    """Each second, report the last line that was printed."""
    printed = ""

    def note(output: Message) -> None:
        nonlocal printed
        printed = (printed + output.get("text", "")[-1000:])[-1000:]

    async def report_progress() -> None:
        for seconds in itertools.count(PROGRESS_SECONDS, PROGRESS_SECONDS):
            await asyncio.sleep(PROGRESS_SECONDS)
            line = text.plain(printed).rstrip().rpartition("\n")[2]
            await ctx.report_progress(seconds, message=line or "Running")

    reporting = asyncio.create_task(report_progress())
    try:
        return await session.run_pinned(code, on_output=note, timeout=timeout, value=False)
    finally:
        reporting.cancel()


def _add_proposing(server: MCPServer[Any], session: AsyncSession) -> None:
    def record_for(rule: str) -> DenialRecord:
        try:
            return session.engine.approvals.propose(rule)
        except ApprovalError as error:
            raise ToolError(str(error)) from None

    async def ask_person(rule: str, reason: str, ctx: Context[Any, Any]) -> Elicit[Decision] | None:
        denial, client = record_for(rule).denial, ctx.client_capabilities
        offered = client and client.elicitation
        if not offered or (offered.url is not None and offered.form is None):
            return None
        question = (
            f'The agent asks to add this rule to the profile "{denial.profile}":\n'
            f"{printable(rule)}\nRisk: {denial.risk}.\n"
            f"Its reason, in its own words: {printable(reason, 500)}"
        )
        return Elicit(question, Decision)

    @server.tool()
    async def propose_rule(
        rule: str, reason: str, answer: Annotated[ElicitationResult[Decision], Resolve(ask_person)]
    ) -> dict[str, str]:
        """Ask a person to add a rule, such as a denial's `expose-ro=/data/a.csv`. Say why."""
        denial = record_for(rule).denial
        command = f"pysb-kernel accept {denial.id}"
        if answer.action == "accept" and answer.data is None:
            return {"status": "pending", "message": f"Ask a person to run: {command}"}
        if answer.action == "cancel":
            dismissed = "The person dismissed the question without an answer."
            return {"status": "pending", "message": f"{dismissed} They can still run: {command}"}
        if answer.action != "accept" or answer.data.allow == "no":
            return {"status": "refused", "message": "The person said no. Find another way."}
        try:
            await session.accept(denial.id, answer.data.allow)
        except ApprovalError as error:
            raise ToolError(str(error)) from None
        return {"status": "accepted", "message": "The rule is in force. Run the code again."}


def _images(result: Result) -> list[ContentBlock]:
    images = result.images
    fitting = [image for image in images if len(image[1]) <= mcp_files.MAX_IMAGE_BYTES]
    sent: list[ContentBlock] = [
        ImageContent(type="image", data=base64.b64encode(content).decode(), mime_type=mime)
        for mime, content in fitting[-MAX_IMAGES:]
    ]
    if len(sent) == len(images):
        return sent
    note = f"[{len(images) - len(sent)} images left out: the last {MAX_IMAGES} of up to 5 MB go]"
    return [*sent, TextContent(type="text", text=note)]


def _structured(result: Result) -> dict[str, Any]:
    error, denials = result.error, text.worth_telling(result.denials, result.outputs)
    return {
        "ok": result.ok,
        "value": report.value_text(result),
        "stdout": text.plain(result.stdout),
        "stderr": text.plain(result.stderr),
        "error": error and {"ename": error.ename, "evalue": text.plain(error.evalue)},
        "denials": [dataclasses.asdict(denial) for denial in denials[: text.MAX_DENIALS]],
        "denial_count": sum(denial.count for denial in denials),
        "changes": mcp_marks.listed(result.changes),
        "usage": result.usage,
    }
