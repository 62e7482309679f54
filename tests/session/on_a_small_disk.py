"""The notebook, the profile file, the state, the caches and tmp are on one disk, which fills."""

from contextlib import ExitStack

import pytest

from pysb_kernel import ApprovalError, SnapshotError
from tests.support.full_disk import filled, small_disk
from tests.support.kernels import kernel_in, make_project
from tests.support.sessions import session_in, value

PROFILES = """
default: work  # A comment, which must survive.
profiles:
  work: {extends: workspace}
  safe: {extends: workspace, checkpoint: true}
  try: {extends: workspace, state: fork}
  alone: {state: private}
"""
READ_OUTSIDE = "open('../outside/notes.txt').read()"
NO_ROOM = "No space left on device"

pytestmark = pytest.mark.parametrize("names_too", [False, True], ids=["blocks", "inodes"])


@pytest.fixture(params=["landlock", "bwrap"])
def disk(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PYSB_PROVIDER", request.param)
    with small_disk(tmp_path / "disk") as disk:
        for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "TMPDIR"):
            (disk / name).mkdir()
            monkeypatch.setenv(name, str(disk / name))
        yield disk


@pytest.fixture
def project(disk):
    return make_project(disk, PROFILES)


def files_beside(project):
    found = [*project.config.parent.iterdir(), *project.folder.iterdir()]
    return {p: p.read_bytes() for p in found if p.is_file() and not p.name.startswith("ballast")}


def test_a_running_session_says_what_failed_and_carries_on(disk, project, names_too):
    snapshot = project.folder / "work.snapshot"
    with session_in(project) as session:
        session.run("kept = 7")
        session.snapshot(snapshot)
        before = files_beside(project)
        with filled(disk, names_too=names_too):
            refused = session.run(READ_OUTSIDE)
            assert "decision log" in refused.stderr and NO_ROOM in refused.stderr
            assert session.run(READ_OUTSIDE).stderr == ""
            with pytest.raises(ApprovalError, match=NO_ROOM):
                session.accept(refused.denials[0].id, "saved")
            with pytest.raises(SnapshotError, match=NO_ROOM):
                session.snapshot(snapshot)
            assert files_beside(project) == before
            written = session.run("import pathlib; pathlib.Path('new').write_text('text')")
            assert NO_ROOM in written.error.evalue and not written.denials
            assert value(session, "%%sandbox try\nkept") == 7
            assert (
                "rolled back" in session.run("%%sandbox safe\nimport os; os._exit(1)").error.evalue
            )
            private = session.run("%%sandbox alone\n1")
            assert private.ok or NO_ROOM in private.error.evalue
        session.accept(refused.denials[0].id, "saved")
        assert value(session, f"kept, {READ_OUTSIDE}") == (7, "private notes")
        assert value(session, "%%sandbox alone\n1") == 1
    assert "which must survive" in project.config.read_text()
    assert list((disk / "TMPDIR").iterdir()) == []


def test_a_kernel_that_starts_on_it_works_once_there_is_room(disk, project, names_too):
    with ExitStack() as running:
        with filled(disk, names_too=names_too):
            kernel = running.enter_context(kernel_in(project.folder, project.config))
            first = kernel.run("1 + 1")
            assert first.ok or NO_ROOM in first.content["evalue"]
        assert kernel.run("1 + 1").result == "2"
    assert list((disk / "TMPDIR").iterdir()) == []
