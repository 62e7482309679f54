"""A rewind brings back every file as it was, under each provider."""

import os
import random

import pytest

from tests.support import random_cells
from tests.support.conformance import allowed, open_session
from tests.support.kernels import make_project
from tests.support.random_cells import random_cell, tree_of

PROFILES = """
default: work
profiles:
  work: {extends: workspace}
  apart: {extends: untrusted}
"""


@pytest.fixture(scope="module")
def project(provider, tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("undo"), PROFILES)
    random_cells.fill(project.folder)
    return project


@pytest.fixture(scope="module")
def session(project, provider):
    with open_session(project, provider) as session:
        allowed(session, random_cells.PRELUDE)
        yield session


@pytest.fixture
def start(session):
    """A mark, to which the session goes back after the test."""
    yield (mark := session.mark())
    session.rewind(mark)
    session.drop_mark(mark)


def files_in(tree):
    return {name: found for name, found in tree.items() if found[1] is not None}


def check_changes(changes, before, after, folder):
    """Each file that differs is listed, or lies in a folder that is listed as renamed."""
    listed = {os.path.relpath(change.path, folder): change.kind for change in changes}
    before, after = files_in(before), files_in(after)
    for name in before.keys() ^ after.keys():
        is_in_listed_folder = any(name.startswith(f"{path}/") for path in listed)
        assert name in listed or is_in_listed_folder, (name, listed)
    for name, kind in listed.items():
        assert kind != "created" or name not in before, (name, listed)
        assert kind != "deleted" or name not in after, (name, listed)


def run_at_random(session, folder, seed, cells):
    chance, story = random.Random(seed), []

    def state():
        return allowed(session, "variables()"), tree_of(folder)

    def marked():
        return state(), session.mark()

    marks = [marked()]
    for _ in range(cells):
        story.append(code := random_cell(chance))
        before, result = tree_of(folder), session.run(code)
        assert result.ok and not result.denials, (code, result.error, result.denials)
        check_changes(result.changes, before, tree_of(folder), folder)
        if chance.random() < 0.4:
            marks.append(marked())
            story.append(f"# mark {marks[-1][1].id}")
        if chance.random() < 0.35:
            (variables, tree), mark = chance.choice(marks)
            story.append(f"# rewind {mark.id}")
            lost = session.rewind(mark).lost
            assert not [why for why in lost if "left alone" in why], "\n".join(story)
            assert tree_of(folder) == tree, "\n".join(story)
            assert allowed(session, "variables()") == variables, "\n".join(story)
        if len(marks) > 6:
            session.drop_mark(marks.pop(chance.randrange(len(marks)))[1])
    for _, mark in marks:
        session.drop_mark(mark)


def test_random_cells_with_random_marks_and_rewinds(session, project, provider, start):
    run_at_random(session, project.folder, provider, 8 if provider == "qemu" else 30)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_more_random_cells(session, project, provider, start, seed):
    run_at_random(session, project.folder, seed, 20 if provider == "qemu" else 100)


def test_a_descriptor_a_map_and_a_database_of_earlier_cells_go_on_working(session, project, start):
    folder = project.folder
    allowed(session, "log = open('a', 'ab', buffering=0); mapped('b'); insert('first')")
    base, before = session.mark(), tree_of(folder)
    result = session.run("log.write(b'more'); maps[0][:5] = b'FIRST'; insert('second')")
    assert {"a", "b", "rows.db-wal"} <= {os.path.basename(each.path) for each in result.changes}
    allowed(session, "for name in ('a', 'b', 'rows.db', 'rows.db-wal'): os.remove(name)")
    allowed(session, "log.write(b'to a file with no name'); maps[0][:5] = b'ghost'")
    session.rewind(base)
    assert tree_of(folder) == before
    assert allowed(session, "maps[0][:5], variables()[-1]") == (b"first", [("first",)])
    base = session.mark()
    result = session.run("log.write(b'again')")
    assert [(each.path, each.kind) for each in result.changes] == [(f"{folder}/a", "modified")]
    assert (folder / "a").read_text() == "first a\nagain"
    session.rewind(base)
    assert tree_of(folder)["a"] == before["a"]


def test_native_code_and_child_programs_are_listed_and_undone(session, project, start):
    before = tree_of(project.folder)
    result = session.run(
        "native('unlink', 'a'); native('truncate', 'big', 1); sh('echo new > c; mv one two')\n"
        "write(os.environ['TMPDIR'] + '/private', ''); write(os.path.expanduser('~/.private'), '')"
    )
    listed = {os.path.relpath(each.path, project.folder): each.kind for each in result.changes}
    expected = {"a": "deleted", "big": "modified", "c": "created"}
    assert listed == expected | {"one": "deleted", "two": "created"}
    session.rewind(start)
    assert tree_of(project.folder) == before


def test_a_private_workers_folder_is_rewound_but_not_listed(project, provider):
    with open_session(project, provider, profile="apart") as session:
        assert not session.run("write('notes', 'first'); os.mkdir('made')").changes
        base = session.mark()
        assert not session.run("write('notes', 'second'); os.rmdir('made'); write('x', '')").changes
        tip = session.mark()
        look = "sorted(os.listdir()), open('notes').read()"
        session.rewind(base)
        assert allowed(session, look) == (["made", "notes"], "first")
        session.rewind(tip)
        assert allowed(session, look) == (["notes", "x"], "second")
