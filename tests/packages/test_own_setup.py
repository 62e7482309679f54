"""The person's matplotlib styles, Git identity and IPython start-up files, each by one answer."""

import pytest

from pysb_kernel import Session
from tests.support.conformance import allowed
from tests.support.packages import Person, without_the_users_indexes

GIT = """
[user]
name = Ada \\"A\\" Lovelace
email = ada@example.org
[credential]
helper = store
[includeIf "gitdir:~/work/"]
path = ~/.gitconfig-work
"""


@pytest.fixture
def start(tmp_path):
    environ = without_the_users_indexes(tmp_path)
    del environ["IPYTHONDIR"]

    def start(files, **options):
        for name, text in {**files, "work/a.txt": ""}.items():
            (path := tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return Session(cwd=tmp_path / "home/work", environ=environ, **options)

    return start


def test_a_style_and_the_settings_apply_with_no_restart(start):
    files = {
        ".config/matplotlib/stylelib/mine.mplstyle": "lines.markersize: 9",
        ".config/matplotlib/matplotlibrc": "lines.linewidth: 7",
    }
    with start(files) as session:
        notices = session.run("import matplotlib as m, matplotlib.style").denials
        assert len(notices) == 2
        for notice in notices:
            session.accept(notice.id)
        code = "m.style.use('mine'); m.rcParams['lines.markersize'], m.rcParams['lines.linewidth']"
        assert allowed(session, code) == (9, 7)


def test_git_gets_the_name_and_address_for_this_project_and_nothing_else(start):
    files = {".gitconfig": GIT, ".gitconfig-work": "[user]\nemail = ada@work.example"}
    files |= {
        "work/.git/HEAD": "ref: refs/heads/a",
        "work/.git/refs/a": "",
        "work/.git/objects/a": "",
    }
    commit = "!cd $TMPDIR; git init -q a; cd a; git commit -q --allow-empty -m a 2>/dev/null; "
    commit += "git log --format='%an %ae' | cat; git config --list | cat"
    with start(files) as session:
        (notice,) = session.run(commit).denials
        assert notice.notice and "ada@work.example" in notice.message
        session.accept(notice.id, scope="saved")
    with start({}) as session:
        result = session.run(commit)
    assert 'Ada "A" Lovelace ada@work.example' in result.stdout, result
    assert "helper=store" not in result.stdout and not result.denials


STARTUP = {
    ".ipython/profile_default/startup/00-a.py": "runs = globals().get('runs', 0) + 1\n1 / 0",
    ".ipython/profile_default/startup/10-b.ipy": "later = %pwd\nlater = runs",
}


def test_start_up_files_are_offered_once_and_then_run_once_in_order(start):
    with start(STARTUP, ask=Person(None)) as session:
        (notice,) = session.run("1").denials
        assert notice.notice and allowed(session, "'runs' in dir()") is False
        session.accept(notice.id, scope="saved")
        assert [allowed(session, "runs, later") for _ in range(2)] == [(1, 1), (1, 1)]
    with start({}) as session:
        assert allowed(session, "later") == 1
        assert allowed(session, "'later' in dir()", profile="untrusted") is False


def test_a_program_is_not_offered_them(start):
    with start(STARTUP) as session:
        assert allowed(session, "'runs' in dir()") is False
