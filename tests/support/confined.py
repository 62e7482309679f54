"""Drives a real confinement from plain tests. Its worker is bare Python, with no guard of ours."""

import asyncio
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.profile import Profile
from pysb_kernel.profiles.protected_paths import find_protected
from pysb_kernel.session.confinement.interface import Launch
from pysb_kernel.session.launch import start
from pysb_providers.linux.numbers import native

#: Set it to run the same tests under another provider.
PROVIDER = os.environ.get("PYSB_TEST_PROVIDER", "landlock")
PATIENCE = 90

_WORKER = """
import ast, ctypes, errno, fcntl, json, mmap, os, signal, socket, struct, subprocess, sys
import threading, time, traceback

libc = ctypes.CDLL(None, use_errno=True)
NUMBERS = json.loads(sys.argv[1])
TMP = os.environ["TMPDIR"]

def call(name, *args):
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in args]
    result = libc.syscall(NUMBERS.get(name, name), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), name)
    return result

def sh(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    if done.returncode:
        raise OSError(errno.ECHILD, done.stderr)
    return done.stdout

def write(path, text="x"):
    with open(path, "w") as file:
        file.write(text)

def fork_worker():
    channel = socket.recv_fds(socket.socket(fileno=os.dup(4)), 1, 1)[1][0]
    if os.fork() == 0:
        os.write(channel, b".")
        serve(channel)
    os.close(channel)

def serve(channel):
    for line in open(channel, closefd=False):
        try:
            if os.stat(".").st_nlink and not os.path.samefile(".", os.getcwd()):
                os.chdir(os.getcwd())  # as the real worker does, where a provider hides
            *body, last = ast.parse(json.loads(line)).body
            body += [] if isinstance(last, ast.Expr) else [last]
            exec(compile(ast.Module(body, []), "<test>", "exec"), globals())
            value = None
            if isinstance(last, ast.Expr):
                value = eval(compile(ast.Expression(last.value), "<test>", "eval"), globals())
            reply = {"value": value}
        except BaseException as error:
            name = errno.errorcode.get(getattr(error, "errno", None), type(error).__name__)
            reply = {"error": name, "trace": traceback.format_exc()}
        os.write(channel, json.dumps(reply, default=repr).encode() + b"\\n")
    os._exit(0)

serve(3)
"""


def profile(
    ro: Iterable[Path] = (), rw: Iterable[Path] = (), ignore: Iterable[str] = (), **rest
) -> Profile:
    paths = (frozenset(map(str, ro)), frozenset(map(str, rw)), frozenset(ignore))
    return Profile("test", files=FileRules(*paths, dotfiles_closed=True), **rest)


def launch(folder: Path, rules: Profile | None = None, **changes) -> Launch:
    return Launch(
        provider=PROVIDER,
        folder=folder,
        argv=[sys.executable, "-P", "-c", _WORKER, json.dumps(native().numbers)],
        environ={"PATH": os.environ["PATH"], "LANG": "C.UTF-8"},
        profile=rules or profile(),
        protected=find_protected(folder, os.environ),
    )._replace(**changes)


def is_alive(pid: int) -> bool:
    return state_of(pid) not in ("", "Z", "X")


def state_of(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return ""


class Worker:
    """Runs source in one confined process."""

    def __init__(self, box: "Box", channel: socket.socket, pid: int) -> None:
        self._box, self.channel, self.pid = box, channel, pid
        self._received = b""

    def send(self, code: str) -> None:
        self.channel.sendall(json.dumps(dedent(code)).encode() + b"\n")

    def receive(self) -> dict:
        self._box.until(self._has_reply)
        line, _, self._received = self._received.partition(b"\n")
        return json.loads(line)

    def run(self, code: str):
        """Return the value of the last expression."""
        self.send(code)
        reply = self.receive()
        assert "error" not in reply, f"{reply['trace']}\n{self._box.refusals[-3:]}"
        return reply["value"]

    def error(self, code: str) -> str | None:
        """Return the name of the errno, or of the exception. ECHILD: a command failed."""
        self.send(code)
        return self.receive().get("error")

    def _has_reply(self) -> bool:
        with suppress(BlockingIOError):
            data = self.channel.recv(2**16, socket.MSG_DONTWAIT)
            assert data, f"the worker ended: {os.read(self._box.confinement.stderr, 2**16)!r}"
            self._received += data
        return b"\n" in self._received


class Box(Worker):
    """A confinement and its first worker. It records every event."""

    def __init__(self, folder: Path, rules: Profile | None = None, **changes) -> None:
        self.folder = folder
        self.refusals, self.breaches, self.exits = [], [], {}
        #: What to answer to a refusal: a bool, or a future of one.
        self.answer: bool | asyncio.Future = False
        self.loop = asyncio.new_event_loop()
        self.confinement = start(launch(folder, rules, **changes))
        self._forks: list[Worker] = []
        super().__init__(self, self.confinement.channel, 0)
        try:
            self.wait(
                self.confinement.attach(self._refused, self._breached, self.exits.__setitem__)
            )
        except BaseException:
            self.close()
            raise
        self.pid = self.confinement.pid

    def __enter__(self) -> "Box":
        return self

    def __exit__(self, *_) -> None:
        self.close()

    def close(self) -> None:
        self.wait(self.confinement.close())
        for worker in (self, *self._forks):
            worker.channel.close()
        os.close(self.confinement.stdout)
        os.close(self.confinement.stderr)
        self.loop.close()

    def wait(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, PATIENCE))

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            self.loop.run_until_complete(asyncio.sleep(0.001))

    def use(self, rules: Profile, *, revoke: bool = False) -> None:
        """Start a cell under this profile, with no event recorded."""
        self.wait(self.confinement.set_profile(rules, revoke=revoke))
        self.confinement.begin_cell()
        self.answer = False
        self.refusals.clear()
        self.breaches.clear()

    def fork(self) -> Worker:
        channel = self.wait(self.confinement.open_channel())
        self.run("fork_worker()")
        self._forks.append(Worker(self, channel, self.wait(self.confinement.claim(channel))))
        return self._forks[-1]

    def shown(self) -> list[tuple[str, str]]:
        return [(refusal.action, refusal.target) for refusal in self.refusals]

    async def _refused(self, refusal, held: bool) -> bool:
        self.refusals.append(refusal)
        return self.answer if isinstance(self.answer, bool) else await self.answer

    def _breached(self, key: str, detail: str) -> None:
        self.breaches.append(key)
