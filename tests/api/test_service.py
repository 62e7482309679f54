"""What a service needs of a session: files in and out, limits, an end, and text for a model."""

import asyncio
import contextvars
import gc
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import nbformat
import PIL.Image
import psutil
import pytest

from pysb_kernel import AsyncSession, SandboxError, Session, UndoError
from pysb_kernel.cli import main
from tests.support.kernels import alive, make_project, wait_until
from tests.support.sessions import run, session_in, value

PROFILES = """
profiles:
  agent: {state: private, expose-ro: [data, ../outside], outputs: text, checkpoint: true}
  writer: {state: private, expose-rw: [out]}
  formulas: {state: private, eval-syntax: [arith]}
  awaiting: {state: private, eval-syntax: [arith, async], eval-call: [tool]}
  undoing: {extends: workspace, undo: 3}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("service"), PROFILES)
    (project.folder / "data").mkdir(exist_ok=True)
    (project.folder / "data/a.csv").write_text("a\n1\n")
    return project


@pytest.fixture(scope="module")
def untrusted(project):
    with session_in(project, profile="untrusted") as session:
        yield session


@pytest.fixture(scope="module")
def session(project):
    with session_in(project) as session:
        yield session


def test_files_go_in_and_out_of_the_private_working_folder(project, untrusted):
    untrusted.put("in/é.csv", b"a,b\n1,2\n")
    result = untrusted.run("open('out.bin', 'wb').write(open('in/é.csv', 'rb').read()[::-1])")
    assert result.ok and not result.denials and not result.changes
    assert untrusted.get("out.bin") == b"\n2,1\nb,a"
    assert {("in", "folder", None), ("out.bin", "file", 8)} <= set(untrusted.files())
    assert not (project.folder / "out.bin").exists()


def test_exposed_paths_keep_their_relative_names(project, session):
    code = "import os; open('new', 'w').close(); sorted(os.listdir('.'))"
    assert value(session, code, profile="agent") == ["data", "new"]
    assert session.get("data/a.csv", profile="agent") == b"a\n1\n"
    assert session.get("../outside/notes.txt", profile="agent") == b"private notes"
    with pytest.raises(OSError) as refused:
        session.put("data/a.csv", "lost", profile="agent")
    assert refused.value.denials[0].target == str(project.folder / "data/a.csv")


def test_a_closed_file_of_the_notebooks_folder_is_a_denial_by_its_relative_name(project):
    (project.folder / "costs.csv").write_text("7")
    with session_in(project, profile="untrusted") as session:
        refused = session.run("open('costs.csv')")
        assert refused.error.ename == "PermissionError"
        assert session.run("open('absent.csv')").error.ename == "FileNotFoundError"
        session.accept(refused.denials[0].id)
        assert value(session, "open('costs.csv').read()") == "7"


def test_opening_the_notebooks_folder_later_keeps_the_private_files(project):
    (project.folder / "rates.csv").write_text("7")
    with session_in(project, profile="untrusted") as session:
        session.put("mine", "kept")
        session.accept(session.run(f"import os; os.listdir({str(project.folder)!r})").denials[0].id)
        assert {"mine", "rates.csv", "data"} <= set(value(session, "os.listdir()"))
        assert (session.get("mine"), session.get("data/a.csv")) == (b"kept", b"a\n1\n")


def test_a_forged_listing_is_an_error(project):
    answers = (
        "[('a',)]",
        "[('a', 'file', '')]",
        "[('a', 'file', 9**9999)]",
        "[('a', '', 1)] * 10**6",
    )
    with session_in(project, profile="untrusted") as session:
        for answer in answers:
            session.run(
                f"import pysb_kernel.worker.files as f; f.listing = lambda *a, **k: {answer}"
            )
            with pytest.raises(OSError, match="changed how"):
                session.files()


def test_a_profile_that_may_write_beside_the_notebook_starts_there(project, session):
    placed = session.put("out/a.txt", "é", profile="writer")
    assert placed == str(project.folder / "out/a.txt") and open(placed).read() == "é"  # noqa: SIM115


def test_the_owners_files_are_not_held_to_the_cells_language(session):
    session.put("a", b"1", profile="formulas")
    assert session.get("a", profile="formulas") == b"1"


def test_no_link_leads_out_even_in_a_race(project):
    secret = project.outside / "notes.txt"
    code = f"""
        import os, threading
        open('real', 'w').write('inside')
        def swap():
            while True:
                for target in ('real', {str(secret)!r}):
                    os.symlink(target, 'next'); os.replace('next', 'link')
        os.symlink({str(secret)!r}, 'link'); (swapper := threading.Thread(target=swap)).start()
    """
    seen = set()
    # Between requests the thread is under the session's own profile, which must let it go on.
    with session_in(project, profile="workspace") as session:
        assert run(session, code).ok
        for _ in range(60):
            try:
                session.put("link", b"inside")
                seen.add(session.get("link"))
            except PermissionError as error:
                seen.add(error.denials[0].target)
        assert value(session, "swapper.is_alive()")
    assert seen and seen <= {b"inside", str(secret)} and secret.read_text() == "private notes"


@pytest.mark.parametrize(
    ("path", "reason"),
    [("missing", "No such file"), (".", "Is a directory"), ("pipe", "regular"), ("huge", "limit")],
)
def test_what_cannot_be_fetched_is_explained(untrusted, path, reason):
    untrusted.run("import os; open('huge', 'w').truncate(6 * 10**8); os.mkfifo('pipe')")
    with pytest.raises(OSError, match=reason):
        untrusted.get(path)
    untrusted.run("os.remove('huge'); os.remove('pipe')")


def test_a_name_that_is_no_function_reaches_nothing_of_the_workers_own(session):
    with pytest.raises(ValueError, match="identifier"):
        session.call("files:get", "/etc/passwd")


def test_marks_bring_back_variables_and_files_in_either_direction(project):
    with session_in(project, profile="undoing") as session:
        session.put("input.csv", b"a,b\n1,2\n")
        base = session.mark()
        result = session.run("x = open('input.csv', 'a').write('3,4\\n')")
        (change,) = result.changes
        assert (change.path, change.kind) == (str(project.folder / "input.csv"), "modified")
        assert "+3,4" in change.diff()
        tip = session.mark()
        session.rewind(base)
        assert session.get("input.csv") == b"a,b\n1,2\n" and not session.run("x").ok
        session.rewind(tip)
        session.run("x = 0")
        session.undo()
        assert session.get("input.csv").endswith(b"3,4\n") and value(session, "x") == 4
        session.drop_mark(base)
        with pytest.raises(UndoError, match="dropped"):
            session.rewind(base)


def test_a_rewind_takes_back_what_was_put_in_a_private_folder(untrusted, session):
    base = untrusted.mark()
    untrusted.put("later", b"")
    untrusted.rewind(base)
    assert "later" not in [entry.name for entry in untrusted.files()]
    with pytest.raises(UndoError, match="undo"):
        untrusted.undo()
    with pytest.raises(UndoError, match="another session"):
        session.rewind(base)


def test_a_timeout_only_shortens_and_keeps_the_variables(untrusted):
    untrusted.run("kept = 1")
    assert untrusted.run("sum(range(10**12))", timeout=0.2).error.ename == "BudgetExceeded"
    assert untrusted.run("kept", timeout=999).usage["limits"]["eval-timeout"] == 30
    assert value(untrusted, "kept") == 1
    with pytest.raises(ValueError, match="above 0"):
        untrusted.run("1", timeout=0)


def test_a_hard_stop_and_a_reset(project):
    with session_in(project, profile="agent") as session, ThreadPoolExecutor(1) as pool:
        session.expose(lambda: "still here", "tool")
        session.run("kept = open('note', 'w').write('a')")
        for end, left in ((session.stop, ["kept"]), (session.reset, [])):
            begun = threading.Event()
            code = "print(flush=True); sum(range(10**12))"
            running = pool.submit(session.run, code, on_output=lambda _, b=begun: b.set())
            assert begun.wait(60)
            end()
            assert running.result(60).error.ename == "WorkerDied"
            assert value(session, "[n for n in dir() if n == 'kept']") == left
        assert [entry.name for entry in session.files()] == ["data"]
        assert value(session, "tool()") == "still here"


def own_processes(before=frozenset()):
    return set(psutil.Process().children(recursive=True)) - before


def test_an_idle_session_expires_but_not_while_it_runs(tmp_path):
    before = own_processes()
    session = Session(cwd=tmp_path, idle_timeout=1)
    assert session.run("import time; time.sleep(1.5)").ok and not session.closed
    own = own_processes(before)
    wait_until(lambda: session.closed and not alive(own))
    with pytest.raises(RuntimeError, match="expired after 1 s"):
        session.run("1")


@pytest.mark.parametrize("loop_runs_on", [True, False])
def test_an_async_session_that_is_dropped_ends_its_processes(tmp_path, loop_runs_on):
    before, held = own_processes(), []

    async def use():
        held.append(AsyncSession(cwd=tmp_path))
        await held[0].run("1")
        own = own_processes(before)
        if loop_runs_on:
            held.clear()
            gc.collect()
            await asyncio.to_thread(wait_until, lambda: not alive(own))
        return own

    own = asyncio.run(use())
    held.clear()
    gc.collect()
    assert own
    wait_until(lambda: not alive(own))


def test_an_async_callback_is_awaited_in_order(untrusted):
    seen = []

    async def on_output(output):
        await asyncio.sleep(0.02 if not seen else 0)
        seen.append(output["data"]["text/plain"])

    untrusted.run("for n in range(3): display(n)", on_output=on_output)
    assert seen == ["0", "1", "2"]


def test_a_value_is_decoded_when_it_is_read_or_can_be_left_out(untrusted, monkeypatch):
    from pysb_kernel.wire import values

    calls, decode = [], values.decode
    monkeypatch.setattr(values, "decode", lambda *a: calls.append(a[0]) or decode(*a))
    result = untrusted.run("list(range(100_000))")
    assert calls == []
    assert result.value == list(range(100_000)) and result.value is result.value
    assert calls == [{"version": 1}]  # Not even its JSON was parsed before.
    assert untrusted.run("[1]", value=False).value is None


def test_tools_behave_as_functions_do(untrusted):
    who = contextvars.ContextVar("who", default="nobody")

    async def search(words: str, limit: int = 3, key: str = "a secret") -> list[str]:
        """Looks things up."""
        return None if not words else [words, who.get(), 1 / limit]

    untrusted.expose(search)
    untrusted.expose(who.get, "caller")
    who.set("ada")
    code = "search('a', 1), await search('b', limit=2), await search(''), await caller()"
    assert value(untrusted, code) == (["a", "ada", 1], ["b", "ada", 0.5], None, "ada")
    code = "try: search('a', 0)\nexcept ToolError as error: print(error)\nhelp(search)"
    said = untrusted.run(code).stdout
    assert "ZeroDivisionError" in said and "Looks things up." in said
    assert "search(words: str, limit: int = 3, key: str = ...) -> list[str]" in said


def test_a_tool_can_be_awaited_under_language_rules(session):
    session.expose(lambda: 2, "tool")
    assert value(session, "tool() + await tool()", profile="awaiting") == 4


TEXTS = {
    "print('a'); display('b'); print('c', file=__import__('sys').stderr); 4": "a\n'b'\nc\n4",
    "print('\\x1b[31mred\\x1b]0;title\\x07\\x08')": "red",
    "for n in range(999): print(f'\\r{n}%', end='', flush=True)": "998%",
    "from IPython.display import *; Markdown('# Hi')": "# Hi",
    "HTML('<b>hi</b>')": "<b>hi</b>",
    "JSON({'a': 1})": '{"a": 1}',
    "display({'image/png': 'not base64'}, raw=True)": "[An image that is damaged]",
    "import pandas as pd; df = pd.DataFrame({'a': [1]})\ndf['Revenue']": (
        "Cell In[N], line 2\n 2 df['Revenue']\nKeyError: 'Revenue'"
    ),
}


@pytest.mark.parametrize("code", TEXTS)
def test_text_is_what_a_model_should_read(session, code):
    session.run("from IPython.display import HTML, JSON")
    result = session.run(code)
    assert result.text == TEXTS[code].replace("[N]", f"[{result.execution_count}]")


@pytest.mark.parametrize(
    ("code", "part"),
    [
        ("len?", "Return the number of items"),
        ("1 +* 2", "1 +* 2"),
        ("import plotly.graph_objects as go; go.Figure().show('plotly_mimetype')", "plotly"),
        ("from IPython.display import SVG; SVG('<svg><circle r=\"1\"/></svg>')", "circle"),
    ],
)
def test_text_names_what_has_no_plain_form(session, code, part):
    assert part in session.run(code).text


def test_refusals_are_told_briefly_and_only_where_they_cost_something(untrusted):
    assert untrusted.run("import pandas as pd; pd.DataFrame({'a': [1]})").text == "   a\n0  1"
    assert "Refused" in untrusted.run("from IPython.display import HTML; HTML('<b>a</b>')").text
    told = untrusted.run("open('/tmp/pysb-test-r.csv', 'w')").text
    assert "tempfile.gettempdir()" in told and "expose-rw" not in told
    code = "for n in range(300):\n  try: open(f'/var/{n}', 'w')\n  except OSError: pass"
    told = untrusted.run(code).text
    assert len(told) < 2000 and "more refusals" in told


def test_each_picture_comes_once_under_its_true_type(untrusted):
    code = """
        import base64, io, PIL.Image
        picture = PIL.Image.new('RGB', (3, 2)); display(picture)
        picture.save(saved := io.BytesIO(), 'JPEG')
        for data in (base64.b64encode(saved.getvalue()).decode(), 'AAAA', '!'):
            display({'image/png': data}, raw=True)
    """
    images = run(untrusted, code).images
    assert [mime for mime, _ in images] == ["image/png", "image/jpeg"]
    assert PIL.Image.open(io.BytesIO(images[0][1])).size == (3, 2)


def test_the_transcript_is_a_notebook(tmp_path):
    with Session(profile="untrusted", cwd=tmp_path) as session:
        session.put("a.txt", "hi")
        session.run("print(open('a.txt').read())")
        session.run("1 / 0")
        session.save_notebook(tmp_path / "transcript.ipynb")
    notebook = nbformat.read(tmp_path / "transcript.ipynb", 4)
    nbformat.validate(notebook)
    note, first, second = notebook.cells
    assert "a.txt" in note.source and first.outputs[0].text == "hi\n"
    assert second.outputs[0].ename == "ZeroDivisionError" and second.execution_count == 2


def test_a_transcript_cannot_outgrow_what_was_sent(tmp_path, monkeypatch):
    monkeypatch.setattr("pysb_kernel.api.transcript.MAX_BYTES", 10**6)
    repeated = "for _ in range(99): shown = display(1, display_id='a')\nshown.update('x' * 10**5)"
    nested = (
        "a = [0] * 30_000\nfor _ in range(25): a = [a]\ndisplay({'application/json': a}, raw=True)"
    )
    with Session(cwd=tmp_path) as session:
        assert session.run(repeated).ok and session.run(nested).outputs[0]["data"]
        session.save_notebook(tmp_path / "transcript.ipynb")
    assert 60_000 < (tmp_path / "transcript.ipynb").stat().st_size < 200_000


def test_a_refused_file_is_an_error_with_its_rule(project, session):
    with pytest.raises(SandboxError, match="expose-rw"):
        session.put("made.txt", b"")
    assert not os.path.exists(project.folder / "made.txt")


@pytest.mark.parametrize(("hosts", "is_told"), [("127.0.0.1", True), ("127.0.0.1:8000", False)])
def test_a_secret_for_another_port_is_pointed_out(tmp_path, capsys, hosts, is_told):
    keys = f"{{net: ['127.0.0.1:8000'], secrets: {{KEY: {{hosts: ['{hosts}']}}}}}}"
    project = make_project(tmp_path, f"profiles: {{p: {keys}}}")
    assert main(["check", str(project.config)]) == 0
    with session_in(project, profile="p", environ=os.environ | {"KEY": "k"}) as session:
        told = ["".join(capsys.readouterr()), session.run("1").stderr]
    assert ["would get its placeholder" in text for text in told] == [is_told] * 2
