"""The journal on a volume of its own, and on a full one. `test_full_disk.py` runs this."""

import os

import pytest

from pysb_kernel import UndoError
from tests.support import random_cells
from tests.support.conformance import allowed
from tests.support.full_disk import filled, small_disk
from tests.support.kernels import make_project
from tests.support.random_cells import tree_of
from tests.support.sessions import session_in

PROFILES = "default: work\nprofiles: {work: {extends: workspace, undo: 10}}"


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        yield disk


def session_with_state_in(disk, project):
    return session_in(project, environ=os.environ | {"XDG_STATE_HOME": str(disk / "state")})


def test_another_volume_takes_copies_and_a_full_one_fails_no_write(disk, tmp_path):
    project = make_project(tmp_path, PROFILES)
    random_cells.fill(folder := project.folder)
    before = tree_of(folder)
    with session_with_state_in(disk, project) as session:
        allowed(session, random_cells.PRELUDE)
        base = session.mark()
        allowed(session, "shutil.rmtree('one'); os.replace('a', 'b'); put('c', 'new')")
        tip, after = session.mark(), tree_of(folder)
        for mark, tree in ((base, before), (tip, after), (base, before)):
            assert not session.rewind(mark).lost and tree_of(folder) == tree
        allowed(session, "log = open('a', 'a')")
        allowed(session, "os.remove('a')")
        assert "must open it again" in " ".join(session.undo().lost)
        with filled(disk, names_too=True):
            result = session.run("put('a', 'written'); os.remove('b')")
            assert result.ok and len(result.changes) == 2
            with pytest.raises(UndoError, match=r"cannot be undone.*disk"):
                session.undo()
        assert (folder / "a").read_text() == "written"


def test_a_cell_that_deletes_a_file_to_make_room_gets_the_room(disk):
    project = make_project(disk, PROFILES)
    (project.folder / "old").write_bytes(bytes(5 * 2**20))
    with session_with_state_in(disk, project) as session:
        allowed(session, "import os; os.remove('old'); open('new', 'wb').write(bytes(5 * 2**20))")
        with pytest.raises(UndoError, match="old cannot be brought back"):
            session.undo()
