"""A kernel's process is killed at a random moment of a question, an undo, an install or a pause.

No file is damaged, no process is left, every request gets a reply while the host lives, and the
next cell works. `-s` shows the counts, and `PYSB_TEST_SEED` chooses other moments.
"""

import json
import os
import random
import time
from pathlib import Path

import pytest

from pysb_kernel.cli import main
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.store.packages import Layer
from tests.support.debugging import Debugger, Subshell
from tests.support.kernels import kernel_in, wait_until
from tests.support.killing import Killer
from tests.support.network import tcp_server, web
from tests.support.packages import package_index, wheel, without_the_users_indexes
from tests.support.person import Person, make_home

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


class Work:
    """What a person does in each round: `prepare`, then `act`, which the kill hits."""

    def __init__(self, project, chooser):
        self.project, self.chooser, self.number = project, chooser, 0

    def start(self, kernel):
        self.kernel, self.person = kernel, Person(kernel)

    def prepare(self):
        """Return the name of the action, by which its usual time is known."""

    def request(self, op, **fields):
        answer = self.person.request(op, **fields)
        assert "The host failed" not in answer.get("message", ""), answer
        return answer

    def run(self, code, scope="session"):
        """A cell may fail for the kill, but not for a fault of the host's."""
        ran, _ = self.person.run(code, lambda asked: self.answer(asked, scope))
        assert "pysb" in ran.reply["metadata"], ran.content
        return ran

    def answer(self, asked, scope):
        return self.request("accept", id=asked["id"], scope=scope, choice=0)

    def check_files(self, *, host_lives):
        pass

    def check_kernel(self):
        pass


class Questions(Work):
    def prepare(self):
        (folder := self.project.parent / f"outside{self.number}").mkdir()
        (folder / "notes.txt").write_text("notes")
        self.code = (
            f"import urllib.request\nnotes = open('{folder}/notes.txt').read()\n"
            f"urllib.request.urlopen('http://127.0.0.1:{self.port}/').close()\nnotes"
        )
        self.before, self.name, self.is_saved = self.saved(), folder.name, False

    def act(self):
        self.run(self.code, "saved")

    def answer(self, asked, scope):
        time.sleep(0.05)  # The person reads it.
        is_for_the_file = asked["kind"] == "file"
        answer = super().answer(asked, scope if is_for_the_file else "once")
        self.is_saved |= is_for_the_file and answer["op"] == "accepted"

    def saved(self):
        """What a new kernel would allow. A file that had lost its trust would allow nothing."""
        resolver = ProfileResolver(self.project, os.environ)
        resolver.refresh()
        resolver.close()
        return {path for path in resolver.default().files.exposed if "outside" in path}

    def check_files(self, *, host_lives):
        assert self.before <= (now := self.saved())
        assert all(self.name in path for path in now - self.before)
        assert now != self.before or not self.is_saved

    def check_kernel(self):
        assert self.run(self.code, "saved").result == "'notes'"


CHANGE = """
import os, pathlib
state = N
work = pathlib.Path('work')
for path in sorted(work.glob('kept*')):
    path.write_text(f'{path.name} in state N ' * (500 + 700 * (N % 3)))
for path in sorted(work.glob('passing*')):
    path.unlink()
for number in range(8):
    (work / f'passing{number}-N').write_text('N' * 5000)
(work / 'new').write_text('N'); os.replace(work / 'new', work / 'replaced')
next(work.glob('folder*')).rename(work / 'folderN')
"""


class Undoing(Work):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        (self.project / "work/folder").mkdir(parents=True)
        for name in ("folder/inner", *(f"kept{number}" for number in range(20))):
            (self.project / "work" / name).write_text(name)

    def files(self):
        paths = (self.project / "work").rglob("*")
        return {path: path.is_file() and hash(path.read_bytes()) for path in paths}

    def prepare(self):
        assert self.run("state = -1; open('work/first', 'w').close()").ok
        self.code, self.before = CHANGE.replace("N", str(self.number)), self.files()
        self.action, self.answered = ("cell", "undo", "redo")[self.number % 3], None
        if self.action != "cell":
            assert self.run(self.code).ok
            self.after = self.files()
        if self.action == "redo":
            assert self.request("undo")["op"] == "undone"
        return self.action

    def act(self):
        self.answered = self.run(self.code) if self.action == "cell" else self.request(self.action)

    def check_files(self, *, host_lives):
        if self.action == "cell":
            if self.files() != self.before:
                assert main(["undo", "--files", str(self.project)]) == 0
            assert self.files() == self.before
            return
        start, goal = (self.after, self.before)[:: 1 if self.action == "undo" else -1]
        if self.answered:
            assert self.files() == (start if self.answered["op"] == "error" else goal)
        elif self.files() not in (start, goal):
            assert main(["undo", "--files", str(self.project)]) == 0
            assert self.files() == goal

    def check_kernel(self):
        """The variables go with the files, unless the person was told of their loss."""
        if self.action != "cell" and self.answered and not self.was_told:
            is_done = self.files() == self.after
            if not self.answered.get("lost") and "died" not in self.answered.get("message", ""):
                assert self.run("state").result == str(self.number if is_done else -1)


