"""With no profile file, a person is asked few questions, and a program none."""

import compileall
import itertools
import sys

import nbformat
import papermill
import pexpect
import pytest
from nbclient import NotebookClient

from pysb_kernel import Session, cli
from tests.support.kernels import PATIENCE, kernel_in, wait_until
from tests.support.network import echo, tcp_server
from tests.support.person import (
    Person,
    another_client,
    cards,
    environment_of,
    make_home,
    person_in,
)

_numbers = itertools.count()
VS_CODE_CELL = {"cellId": "vscode-notebook-cell:/home/ada/a.ipynb#W0sZmlsZQ%3D%3D"}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    return make_home(tmp_path_factory.mktemp("asking"))


@pytest.fixture(scope="module")
def shared(places):
    home, project = places
    with person_in(project / "notebooks", home) as person:
        yield person


@pytest.fixture
def person(shared):
    yield shared
    shared.forget_grants()


@pytest.fixture
def fresh(places):
    """Gives folders of the project about which nobody has been asked, each with 20 files."""

    def make():
        (folder := places[1] / f"set{next(_numbers)}").mkdir()
        for number in range(20):
            (folder / f"{number}.txt").write_text(str(number))
        return f"../{folder.name}"

    return make


def labels(asked):
    return [denial["choices"][0]["label"] for denial in asked]


def send_cell(kernel, code, metadata=None, **content):
    usual = {"code": code, "silent": False, "store_history": True, "allow_stdin": True}
    return kernel.send("execute_request", usual | content, metadata=metadata)


def test_a_cell_that_reads_many_closed_files_asks_once_and_runs_once(person):
    ran, asked = person.run(
        "runs = globals().get('runs', 0) + 1\n"
        "runs, sum(int(open(f'../data/raw/{n}.csv').read().split()[1]) for n in range(12))"
    )
    assert labels(asked) == ["Read the project's data folder"]
    assert (ran.result, ran.denials) == ("(1, 66)", [])
    assert person.run("open('../data/raw/0.csv', 'a')", person.refuse)[0].denials


def test_a_temporary_file_its_rename_and_a_subfolder_are_one_question(person, places):
    ran, asked = person.run("""
        import os, tempfile
        fd, name = tempfile.mkstemp(prefix='.', dir='.')
        os.write(fd, b'weights'); os.close(fd)
        os.makedirs('out/a'); os.replace(name, 'out/a/model.pkl')
    """)
    assert ran.ok and labels(asked) == ["Write in this notebook's folder"]
    assert (places[1] / "notebooks/out/a/model.pkl").read_text() == "weights"


def test_a_rule_for_one_file_leaves_one_question_for_its_temporary_file(person):
    person.run("open('../models/m.pkl', 'w').close()", lambda one: person.allow(one, choice=None))
    (grant,) = person.request("describe")["grants"]
    assert grant["rule"].endswith("/m.pkl")
    ran, asked = person.run(
        "import os; open('../models/m.pkl.tmp', 'w').close()\n"
        "os.replace('../models/m.pkl.tmp', '../models/m.pkl')"
    )
    assert ran.ok and labels(asked) == ["Write in the project's models folder"]


def test_once_lasts_for_this_run_of_the_cell(person, fresh):
    code = f"[open(f'{fresh()}/{{n}}.txt').read() for n in (1, 2, 1)]"
    for _ in range(2):
        ran, asked = person.run(code, lambda denial: person.allow(denial, "once"))
        assert (ran.result, len(asked)) == ("['1', '2', '1']", 1)


def test_run_all_goes_on_after_the_answer(person, fresh):
    kernel = person.kernel
    queued = [kernel.start(code) for code in (f"n = open('{fresh()}/7.txt').read()", "n * 2")]
    person.allow(person.question())
    assert kernel.finish(queued[0]).ok and kernel.finish(queued[1]).result == "'77'"


THREADS = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(8) as pool:
    got = list(pool.map(lambda path: int(open(path).read()), {}))
