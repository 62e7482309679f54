"""What a person does in a notebook works as on ipykernel, with no denial shown."""

import base64
import json
import re

import pytest
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session

from tests.support.kernels import PATIENCE, kernel_in, make_project

PROFILES = """
profiles:
  wide: {extends: workspace, outputs: trusted}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("experience"), PROFILES)


@pytest.fixture(scope="module")
def kernel(project):
    with kernel_in(project.folder, project.config) as kernel:
        yield kernel


def plain(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


PRINTS = {
    "print": ("print('a', end='|'); print('b')", "a|b\n"),
    "main guard": ("if __name__ == '__main__': print('hi')", "hi\n"),
    "descriptor": ("import os; _ = os.write(1, 'é\\n'.encode())", "é\n"),
    "C library": ("import ctypes; c = ctypes.CDLL(None); c.puts(b'c'); _ = c.fflush(None)", "c\n"),
    "child program": ("import subprocess; _ = subprocess.run(['echo', 'child'])", "child\n"),
    "shell line": ("word = 'x'\n!echo {word}", "x\r\n"),
    "cell magic": ("%%bash\necho bash", "bash\n"),
    "cell magic after the selector": ("%%sandbox notebook\n%%bash\necho bash", "bash\n"),
    "thread": (
        "import threading; t = threading.Thread(target=print, args=['t']); t.start(); t.join()",
        "t\n",
    ),
    "forked child": (
        "import multiprocessing as m; p = m.Process(target=print, args=['p']); p.start(); p.join()",
        "p\n",
    ),
    "many lines": ("for n in range(30_000): print(n)", "".join(f"{n}\n" for n in range(30_000))),
    "a flood under two names for one parent": (
        "import sys\nfor n in range(3000):\n"
        "    if n % 3: sys.stdout.set_thread_parent(sys.stdout.parent_header)\n    print(n)",
        "".join(f"{n}\n" for n in range(3000)),
    ),
    "one long line": ("print('é' * 3_000_000)", "é" * 3_000_000 + "\n"),
    "lone surrogate": ("print('a\\ud800b')", "a\ufffdb\n"),
}


@pytest.mark.parametrize("case", PRINTS)
def test_output_reaches_the_cell(kernel, case):
    code, expected = PRINTS[case]
    ran = kernel.run(code)
    assert (ran.content["status"], ran.denials) == ("ok", [])
    assert ran.text() == expected


def test_a_flood_from_threads_and_signal_handlers_loses_and_repeats_nothing(kernel):
    code = """
        import itertools, signal, sys, threading
        numbers = itertools.count()
        def say(*_): sys.stdout.write(f'{next(numbers)}\\n')
        def flood():
            for _ in range(50_000): say()
        signal.signal(signal.SIGALRM, say); signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        threads = [threading.Thread(target=flood) for _ in range(3)]
        for thread in threads: thread.start()
        flood()
        for thread in threads: thread.join()
        signal.setitimer(signal.ITIMER_REAL, 0)
        next(numbers)
    """
    ran = kernel.run(code)
    assert sorted(map(int, ran.text().split())) == list(range(int(ran.result)))


@pytest.mark.parametrize("thread", ["pysb-streams", "pysb-writer"])
def test_a_finalizer_may_print_in_a_thread_that_sends_output(kernel, thread):
    code = f"""
        import gc, sys, threading, time
        said = []
        def finalize(*_):
            if threading.current_thread().name == {thread!r}:
                said.append(sys.stderr.write('.'))
                sys.stderr.flush()
        usual = gc.get_threshold()
        gc.callbacks.append(finalize); gc.set_threshold(1, 10**6, 10**6)
        for _ in range(20):
            print('x' * 20_000, end='y'); time.sleep(0.03)
        gc.callbacks.remove(finalize); gc.set_threshold(*usual)
        len(said)
    """
    ran = kernel.run(code)
    assert ran.text("stderr").count(".") >= int(ran.result)


RESULTS = {
    "process pool": (
        "from concurrent.futures import ProcessPoolExecutor\n"
        "with ProcessPoolExecutor(2) as pool: out = list(pool.map(abs, [-1, -2, 3]))\nout",
        "[1, 2, 3]",
    ),
    "spawned pool": (
        "import multiprocessing as m\n"
        "with m.get_context('spawn').Pool(1) as pool: out = pool.map(abs, [-4])\nout",
        "[4]",
    ),
    "await": ("import asyncio, time\nawait asyncio.to_thread(time.sleep, 0.05)\n7", "7"),
    "a loop is running": ("import asyncio; asyncio.get_running_loop().is_running()", "True"),
    "captured shell line": ("lines = !echo a; echo b\nlines", "['a', 'b']"),
    "capture": ("%%capture got\nprint(1)", None),
    "shell class": ("type(get_ipython()).__name__", "'ZMQInteractiveShell'"),
    "temporary file": (
        "import tempfile\nwith tempfile.NamedTemporaryFile() as f: n = f.write(b'ab')\nn",
        "2",
    ),
    "source of a function": (
        "import inspect\ndef f(): return 1\ninspect.getsource(f)",
        "'def f(): return 1\\n'",
    ),
}


@pytest.mark.parametrize("case", RESULTS)
def test_ordinary_code_gives_its_result(kernel, case):
    code, expected = RESULTS[case]
    ran = kernel.run(code)
    assert (ran.content["status"], ran.denials) == ("ok", [])
    assert [c["data"]["text/plain"] for c in ran.of("execute_result")] == [expected][
        : bool(expected)
    ]


def test_every_reply_says_how_the_cell_ran(kernel):
    said = kernel.run("%%sandbox wide\nprint('four')").pysb
    assert said["profile"] == "wide"
    assert said["provider"] in ("landlock", "bwrap", "unshare", "firejail", "qemu")
    assert said["usage"]["output"] == 5
    assert said["usage"]["wall_time"] > 0
    assert said["usage"]["peak_memory"] > 10**7


def test_a_task_prints_under_the_cell_that_made_it(kernel):
    first = kernel.start("""
        import asyncio
        go = asyncio.Event()
        async def later():
            await go.wait()
            print('late')
        task = asyncio.create_task(later())
    """)
    kernel.finish(first)
    assert kernel.run("go.set()\nawait task").text() == ""
    kernel.wait_for_text(first, "late")


def test_a_display_can_be_updated(kernel):
    (shown,) = kernel.run("handle = display('a', display_id=True)").of("display_data")
    (update,) = kernel.run("handle.update('b')").of("update_display_data")
    assert update["transient"] == shown["transient"]
    assert update["data"] == {"text/plain": "'b'"}


def test_a_long_display_arrives_whole(kernel):
    ran = kernel.run("display({'text/plain': 'é' * 2_000_000}, raw=True)")
    assert ran.of("display_data")[0]["data"] == {"text/plain": "é" * 2_000_000}


@pytest.mark.parametrize("first_line", ["", "%%sandbox wide\n"])
def test_a_traceback_has_the_cells_frames_and_the_editors_line_numbers(kernel, first_line):
    ran = kernel.run(f"{first_line}def f():\n    1 / 0\nf()")
    text = plain("\n".join(ran.content["traceback"]))
    offset = first_line.count("\n")
    assert re.findall(r"Cell In\[\d+\], line (\d+)", text) == [str(3 + offset), str(2 + offset)]
    assert "pysb_kernel" not in text
    assert ran.of("error")[0]["ename"] == ran.content["ename"] == "ZeroDivisionError"


def test_cells_are_numbered_as_on_ipykernel(kernel):
    count = kernel.run("41").content["execution_count"]
    assert kernel.run("1", silent=True).content["execution_count"] == count
    assert kernel.run("  ").content["execution_count"] == count
    assert (
        kernel.run("%%sandbox untrusted\n5").of("execute_result")[0]["execution_count"] == count + 1
    )
    assert kernel.run(f"Out[{count}], In[{count}], len(In)").result == f"(41, '41', {count + 3})"


def test_input_and_getpass_ask_the_front_end(kernel):
    running = kernel.start("import getpass\ninput('Name? '), getpass.getpass()", allow_stdin=True)
    assert kernel.prompt() == {"prompt": "Name? ", "password": False}
    kernel.client.input("Ada")
    assert kernel.prompt()["password"]
    kernel.client.input("key")
    assert kernel.finish(running).result == "('Ada', 'key')"


def test_input_fails_when_the_front_end_has_no_stdin(kernel):
    assert kernel.run("input()").content["ename"] == "StdinNotImplementedError"


def test_pdb_works_through_input(kernel):
    running = kernel.start("def f(x):\n    breakpoint()\n    return x\nf(73)", allow_stdin=True)
    for command in ("p x + 1", "c"):
        kernel.prompt()
        kernel.client.input(command)
    ran = kernel.finish(running)
    assert ("74" in ran.text(), ran.result, ran.denials) == (True, "73", [])


def test_completion_inspection_and_history(kernel):
    kernel.run("def zebra_crossing():\n    'Look both ways.'")
    assert kernel.request("complete_request", code="zebra_", cursor_pos=6)["matches"] == [
        "zebra_crossing"
    ]
    found = kernel.request("inspect_request", code="zebra_crossing", cursor_pos=3)
    assert "Look both ways." in found["data"]["text/plain"]
    history = kernel.request("history_request", hist_access_type="tail", n=1, raw=True)["history"]
    assert history[0][2].startswith("def zebra_crossing")
    assert kernel.request("is_complete_request", code="if x:")["status"] == "incomplete"
    assert kernel.run("zebra_crossing?").content["payload"][0]["source"] == "page"


def test_matplotlib_draws_inline(kernel):
    ran = kernel.run("%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert ran.denials == []
    assert base64.b64decode(ran.of("display_data")[0]["data"]["image/png"]).startswith(b"\x89PNG")


def test_a_window_is_refused_with_the_way_round(kernel):
    assert "%matplotlib inline" in kernel.run("%gui qt").text("stderr")


def test_widgets_carry_buffers_both_ways(kernel):
    ran = kernel.run("import ipywidgets\nimage = ipywidgets.Image(value=b'\\x89PNG one')\nimage")
    opened = [m for m in ran.messages if m["msg_type"] == "comm_open"][-1]
    assert [bytes(buffer) for buffer in opened["buffers"]] == [b"\x89PNG one"]
    comm_id = opened["content"]["comm_id"]
    assert comm_id in kernel.request("comm_info_request", target_name="jupyter.widget")["comms"]
    kernel.run("image.observe(lambda change: print(bytes(change.new)), 'value')")
    update = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
    sent = kernel.send("comm_msg", {"comm_id": comm_id, "data": update}, [b"two"])
    texts = [m["content"].get("text") for m in kernel.until_idle(sent)]
    assert "b'two'\n" in texts


def test_an_output_widget_captures_between_its_two_messages(kernel):
    kernel.run("import ipywidgets\nout = ipywidgets.Output()")
    ran = kernel.run("print('before')\nwith out: print('inside')\nprint('after')")
    order = [m["content"].get("text", m["msg_type"]) for m in ran.messages[2:-1]]
    assert order == ["before\n", "comm_msg", "inside\n", "comm_msg", "after\n"]


BUSY = {
    "sleep": "import time\nprint('go', flush=True)\ntime.sleep(600)",
    "loop": "print('go', flush=True)\nwhile True: pass",
    "flood": "print('go', flush=True)\nwhile True: print('x')",
    "long displays": "print('go', flush=True)\nwhile True: display('x' * 100_000)",
    "child program": "import subprocess\nsubprocess.run('echo go; sleep 600', shell=True)",
    "await": "import asyncio\nprint('go', flush=True)\nawait asyncio.sleep(600)",
    "loop after await": "await asyncio.sleep(0)\nprint('go', flush=True)\nwhile True: pass",
}


@pytest.mark.parametrize("case", BUSY)
def test_an_interrupt_ends_the_cell_and_keeps_the_variables(kernel, case):
    kernel.run("import asyncio, time; kept = 1")
    running = kernel.start(BUSY[case])
    kernel.wait_for_text(running, "go")
    kernel.manager.interrupt_kernel()
    ran = kernel.finish(running)
    assert ran.content["ename"] in ("KeyboardInterrupt", "CancelledError")
    assert "pysb_kernel" not in "".join(ran.content["traceback"])
    assert kernel.run("kept").result == "1"


def test_an_interrupt_ends_a_wait_for_input(kernel):
    running = kernel.start("input()", allow_stdin=True)
    kernel.prompt()
    kernel.client.control_channel.send(kernel.client.session.msg("interrupt_request", {}))
    assert kernel.finish(running).content["ename"] == "KeyboardInterrupt"
    assert kernel.client.get_control_msg(timeout=30)["content"] == {"status": "ok"}


def test_an_error_aborts_the_cells_queued_behind_it(kernel):
    ids = [kernel.start(code) for code in ("import time; time.sleep(0.5); 1 / 0", "1", "2")]
    assert [kernel.finish(i).content["status"] for i in ids] == ["error", "aborted", "aborted"]
    assert kernel.run("3").result == "3"


def test_the_control_channel_runs_no_cell(kernel):
    request = kernel.client.session.msg("execute_request", {"code": "ran = 1", "silent": False})
    kernel.client.control_channel.send(request)
    assert kernel.client.get_control_msg(timeout=30)["content"]["status"] == "error"
    assert kernel.run("'ran' in dir()").result == "False"


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("execute_request", {"code": 5}),
        ("execute_request", {"code": "1", "user_expressions": 5}),
        ("complete_request", {}),
        ("history_request", {"hist_access_type": []}),
        ("no_such_request", {}),
    ],
)
def test_a_malformed_request_gets_a_reply_and_costs_no_variable(kernel, kind, content):
    kernel.run("kept = 2")
    assert kernel.request(kind, **content)["status"] in ("ok", "error")
    assert kernel.run("kept").result == "2"


@pytest.mark.parametrize("msg_id", [7, ["a"], "\ud800"])
def test_an_odd_message_id_gets_a_reply_and_costs_no_variable(kernel, msg_id):
    kernel.run("kept = 2")
    session = Session(key=kernel.client.session.key, pack=_escaped_json)
    request = session.msg("execute_request", {"code": "print(kept)"})
    request["header"]["msg_id"] = msg_id
    session.send(kernel.client.shell_channel.socket, request)
    assert kernel.client.get_shell_msg(timeout=PATIENCE)["content"]["status"] == "ok"
    assert kernel.run("kept").result == "2"


def _escaped_json(part):
    return json.dumps(part, default=json_default).encode()


def test_pandas_and_friends_work_in_a_writable_folder(kernel, project):
    (project.folder / "local_module.py").write_text("ANSWER = 42\n")
    ran = kernel.run("""
        %%sandbox wide
        import datetime, mmap, os, shutil, sqlite3, tempfile
        import numpy as np, pandas as pd
        import local_module
        os.makedirs('a/b')
        pd.DataFrame({'day': [datetime.date(2024, 1, 2)]}).to_csv('a/b/t.csv', index=False)
        shutil.copytree('a', 'c')
        os.replace('c/b/t.csv', 'c/t.csv')
        shutil.rmtree('a')
        with sqlite3.connect('c/d.db') as db:
            mode = db.execute('pragma journal_mode=wal').fetchone()[0]
            db.execute('create table t as select 1')
        db.close()
        mapped = np.memmap('c/m.bin', dtype='u1', mode='w+', shape=3)
        mapped[:] = 7
        mapped.flush()
        with tempfile.NamedTemporaryFile(dir='.') as file: file.write(b'x')
        mode, local_module.ANSWER, pd.read_csv('c/t.csv').day[0]
    """)
    assert (ran.result, ran.denials) == ("('wal', 42, '2024-01-02')", [])
    assert (project.folder / "c/m.bin").read_bytes() == b"\7\7\7"
    assert not (project.folder / "a").exists()
