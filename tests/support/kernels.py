"""Real kernels behind a real client, and the folders that they run in."""

import os
import queue
import textwrap
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client import KernelManager

DENIAL = "application/vnd.pysb.denial+json"
PATIENCE = float(os.environ.get("PYSB_TEST_PATIENCE", 90))


@dataclass(frozen=True)
class Project:
    """A notebook's folder, a folder beside it with `notes.txt`, and a trusted profile file."""

    folder: Path
    outside: Path
    config: Path

    def configure(self, profiles):
        self.config.write_text("version: 1\n" + textwrap.dedent(profiles))
        return self


def make_project(root, profiles="profiles: {}\n"):
    project = Project(root / "notebook", root / "outside", root / "profiles.yaml")
    project.folder.mkdir()
    project.outside.mkdir()
    (project.outside / "notes.txt").write_text("private notes")
    return project.configure(profiles)


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


@dataclass
class Ran:
    reply: dict
    messages: list = field(default_factory=list)

    @property
    def content(self):
        return self.reply["content"]

    @property
    def ok(self):
        return self.content["status"] == "ok"

    @property
    def pysb(self):
        return self.reply["metadata"]["pysb"]

    @property
    def denials(self):
        return self.pysb["denials"]

    def of(self, kind):
        return [m["content"] for m in self.messages if m["msg_type"] == kind]

    def text(self, name="stdout"):
        return "".join(c["text"] for c in self.of("stream") if c["name"] == name)

    @property
    def result(self):
        assert self.ok, self.content
        return self.of("execute_result")[-1]["data"]["text/plain"]


class Kernel:
    def __init__(self, manager, client):
        self.manager = manager
        self.client = client
        self.seen = []

    @property
    def process(self):
        return psutil.Process(self.manager.provisioner.pid)

    def start(self, code, **options):
        options.setdefault("allow_stdin", False)
        return self.client.execute(textwrap.dedent(code).lstrip("\n"), **options)

    def run(self, code, **options):
        return self.finish(self.start(code, **options))

    def finish(self, msg_id):
        reply = self.reply_to(msg_id)
        return Ran(reply, self.until_idle(msg_id))

    def reply_to(self, msg_id):
        while True:
            reply = self.client.get_shell_msg(timeout=PATIENCE)
            if reply["parent_header"]["msg_id"] == msg_id:
                return reply

    def until_idle(self, msg_id):
        self.wait_for(msg_id, lambda m: m["content"].get("execution_state") == "idle")
        mine = [m for m in self.seen if m["parent_header"].get("msg_id") == msg_id]
        self.seen = [m for m in self.seen if m["parent_header"].get("msg_id") != msg_id]
        return mine

    def wait_for(self, msg_id, fits):
        """Return the first message under that parent that fits."""
        index = 0
        while True:
            if index == len(self.seen):
                self.seen.append(self.client.get_iopub_msg(timeout=PATIENCE))
            message = self.seen[index]
            if message["parent_header"].get("msg_id") == msg_id and fits(message):
                return message
            index += 1

    def wait_for_text(self, msg_id, text):
        return self.wait_for(msg_id, lambda m: text in m["content"].get("text", ""))

    def wait_for_denial(self, msg_id):
        shown = self.wait_for(msg_id, lambda m: DENIAL in m["content"].get("data", {}))
        return shown["content"]["data"][DENIAL]

    def send(self, kind, content, buffers=None, metadata=None):
        message = self.client.session.msg(kind, content, metadata=metadata)
        message["buffers"] = buffers or []
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def request(self, kind, **content):
        return self.finish(self.send(kind, content)).content

    def open_control(self):
        """Open the `pysb` comm. Return a function that sends an operation and gives the answer."""
        comm_id = uuid.uuid4().hex
        opening = {"comm_id": comm_id, "target_name": "pysb", "data": {"version": 1}}
        self.until_idle(self.send("comm_open", opening))

        def operate(**data):
            messages = self.until_idle(self.send("comm_msg", {"comm_id": comm_id, "data": data}))
            return next(m["content"]["data"] for m in messages if m["msg_type"] == "comm_msg")

        operate.comm_id = comm_id
        return operate

    def prompt(self):
        return self.client.get_stdin_msg(timeout=PATIENCE)["content"]

    def has_prompt(self):
        try:
            return bool(self.client.get_stdin_msg(timeout=0))
        except queue.Empty:
            return False


@contextmanager
def kernel_in(folder, config=None, *, name="pysb", env=None, **manager_options):
    environ = os.environ | ({"PYSB_CONFIG": str(config)} if config else {}) | (env or {})
    environ.pop("PYTEST_CURRENT_TEST", None)  # ipykernel captures no descriptors under it
    manager = KernelManager(kernel_name=name, **manager_options)
    manager.start_kernel(cwd=str(folder), env=environ)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=PATIENCE)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        if manager.has_kernel:
            manager.shutdown_kernel(now=not manager.is_alive())