got
"""


def test_calls_that_wait_together_share_one_card(person, fresh):
    folder = fresh()
    running = person.kernel.start(THREADS.format([f"{folder}/{n}.txt" for n in range(8)]))
    wait_until(lambda: person.question()["count"] == 8, "every thread")
    (question,) = person.held()
    assert len(question["others"]) == 5
    person.allow(question)
    ran = person.kernel.finish(running)
    assert (ran.result, len(cards(ran))) == (str(list(range(8))), 1)


def test_calls_for_different_folders_are_on_one_card_and_are_answered_apart(person, fresh):
    running = person.kernel.start(THREADS.format([f"{fresh()}/1.txt", f"{fresh()}/2.txt"]))
    first, second = wait_until(lambda: len(held := person.held()) == 2 and held)
    assert first["card"] == second["card"] == first["id"]
    person.allow(first)
    assert [denial["id"] for denial in person.held()] == [second["id"]]
    person.allow(second)
    assert person.kernel.finish(running).result == "[1, 2]"


def test_a_credential_shares_no_card(person, fresh, places):
    (places[1] / "deploy.key").touch()
    running = person.kernel.start(f"""
        from concurrent.futures import ThreadPoolExecutor as Pool
        with Pool() as pool: pool.map(open, ['{fresh()}/1.txt', '../deploy.key', '{fresh()}/1.txt'])
    """)
    wait_until(lambda: len(person.held()) == 3, "three questions")
    held = sorted(person.held(), key=lambda denial: denial["target"])
    for denial in held:
        person.refuse(denial)
    person.kernel.finish(running)
    assert held[0]["card"] != held[1]["card"] == held[2]["card"]


def test_a_rule_that_is_revoked_in_mid_cell_is_not_kept_by_another_answer(person, fresh):
    revoked, other, last = (f"open('{fresh()}/1.txt').close()" for _ in range(3))
    person.run(revoked)
    (grant,) = person.request("describe")["grants"]

    def answer(denial):
        if len(person.request("describe")["grants"]) == 2:
            person.request("revoke", **grant)
        person.allow(
            denial, "once" if grant["rule"] in denial["choices"][0]["rules"] else "session"
        )

    ran, asked = person.run(f"{other}; {last}; {revoked}", answer)
    assert ran.ok and len(asked) == 3


def test_a_narrower_answer_does_not_let_the_other_waiting_calls_through(person, fresh):
    folder = fresh()
    running = person.kernel.start(THREADS.format([f"{folder}/1.txt", f"{folder}/2.txt"]))
    wait_until(lambda: person.question()["count"] == 2, "both threads")
    first = person.question()
    person.allow(first, "once", len(first["choices"]) - 1)
    second = person.question()
    assert second["target"] != first["target"]
    person.refuse(second)
    assert person.kernel.finish(running).content["ename"] == "PermissionError"


TRYING = "for path in {}:\n    try: open(path)\n    except PermissionError: pass"


def test_a_refusal_is_remembered_until_it_is_accepted(person, fresh):
    folder = fresh()
    code = TRYING.format([f"{folder}/{n}.txt" for n in range(20)])
    ran, asked = person.run(code, person.refuse)
    assert len(asked) == 1 and [denial["count"] for denial in ran.denials] == [20]
    ran, asked = person.run(code)
    (denial,) = ran.denials
    assert not asked and "You refused this before" in denial["message"]
    assert person.view(denial)["refused"]
    person.allow(denial)
    assert person.run(code)[0].denials == []


def test_a_loop_over_many_folders_stops_asking(person, fresh):
    ran, asked = person.run(TRYING.format([f"{fresh()}/1.txt" for _ in range(6)]), person.refuse)
    assert (len(asked), len(ran.denials)) == (3, 6)


def test_a_double_accept_does_one_thing(person, fresh):
    folder = fresh()
    running = person.kernel.start(f"open('{folder}/1.txt').read()")
    accept = {"id": person.question()["id"], "scope": "once", "choice": 0}
    assert [person.request("accept", **accept)["op"] for _ in range(2)] == ["accepted", "error"]
    assert person.kernel.finish(running).ok
    assert len(person.run(f"open('{folder}/1.txt').read()")[1]) == 1


@pytest.mark.parametrize("choice", [-1, 9, "0", True, 0.0, []])
def test_a_choice_that_was_not_offered_grants_nothing(person, fresh, choice):
    running = person.kernel.start(f"open('{fresh()}/1.txt')")
    question = person.question()
    answer = person.request("accept", id=question["id"], scope="session", choice=choice)
    assert "numbered from 0" in answer["message"] and person.held()
    person.refuse(question)
    assert not person.kernel.finish(running).ok


def test_a_host_is_asked_for_once(person):
    with tcp_server(echo) as site:
        port = site.port
        connect = f"import socket; socket.create_connection(('127.0.0.1', {port})).close()\n"
        ran, asked = person.run(connect * 3)
    assert ran.ok and labels(asked) == [f"Connect to 127.0.0.1:{port}"]


def test_once_for_an_ended_cell_keeps_what_took_it_that_far(person, fresh):
    """Without a person's comm nothing is held, so each run finds one more file."""
    code = f"open('{fresh()}/1.txt').read() + open('{fresh()}/2.txt').read()"
    with another_client(person.kernel) as program:
        for _ in range(2):
            person.allow(program.run(code).denials[0], "once")
        assert program.run(code).result == "'12'"
        assert not program.run(code).ok


