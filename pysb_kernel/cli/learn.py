"""`pysb-kernel learn`: run a notebook confined, and propose the rules that it needs."""

import argparse
import asyncio
import sys
from pathlib import Path

from pysb_kernel.api.async_session import AsyncSession
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.wording import printable
from pysb_kernel.session.approvals import ApprovalError
from pysb_kernel.session.requests import Cell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("notebook", type=Path, help="an .ipynb or .py file")
    parser.add_argument("--config", type=Path, help="the profile file to use and to save to")
    parser.add_argument("--save", action="store_true", help="save the rules without asking")


def run(arguments: argparse.Namespace) -> int:
    try:
        cells = _read_cells(arguments.notebook)
    except Exception as error:
        reason = printable(str(error))
        print(f"{arguments.notebook} cannot be read as a notebook: {reason}", file=sys.stderr)
        return 2
    try:
        return asyncio.run(_learn(cells, arguments))
    except (ApprovalError, RuleRefused) as error:
        print(error, file=sys.stderr)
        return 1


def _read_cells(path: Path) -> list[str]:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".py":
        return [text]
    import nbformat

    notebook = nbformat.reads(text, as_version=4)  # type: ignore[no-untyped-call]
    return [str(cell.source) for cell in notebook.cells if cell.cell_type == "code"]


async def _learn(cells: list[str], arguments: argparse.Namespace) -> int:
    async with AsyncSession(arguments.config, cwd=arguments.notebook.absolute().parent) as session:
        approvals, resolver = session.engine.approvals, session.engine.resolver
        approvals.start_learning()
        all_ran = await _run_cells(session, cells)
        approvals.stop_learning()
        proposals = approvals.proposals()
        if not proposals:
            print("The notebook needs no new rule." if all_ran else "No rule was learned.")
        for profile, rules in proposals.items():
            print(f'Rules proposed for the profile "{profile}":')
            print("".join(f"  {printable(rule)}\n" for rule in rules))
        if proposals and (arguments.save or _person_agrees()):
            await approvals.accept_proposals("saved")
            print(f"Saved to {printable(str(resolver.describe()['file']))}")
        elif proposals:
            print("Nothing was saved. To save these rules, run this again with --save.")
    return 0 if all_ran else 1


async def _run_cells(session: AsyncSession, cells: list[str]) -> bool:
    all_ran = True
    for number, source in enumerate(cells, 1):
        result = await session.submit(Cell(source))
        for denial in result.denials:
            print(f"Cell {number}, not learned: {denial.message}")
        if result.error:
            print(f"Cell {number} failed: {printable(str(result.error))}")
            all_ran = False
    return all_ran


def _person_agrees() -> bool:
    try:
        return sys.stdin.isatty() and input("Save them? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
