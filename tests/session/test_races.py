"""What comes between two steps of the engine is not lost, and leaves nothing waiting."""

import asyncio
import time

import pytest

from pysb_kernel import AsyncSession
from pysb_kernel.policy.denial import refusal
from pysb_kernel.session.requests import Cell, Requester
from pysb_kernel.session.scope import ProfileScope, Purpose
from tests.support.kernels import PATIENCE, kernel_in, make_project


def in_session(tmp_path, scene):
    project = make_project(tmp_path, "default: a\nprofiles: {a: {on-denial: ask}}\n")

    async def main():
        async with asyncio.timeout(PATIENCE):
            async with AsyncSession(project.config, cwd=project.folder) as session:
                return await scene(session.engine)

    return asyncio.run(main())


@pytest.mark.parametrize("event", [ProfileScope.finish, ProfileScope.stop_waiting])
def test_a_call_is_not_held_past_an_end_that_came_while_its_line_was_sought(tmp_path, event):
    async def scene(engine):
        origin = Requester(lambda *_: None, ask=lambda _: asyncio.Future())
        scope = ProfileScope(engine.services, origin, engine.resolver.default, Purpose())
        refused = refusal("a", "file", "read", "/data/a", "expose-ro=/data/a", layer="os")

        async def locate():
            event(scope)
            await asyncio.sleep(0)

        await asyncio.wait([asyncio.create_task(scope.judge([refused], held=True, locate=locate))])
        return [case.status for case in engine.approvals.pending()]

    assert in_session(tmp_path, scene) == ["open"]


def test_an_interrupt_reaches_a_cell_that_waits_behind_idle_work(tmp_path):
    async def scene(engine):
        async with engine._turns:  # As while a copy is made ahead.
            running = asyncio.create_task(engine.execute(Cell("1"), Requester(lambda *_: None)))
            await asyncio.sleep(0)
            engine.interrupt()
        return (await running).content.get("ename")

    assert in_session(tmp_path, scene) == "KeyboardInterrupt"


def test_an_interrupt_that_the_broker_passes_on_late_spares_the_next_cell(tmp_path):
    with kernel_in(tmp_path, env={"PYSB_PROVIDER": "landlock"}) as kernel:
        kernel.run("import time; print()")
        ((broker,),) = [reaper.children() for reaper in kernel.process.children()]
        first = kernel.start("print('go', flush=True); time.sleep(0.5)")
        kernel.wait_for_text(first, "go")
        broker.suspend()
        kernel.manager.interrupt_kernel()
        kernel.finish(first)
        second = kernel.start("time.sleep(1)")
        time.sleep(0.3)
        broker.resume()
        assert kernel.finish(second).ok