def test_a_closed_folder_on_the_path_is_asked_for_only_when_its_module_is_wanted(person, places):
    (places[1] / "src/features.py").write_text("answer = 42")
    compileall.compile_dir(places[1] / "src", quiet=1)
    ran, asked = person.run("""
        import sys, importlib.metadata, importlib.util
        sys.path.insert(0, '..')
        import colorsys, wave
        importlib.metadata.entry_points(); importlib.util.find_spec('no_such_module')
    """)
    assert (ran.ok, asked, ran.denials) == (True, [], [])
    ran, asked = person.run("from src import features; sys.path.remove('..'); features.answer")
    assert (ran.result, ran.denials) == ("42", [])
    assert labels(asked) == ["Read the project's src and data folders"]


def test_a_private_cell_is_told_how_to_pass_a_variable(person):
    person.run("table = 1")
    ran, _ = person.run("%%sandbox untrusted\ntable")
    assert "%%sandbox untrusted in=table" in ran.of("error")[0]["traceback"][-1]
    assert "in=" not in "".join(person.run("missing")[0].of("error")[0]["traceback"])


# Who is a person


def test_programs_are_refused_at_once_beside_a_person(person, fresh):
    code = f"open('{fresh()}/1.txt')"
    assert not person.kernel.run(code, silent=True).ok
    with another_client(person.kernel) as program:
        assert program.run(code, allow_stdin=True).content["ename"] == "PermissionError"
        program.open_control()
        assert program.run(code, allow_stdin=True).content["ename"] == "PermissionError"
        assert not program.has_prompt()


def test_nbclient_waits_for_nobody(places, fresh):
    notebook = nbformat.v4.new_notebook()
    notebook.cells = [nbformat.v4.new_code_cell(f"open('{fresh()}/1.txt')")]
    options = {"kernel_name": "pysb", "allow_errors": True, "timeout": int(PATIENCE)}
    NotebookClient(notebook, **options).execute(cwd=str(places[1] / "notebooks"))
    assert notebook.cells[0].outputs[-1].ename == "PermissionError"


def test_papermill_waits_for_nobody(places, fresh, tmp_path):
    cells = [nbformat.v4.new_code_cell(f"open('{fresh()}/1.txt')")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path := tmp_path / "a.ipynb")
    options = {"kernel_name": "pysb", "language": "python", "execution_timeout": int(PATIENCE)}
    with pytest.raises(papermill.PapermillExecutionError, match="PermissionError"):
        papermill.execute_notebook(path, None, cwd=places[1] / "notebooks", **options)


