"""The journal on a volume that has reflinks. `test_journal_reflinks.py` runs this."""

import os

import pytest

from pysb_kernel.broker.journal.keeping import MAX_FILE_BYTES
from tests.conformance.test_undo_files import run_at_random
from tests.support import random_cells
from tests.support.conformance import allowed
from tests.support.kernels import make_project
from tests.support.sessions import session_in

PROFILES = "default: work\nprofiles: {work: {extends: workspace, undo: 10}}"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "notebook"


@pytest.fixture
def session(tmp_path, folder):
    project = make_project(tmp_path, PROFILES)
    random_cells.fill(folder)
    environ = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
    with session_in(project, environ=environ) as session:
        allowed(session, random_cells.PRELUDE)
        yield session


def test_random_cells(session, folder):
    run_at_random(session, folder, 0, 60)


def test_a_file_that_is_too_large_to_copy_comes_back_and_takes_no_room(session, folder):
    def ends():
        with open(folder / "big", "rb") as file:
            return file.read(5), file.seek(-5, os.SEEK_END) + 5, file.read()

    def free():
        os.sync()
        return (volume := os.statvfs(folder)).f_bavail * volume.f_frsize

    with open(folder / "big", "wb") as file:
        file.write(b"first" * 2**23)
        file.seek(MAX_FILE_BYTES)
        file.write(b"final")
    room, first = free(), ends()
    allowed(session, "mapped('big')")
    for code in ("maps[0][:5] = b'FIRST'", "put('big', 'longer', 'a')", "put('big', 'short')"):
        base = session.mark()
        allowed(session, code)
        tip, changed = session.mark(), ends()
        assert changed != first
        for mark, wanted in ((base, first), (tip, changed), (base, first)):
            assert not session.rewind(mark).lost and ends() == wanted
            assert allowed(session, "maps[0][:5]") == wanted[0]
        assert room - free() < 2**24, code