class Installing(Work):
    def prepare(self):
        self.name = f"package{self.number}"
        modules = {f"{self.name}_parts/part{number}.py": "x = 1\n" * 99 for number in range(20)}
        self.index.publish(*wheel(self.name, files=modules))
        self.layer = Layer.of(self.project, os.environ)
        self.before, self.ran = self.layer.packages(), None

    def act(self):
        self.ran = self.run(f"%pip install {self.name}")

    def check_files(self, *, host_lives):
        assert self.layer.serve(make=True)  # As a new kernel does.
        assert {*self.layer.packages()} - {f"{self.name}==1.0"} == {*self.before}
        for record in Path(self.layer.current).glob("lib/*/site-packages/*/RECORD"):
            for line in record.read_text().splitlines():
                path, _, size = line.split(",")
                found = (record.parent.parent / path).stat().st_size
                assert size in ("", str(found)) or "/bin/" in path  # Its first line is rewritten.
        if self.ran and self.ran.ok and "Killed" not in self.ran.text():  # the shell's word
            has_failed = "packages are as they were" in self.ran.text()
            assert has_failed == (self.layer.packages() == self.before), self.ran.text()

    def check_kernel(self):
        names = [package.partition("=")[0] for package in self.layer.packages()]
        assert self.run(f"import {', '.join(['os', *names])}").ok


PAUSING = "def double(n):\n    twice = 2 * n\n    return twice\na = 1\nb = double(a)\nc = b + 1\nc"


class Debugging(Work):
    def start(self, kernel):
        super().start(kernel)
        self.debugger, self.subshell = Debugger(kernel).attach(), Subshell(kernel)

    def ask(self, command, **arguments):
        response = self.debugger.ask(command, **arguments)
        assert response.get("type") == "response", response
        return response["body"]

    def has_paused(self, running):
        """Wait for that, or for the cell's end."""
        seen, index = self.kernel.seen, 0
        while True:
            if index == len(seen):
                seen.append(self.kernel.client.get_iopub_msg(timeout=90))
            content, parent = seen[index]["content"], seen[index]["parent_header"].get("msg_id")
            if content.get("event") == "stopped":
                del seen[index]
                return True
            if parent == running and content.get("execution_state") == "idle":
                return False
            index += 1

    def act(self):
        self.kernel.seen.clear()
        path = self.ask("dumpCell", code=PAUSING)["sourcePath"]
        self.ask("setBreakpoints", source={"path": path}, breakpoints=[{"line": 4}])
        running, self.pauses = self.kernel.client.execute(PAUSING, allow_stdin=False), []
        for command in ("next", "stepIn", "next", "stepOut", "continue"):
            if not self.has_paused(running):
                break
            for frame in self.ask("stackTrace", threadId=1).get("stackFrames", [])[:1]:
                self.pauses.append(frame["line"])
                self.ask("scopes", frameId=frame["id"])
                self.ask("evaluate", expression="1 + 1", frameId=frame["id"], context="repl")
            if command == "stepIn":
                self.subshell.run("1 + 1")
            self.ask(command, threadId=1)
        self.ran = self.kernel.finish(running)
        assert "pysb" in self.ran.reply["metadata"], self.ran.content
        self.ask("inspectVariables")

    def check_kernel(self):
        assert self.ask("debugInfo")["stoppedThreads"] == []
        self.act()
        assert (self.pauses, self.ran.result) == ([4, 5, 2, 3, 5], "3")


def check_the_state_folder(state):
    for log in state.glob("log/*.jsonl"):
        assert all(map(json.loads, log.read_text().splitlines()))
    for pattern in ("trust/*.json", "trust/*.rules", "undo/*/*.step", "undo/*/position"):
        assert all(json.loads(path.read_text()) for path in state.glob(pattern))


def run_the_next_cell(work, counts):
    """The news of a death may reach the host only once that cell has begun."""
    ran = work.run("1 + 1")
    work.was_told = bool(ran.text("stderr")) or not ran.ok
    if not ran.ok:
        assert ran.content["ename"] == "WorkerDied", ran.content
        counts["seen by the next cell"] += 1
        ran = work.run("1 + 1")
    assert ran.result == "2"


@pytest.mark.parametrize(
    ("kind", "count"), [(Questions, 100), (Undoing, 150), (Installing, 40), (Debugging, 60)]
)
def test_a_kill_damages_no_file_and_leaves_no_process_and_no_request(
    kind, count, tmp_path, monkeypatch
):
    count = int(os.environ.get("PYSB_TEST_KILLS", count))
    chooser = random.Random(int(os.environ.get("PYSB_TEST_SEED", 0)))
    _, project = make_home(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(os, "environ", without_the_users_indexes(tmp_path))
    work, killer, seconds = kind(project, chooser), Killer(chooser), {}
    kills = 0
    with package_index(tmp_path) as work.index, tcp_server(web(project)) as site:
        work.port = site.port
        os.environ |= {"PIP_INDEX_URL": work.index.url, "TMPDIR": str(tmp_path / "tmp")}
        while kills < count:
            with kernel_in(project) as kernel:
                killer.watch(kernel)
                work.start(kernel)
                host_lives = True
                while host_lives and kills < count:
                    work.number += 1
                    action, start = work.prepare(), time.monotonic()
                    if action not in seconds or work.number % 10 < 1 or work.number == 2:
                        work.act()
                        seconds[action] = time.monotonic() - start
                        continue
                    host_lives, kills = killer.during(work.act, seconds[action]), kills + 1
                    print(work.number, action, killer.last)
                    work.check_files(host_lives=host_lives)
                    check_the_state_folder(tmp_path / "state/pysb-kernel")
                    if host_lives:
                        run_the_next_cell(work, killer.counts)
                        work.check_kernel()
                killer.strays()
            wait_until(lambda: not killer.strays(), "every process to end")
    assert [path for path in (tmp_path / "tmp").rglob("*") if path.is_file()] == []
    print(f"\n{kind.__name__}, {kills} kills:", dict(killer.counts))