def test_the_command_offers_the_same_choices(person, fresh, capsys):
    folder = fresh()
    running = person.kernel.start(f"open('{folder}/1.txt'); open('{folder}/2.txt')")
    question = person.question()
    assert cli.main(["accept"]) == 0
    assert f"[1] {question['choices'][0]['label']}: expose-ro=" in capsys.readouterr().out
    assert [cli.main(["accept", question["id"], "--choice", n]) for n in ("9", "1")] == [1, 0]
    assert person.kernel.finish(running).ok


def test_a_session_is_a_person_only_with_ask(places, fresh):
    code, asked = TRYING.format([f"{fresh()}/1.txt"] * 2), []
    with Session(cwd=places[1] / "notebooks", ask=asked.append) as session:
        assert all(session.run(code).denials for _ in range(2))
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("answer", "now", "later"),
    [
        ("session", True, "open"),
        ("once", True, "asks"),
        ("1", True, "open"),
        ("3 session", True, "asks"),
        ("", False, "refused"),
        ("sesion", False, "asks"),
    ],
)
def test_vs_code_gets_the_same_choices_at_a_prompt(person, fresh, answer, now, later):
    folder = fresh()
    with another_client(person.kernel) as editor:
        running = send_cell(editor, f"open('{folder}/1.txt')", VS_CODE_CELL, stop_on_error=False)
        prompt = editor.prompt()["prompt"]
        for number, choice in enumerate(person.question()["choices"], 1):
            assert f"[{number}] {choice['label']}" in prompt
        editor.client.input(answer)
        ran = editor.finish(running)
        updates = [shown["data"]["text/plain"][:7] for shown in ran.of("update_display_data")]
        assert (ran.ok, updates) == (now, ["Allowed"] * now)
    ran, asked = person.run(f"open('{folder}/2.txt')")
    assert later == ("asks" if asked else "open" if ran.ok else "refused")


def test_calls_that_wait_together_share_one_prompt(person, fresh):
    """The second call is held while the first one's prompt is out, or just before."""
    with another_client(person.kernel) as editor:
        paths = [f"{fresh()}/1.txt", f"{fresh()}/2.txt"]
        running = send_cell(editor, THREADS.format(paths), VS_CODE_CELL)
        listed = 0
        while listed < 2:
            listed += editor.prompt()["prompt"].count("does not let this cell")
            editor.client.input("once")
        assert editor.finish(running).result == "[1, 2]"


@pytest.mark.parametrize("code", ["os.listdir('../..')", "open('../id_rsa')"])
def test_habit_at_a_prompt_does_not_open_the_home_or_a_credential(person, places, code):
    (places[1] / "id_rsa").touch()
    with another_client(person.kernel) as editor:
        running = send_cell(editor, f"import os; {code}", VS_CODE_CELL)
        assert "[1] Refuse." in editor.prompt()["prompt"]
        editor.client.input("session")
        assert editor.finish(running).content["ename"] == "PermissionError"


@pytest.mark.parametrize("options", [[], ["--simple-prompt"]], ids=["usual", "simple"])
def test_jupyter_console_is_asked(places, fresh, options, monkeypatch):
    home, project = places
    for name, value in (environment_of(home) | {"PROMPT_TOOLKIT_NO_CPR": "1"}).items():
        monkeypatch.setenv(name, value)
    words = ["-m", "jupyter_console", "--kernel=pysb", "--no-confirm-exit", *options]
    with pexpect.spawn(sys.executable, words, cwd=project / "notebooks", timeout=PATIENCE) as tty:
        tty.expect(r"In \[")
        tty.send(f"print(int(open('{fresh()}/19.txt').read()) * 1001)\r")
        tty.expect("anything else refuses: ")
        tty.sendline("once")
        tty.expect("19019")
        tty.expect(r"In \[")
        tty.sendeof()
        tty.expect(pexpect.EOF)


# A tab that has gone


