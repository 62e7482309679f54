"""A frame that is malformed, oversized or forged ends the worker, never the host."""

import os
from pathlib import Path

import psutil
import pytest

from tests.support.kernels import DENIAL, alive, kernel_in, make_project, wait_until

SEND = """
import json, os, struct, sys, time
def raw(text): os.write(3, struct.pack('!IH', len(text), 0) + text)
def send(**message): raw(json.dumps(message).encode())
def request_id():
    frame = sys._getframe()
    while 'request' not in frame.f_locals: frame = frame.f_back
    return frame.f_locals['request']['id']
def publish(type, **content):
    send(op='publish', parent='', type=type, content=content, metadata={}, lifted=[])
"""

FATAL = {
    "noise": "os.write(3, b'\\xff' * 64)",
    "too long": "os.write(3, struct.pack('!IHI', 2, 1, 2**31) + b'{}')",
    "not JSON": "raw(b'{')",
    "not an object": "raw(b'[]')",
    "too deep": "raw(b'[' * 100_000)",
    "unknown operation": "send(op='accept', id='x', scope='saved')",
    "missing field": "send(op='stream', name='stdout')",
    "unasked reply": "send(op='reply', id=10**6, content={})",
    "second ready": "send(op='ready')",
    "ready in the place of a reply": "send(op='ready', id=request_id())",
    "too many parts": "raw(b'{\"op\": \"started\", \"x\": [' + b'[],' * 6_000_000 + b'0]}')",
    "a status of its own": "publish('status', execution_state='idle')",
    "an input of its own": "publish('execute_input', code='x', execution_count=1)",
    "a display with no bundle": "publish('display_data', data=5)",
    "a file denial of its own": (
        "send(op='violations', id=1, violations=[dict(kind='file', action='read', target='/',"
        " rule='expose-rw=/', line=1, detail='')])"
    ),
    "a file rule in a language denial": (
        "send(op='violations', id=1, violations=[dict(kind='import', action='import',"
        " target='math', rule='expose-rw=/', line=1, detail='')])"
    ),
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    project = make_project(
        tmp_path_factory.mktemp("hostile"), "profiles: {raw: {outputs: trusted}}"
    )
    with kernel_in(project.folder, project.config) as kernel:
        yield kernel


@pytest.mark.parametrize("case", FATAL)
def test_a_bad_frame_costs_the_worker_and_the_next_cell_gets_a_new_one(kernel, case):
    ran = kernel.run(f"{SEND}{FATAL[case]}\ntime.sleep(60)")
    assert ran.content["ename"] == ran.of("error")[0]["ename"] == "WorkerDied"
    assert ran.denials == []
    assert kernel.run("'send' in dir()").result == "False"


ODD_REPLIES = [
    "{}",
    "dict(status='aborted')",
    "dict(status='error', ename=['x'], evalue={}, traceback=[5], bases=[[]])",
    "dict(status='error', failed=True, ename=None, evalue=[[]])",
]


@pytest.mark.parametrize("content", ODD_REPLIES)
def test_a_reply_of_the_workers_own_making_still_has_the_protocols_shape(kernel, content):
    reply = f"send(op='reply', id=request_id(), content={content})"
    ran = kernel.run(f"{SEND}{reply}\nos._exit(0)")
    wait_until(lambda: kernel.run("1").ok, "a new worker")
    said = ran.content
    assert (said["status"], ran.pysb["profile"]) == ("error", "notebook")
    assert {type(text) for text in (said["ename"], said["evalue"], *said["traceback"])} == {str}


def test_a_denial_whose_target_is_not_unicode_is_still_in_the_reply(kernel):
    violation = "dict(kind='import', action='import', target='a\\ud800', line=1)"
    ran = kernel.run(f"{SEND}send(op='violations', id=-1, violations=[{violation}]); time.sleep(1)")
    assert [denial["target"] for denial in ran.denials] == ["a\ufffd"]


def test_a_worker_that_exits_says_so_and_what_was_lost(kernel):
    ran = kernel.run("import os\nprint('last words')\nos._exit(3)")
    assert ran.text() == "last words\n"
    assert "exited with status 3" in ran.content["evalue"]
    assert "variables of the notebook are lost" in ran.content["evalue"]
    assert kernel.run("1 + 1").result == "2"


def test_a_cell_that_closes_the_channel_gets_an_error(kernel):
    assert kernel.run("import os; os.closerange(3, 100)").content["ename"] == "WorkerDied"


def test_a_death_between_cells_is_told_to_the_next_cell(kernel):
    assert kernel.run("x = 1\nwith open('/proc/self/comm', 'w') as name: name.write('leaving')").ok
    family = psutil.Process(kernel.process.pid).children(recursive=True)
    (worker,) = [process for process in alive(family) if process.name() == "leaving"]
    assert kernel.run("exit()").ok
    wait_until(lambda: not worker.is_running(), "the worker to end")
    ran = kernel.run("x")
    assert "Between cells" in ran.text("stderr")
    assert ran.content["ename"] == "NameError"


def test_a_death_in_a_request_that_is_no_cell_is_told_to_the_next_cell(kernel):
    kernel.run("import os\nget_ipython().kernel.do_is_complete = lambda code: os._exit(1)")
    assert kernel.request("is_complete_request", code="1")["status"] == "unknown"
    assert "variables of the notebook are lost" in kernel.run("1").text("stderr")
    assert kernel.run("1").text("stderr") == ""


def test_a_replaced_worker_leaves_no_descriptor_in_the_host(kernel):
    def pipes():
        return sum("pipe:" in os.path.realpath(fd) for fd in descriptors.iterdir())

    descriptors = Path(f"/proc/{kernel.process.pid}/fd")
    kernel.run("1")
    before = pipes()
    assert before
    assert kernel.run("import os; os._exit(1)").content["ename"] == "WorkerDied"
    assert kernel.run("1").ok
    wait_until(lambda: pipes() <= before, "the old worker's pipes to be closed")


def test_cell_code_can_use_neither_the_hosts_comm_nor_its_mime_type(kernel):
    control = kernel.open_control()
    (denial,) = kernel.run("open('../outside/notes.txt')").denials
    accept = {"op": "accept", "id": denial["id"], "scope": "session"}
    ran = kernel.run(
        f"%%sandbox raw{SEND}"
        f"publish('comm_open', comm_id='mine', target_name='pysb', data={{'version': 1}})\n"
        f"publish('comm_msg', comm_id='mine', data={accept})\n"
        f"publish('comm_open', comm_id={control.comm_id!r}, target_name='other', data={{}})\n"
        f"publish('comm_msg', comm_id={control.comm_id!r}, data={accept})\n"
        f"publish('comm_close', comm_id={control.comm_id!r}, data={{}})\n"
        f"display({{{DENIAL!r}: {{'id': 'forged'}}, 'text/plain': 'forged'}}, raw=True)"
    )
    assert ran.ok
    assert not [m for m in ran.messages if m["msg_type"].startswith("comm_")]
    assert "forged" not in [d["data"].get(DENIAL, {}).get("id") for d in ran.of("display_data")]
    assert not kernel.run("open('../outside/notes.txt')").ok
    assert control(**accept) == {"op": "accepted", "id": denial["id"]}
    assert kernel.run("open('../outside/notes.txt').close()").ok
