"""`pysb-kernel mcp`: serve one sandboxed session to an agent, over stdio."""

import argparse
import asyncio
import importlib.util
import sys
from pathlib import Path

from pysb_kernel.api.async_session import AsyncSession


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", help="pin the agent to this profile (default: the default)")
    parser.add_argument("--config", type=Path, help="the profile file, trusted by being named")
    parser.add_argument("--cwd", type=Path, help="the folder that the code runs in")


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("mcp") is None:
        print("This needs the mcp extra. In the checkout: pip install '.[mcp]'", file=sys.stderr)
        return 2
    try:
        session = AsyncSession(arguments.config, arguments.profile, arguments.cwd)
    except NotADirectoryError as error:
        print(error, file=sys.stderr)
        return 2
    asyncio.run(_serve(session))
    return 0


async def _serve(session: AsyncSession) -> None:
    async with session:
        from pysb_kernel.agents.mcp import make_server

        await make_server(session).run_stdio_async()