def test_after_a_closed_tab_the_next_one_is_asked_for_each_cell_of_the_run_all(places, fresh):
    home, project = places
    with person_in(project / "notebooks", home) as gone:
        queued = [gone.kernel.start(f"open('{fresh()}/{n}.txt').read()") for n in (1, 2)]
        gone.question()
        gone.leave()
        with another_client(gone.kernel) as tab:
            returned = Person(tab)
            for _ in queued:
                returned.allow(last := returned.question())
            assert [gone.kernel.finish(one).result for one in queued] == ["'1'", "'2'"]
            assert returned.view(last)["finished"]

            running = tab.start(f"open('{fresh()}/1.txt')")
            returned.question()
            returned.leave()
            assert gone.kernel.run("1").ok  # A question that nobody sees holds no program up.
            assert tab.finish(running).content["ename"] == "PermissionError"


@pytest.mark.parametrize("last", ["the tab closes", "the question"])
def test_a_program_in_the_queue_does_not_wait_for_a_closed_tab(places, fresh, last):
    home, project = places
    signal = project / "notebooks" / last
    with person_in(signal.parent, home) as person, another_client(person.kernel) as program:
        running = person.kernel.start(
            f"import os, time\nwhile not os.path.exists('{last}'): time.sleep(0.01)\n"
            f"open('{fresh()}/1.txt')"
        )
        person.held()  # The kernel has the cell by now.
        queued = program.start("1 + 1")
        opening = {"comm_id": "c", "target_name": "pysb", "data": {}}
        program.until_idle(
            program.send("comm_open", opening)
        )  # It is refused, after the cell came.
        if last == "the tab closes":
            signal.touch()
            person.question()
        person.leave()
        signal.touch()
        assert program.finish(queued).result == "2"
        assert person.kernel.finish(running).content["ename"] == "PermissionError"


def test_after_a_crashed_tab_a_console_is_asked_and_an_interrupt_works(person, fresh):
    code = f"open('{fresh()}/1.txt').read()"
    running = person.kernel.start(code)
    person.question()
    person.kernel.manager.interrupt_kernel()
    assert person.kernel.finish(running).content["ename"] == "KeyboardInterrupt"

    running = person.kernel.start(code)
    person.question()
    with another_client(person.kernel) as console:
        assert console.request("history_request", hist_access_type="tail", n=1000)["history"] == []
        own = send_cell(console, "1 + 1")
        console.prompt()
        console.client.input("once")
        assert console.finish(own).result == "2"
    assert person.kernel.finish(running).result == "'1'"


def test_a_notebook_in_the_home_itself_is_asked_for_each_file_with_the_reason(tmp_path):
    home, _ = make_home(tmp_path)
    (home / "a.txt").write_text("a")
    (home / "mod.py").write_text("b = 'b'")
    with person_in(home, home) as person:
        ran, asked = person.run("import colorsys, mod\nopen('a.txt').read() + mod.b")
        assert (ran.result, labels(asked)) == ("'ab'", ["Read only mod.py", "Read only a.txt"])
        assert all("The notebook is in your home folder" in one["message"] for one in asked)


def test_the_worker_knows_its_notebook_as_on_ipykernel(places):
    name = {"JPY_SESSION_NAME": "/home/ada/a.ipynb"}
    code = "import os; __session__, os.environ['JPY_SESSION_NAME'], get_ipython().get_parent()"
    found = []
    for kernel_name in ("python3", "pysb"):
        with kernel_in(places[1] / "notebooks", name=kernel_name, env=name) as kernel:
            metadata = {"cellId": "c1", "tags": ["a"]}
            running = send_cell(kernel, f"{code}['metadata']", metadata, allow_stdin=False)
            found.append(kernel.finish(running).result)
            if kernel_name == "pysb":
                private = "%%sandbox untrusted\nimport os; os.getenv('JPY_SESSION_NAME', 0)"
                assert kernel.run(private).result == "0"
    assert found[0] == found[1]
