"""A person at a real kernel: a client that opens the comm as the extension does, and a project."""

import uuid
from contextlib import contextmanager

from jupyter_client import BlockingKernelClient
from jupyter_client.session import Session

from tests.support.kernels import DENIAL, PATIENCE, Kernel, kernel_in, wait_until


def make_home(root):
    """Return a home, and in it a project with `notebooks`, `data` and `src`."""
    home = root / "home"
    project = home / "proj"
    for name in (".git", "notebooks", "data/raw", "src", "models"):
        (project / name).mkdir(parents=True)
    for number in range(12):
        (project / f"data/raw/{number}.csv").write_text(f"n\n{number}\n")
    return home, project


def environment_of(home):
    return {"HOME": str(home), "XDG_CONFIG_HOME": str(home / ".config")}


class Person:
    def __init__(self, kernel):
        self.kernel, self.comm_id = kernel, uuid.uuid4().hex
        data = {"version": 1, "person": True}
        opening = {"comm_id": self.comm_id, "target_name": "pysb", "data": data}
        kernel.until_idle(kernel.send("comm_open", opening))

    def request(self, op, **fields):
        sent = self.kernel.send("comm_msg", {"comm_id": self.comm_id, "data": fields | {"op": op}})
        messages = self.kernel.until_idle(sent)
        return next(m["content"]["data"] for m in messages if m["msg_type"] == "comm_msg")

    def view(self, denial):
        return self.request("denials", ids=[denial["id"]])["denials"][0]

    def held(self):
        return self.request("denials", ids=self.request("describe")["held"])["denials"]

    def question(self):
        return wait_until(self.held, "a question")[0]

    def allow(self, denial, scope="session", choice=0):
        answer = self.request("accept", id=denial["id"], scope=scope, choice=choice)
        assert answer["op"] == "accepted", answer

    def refuse(self, denial):
        assert self.request("refuse", id=denial["id"])["op"] == "refused"

    def leave(self):
        self.kernel.until_idle(self.kernel.send("comm_close", {"comm_id": self.comm_id}))

    def run(self, code, answer=None):
        """Run a cell, giving `answer` each question. Return the run and the questions."""
        running, asked = self.kernel.start(code, allow_stdin=True), []

        def is_over():
            for denial in self.held()[:1]:
                asked.append(denial)
                (answer or self.allow)(denial)
            mine = (m for m in self.kernel.seen if m["parent_header"].get("msg_id") == running)
            return any(m["content"].get("execution_state") == "idle" for m in mine)

        wait_until(is_over, "the cell's end")
        return self.kernel.finish(running), asked

    def forget_grants(self):
        for grant in self.request("describe")["grants"]:
            self.request("revoke", **grant)


@contextmanager
def person_in(folder, home, config=None):
    with kernel_in(folder, config, env=environment_of(home)) as kernel:
        yield Person(kernel)


@contextmanager
def another_client(kernel):
    """A second client of the same kernel, with a session id of its own."""
    client = BlockingKernelClient(session=Session())
    client.load_connection_info(kernel.manager.get_connection_info())
    client.start_channels()
    try:
        client.wait_for_ready(timeout=PATIENCE)
        yield Kernel(kernel.manager, client)
    finally:
        client.stop_channels()


def cards(ran):
    return [shown["data"][DENIAL] for shown in ran.of("display_data") if DENIAL in shown["data"]]
