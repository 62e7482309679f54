"""A process dies at the worst moment, and the host still answers. See also `test_kills`."""

import asyncio
import itertools
from contextlib import suppress

import psutil
import pytest

from pysb_kernel.session.requests import UndoError
from pysb_kernel.wire.link import Link
from tests.support.debugging import Debugger, Subshell
from tests.support.kernels import PATIENCE, alive, kernel_in, make_project, wait_until
from tests.support.killing import family_of
from tests.support.sessions import session_in
from tests.support.undoing import engine

PROFILES = """
profiles:
  notebook: {extends: workspace, undo: 3}
  try: {extends: notebook, state: fork}
  alone: {state: private}
  small: {extends: notebook, max-memory: 300MB}
  online: {extends: notebook, net: ["127.0.0.1:9"]}
"""


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path, PROFILES)


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not alive(processes), "the killed processes to end")


def having(roles, family):
    return [process for process in family if family[process] in roles]


class Trap:
    """Kills this test's processes of some roles, just before the host sends a chosen message."""

    def __init__(self):
        self._older, self._fits = set(psutil.Process().children()), None

    def set(self, fits, *roles):
        self._roles, self._fits = roles, fits

    def clear(self):
        """Return whether it had been sprung."""
        was_sprung, self._fits = self._fits is None, None
        return was_sprung

    def see(self, message):
        if self._fits and self._fits(message):
            self._fits, host = None, psutil.Process()
            kill(having(self._roles, family_of(host, below=set(host.children()) - self._older)))


@pytest.fixture
def trap(monkeypatch):
    send, trap = Link.send, Trap()

    def sending(link, message, *arguments, **options):
        trap.see(message)
        send(link, message, *arguments, **options)

    monkeypatch.setattr(Link, "send", sending)
    return trap


def test_a_subshell_and_the_debugger_get_over_the_brokers_death(project):
    with kernel_in(project.folder, project.config) as kernel:
        waiting = Subshell(kernel).start("import time; print('go', flush=True); time.sleep(600)")
        kernel.wait_for_text(waiting, "go")
        forked = kernel.start(
            "%%sandbox try\nimport time; print('go', flush=True); time.sleep(600)"
        )
        kernel.wait_for_text(forked, "go")
        kill(having(["broker"], family_of(kernel.process)))
        replies = {}
        while not replies.keys() >= {waiting, forked}:
            reply = kernel.client.get_shell_msg(timeout=PATIENCE)
            replies[reply["parent_header"]["msg_id"]] = reply["content"]
        assert all("its broker died" in replies[one]["evalue"] for one in (waiting, forked))

        # A person may press a button of a pause that has just ended with its worker.
        debugger = Debugger(kernel).attach()
        debugger.ask("next", threadId=1)
        running = debugger.start("a = 1\nb = 2\nc = 3", 2)
        assert debugger.stop()["line"] == 2
        assert debugger.resume(running).ok


HUNGRY = """%%sandbox small
import os, time
os.fork()
kept = b'x' * 170_000_000
time.sleep(600)
"""


def test_nobody_is_asked_for_memory_that_a_dead_worker_wanted(project, trap):
    async def never_answer(denial):
        await asyncio.Event().wait()

    with session_in(project, ask=never_answer) as session:
        # The broker is stopping its processes by then, so they may look like copies.
        trap.set(lambda message: message.get("op") == "pause", "worker", "copy")
        assert not session.run(HUNGRY).ok
        assert trap.clear()


def test_a_gateway_that_dies_as_it_starts_gets_another_try(project, trap):
    with session_in(project, profile="online") as session:
        trap.set(lambda message: message.get("op") == "start", "gateway")
        session.run("import os")
        assert trap.clear()
        assert session.run("os.path.getsize(os.environ['REQUESTS_CA_BUNDLE'])").value


ACTIONS = {
    "cell": lambda session: session.run("total = 1; open('made', 'w').close()"),
    "fork": lambda session: session.run("%%sandbox try out=total\ntotal = 1"),
    "private": lambda session: session.run("%%sandbox alone in=total out=total\ntotal += 1"),
    "crash": lambda session: session.run("import os; os._exit(1)"),
    "undo": lambda session: engine(session, "undo"),
    "redo": lambda session: engine(session, "redo"),
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("role", ["worker", "copy", "broker", "reaper"])
@pytest.mark.parametrize("action", ACTIONS)
def test_a_death_before_any_one_message_leaves_a_working_session(project, trap, action, role):
    with session_in(project) as session:
        for place in itertools.count():
            for code in ("total = 0", "total = 0; open('kept', 'a').write('.')"):
                assert session.run(code).ok
            if action == "redo":
                engine(session, "undo")
            sent = itertools.count(-place)
            trap.set(lambda _, sent=sent: next(sent) == 0, role)
            with suppress(UndoError):
                ACTIONS[action](session)
            was_sprung = trap.clear()
            for _ in range(2):  # The host may hear of the death only as the next cell begins.
                if (result := session.run("1 + 1")).ok:
                    break
                assert result.error.ename == "WorkerDied"
            assert result.value == 2
            if not was_sprung:
                break
    print(place, "kills")
    assert place > 1
