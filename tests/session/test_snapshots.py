import os
import subprocess
import sys
from pathlib import Path

import pytest

from pysb_kernel import Session, SnapshotError
from tests.support.kernels import kernel_in, make_project
from tests.support.sessions import session_in, value

PROFILES = "profiles: {wide: {extends: notebook, expose-ro: [../outside]}, bare: {}}\n"
VARIABLES = """
import math, threading
class Account:
    def add(self, n): return n + offset
offset, account, lock, log = 1, Account(), threading.Lock(), open('/dev/null')
rows = alias = [1]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("snapshots"), PROFILES)


@pytest.fixture(scope="module")
def saved(project):
    with session_in(project) as session:
        assert session.run(VARIABLES).ok
        path = project.outside / "one.snapshot"
        return path, session.snapshot(path)


@pytest.fixture(scope="module")
def later(project):
    with session_in(project) as session:
        yield session


def test_what_could_not_be_saved_is_named(saved):
    _, report = saved
    assert set(report.skipped) == {"lock", "log"}
    assert set(report.names) == {
        "math",
        "threading",
        "Account",
        "offset",
        "account",
        "rows",
        "alias",
    }


def test_a_later_session_restores_the_variables(saved, later):
    later.restore(saved[0], profile="bare")
    assert value(later, "account.add(1), rows is alias, math.floor(2.5)") == (2, True, 2)
    assert value(later, "offset = 10; account.add(1)") == 11


def test_a_wider_profile_is_refused(saved, later):
    with pytest.raises(SnapshotError, match='"wide" is wider'):
        later.restore(saved[0], profile="wide")


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-70],
    "one bit": lambda data: data[:-80] + bytes([data[-80] ^ 1]) + data[-79:],
    "another signature": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "something else": lambda data: b"\x80\x05N.",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_snapshot_is_refused_and_changes_nothing(saved, later, tmp_path, damage):
    path = tmp_path / "damaged"
    path.write_bytes(DAMAGE[damage](saved[0].read_bytes()))
    later.run("rows = 'untouched'")
    with pytest.raises(SnapshotError, match="was not restored"):
        later.restore(path)
    assert value(later, "rows") == "untouched"


def test_a_snapshot_under_another_users_key_is_foreign(project, saved, tmp_path):
    environ = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with session_in(project, environ=environ) as other:
        with pytest.raises(SnapshotError, match="foreign"):
            other.restore(saved[0])
        assert "rows" in other.restore(saved[0], foreign=True).names


def test_a_version_1_snapshot_from_another_machine_opens_as_foreign(later):
    path = Path(__file__).with_name("version-1.snapshot")
    with pytest.raises(SnapshotError, match="foreign"):
        later.restore(path, profile="untrusted")
    assert later.restore(path, profile="untrusted", foreign=True).names == ["table"]
    assert value(later, "table", profile="untrusted") == {"a": [1, 2.5, None]}


def test_the_command_carries_variables_across_a_restart(tmp_path):
    def snapshot(action):
        argv = [sys.executable, "-P", "-m", "pysb_kernel.cli", "snapshot", action, "state"]
        return subprocess.check_output(argv, cwd=tmp_path, env=os.environ, text=True)

    with kernel_in(tmp_path) as kernel:
        kernel.run("x = 5; g = (n for n in [])")
        assert "Not saved: g" in snapshot("save")
        kernel.manager.restart_kernel()
        kernel.client.wait_for_ready(timeout=60)
        assert snapshot("restore") == "Restored x\n"
        assert kernel.run("x").result == "5"


def test_a_snapshot_carries_the_private_working_folder(project, later, tmp_path):
    with session_in(project, profile="untrusted") as first:
        first.put("out/a.bin", b"\0\1")
        first.run("import os; os.chmod('out/a.bin', 0o750); os.mkdir('empty')")
        first.snapshot(tmp_path / "saved")
    assert later.restore(tmp_path / "saved", profile="untrusted").skipped == {}
    code = "open('out/a.bin', 'rb').read(), os.stat('out/a.bin').st_mode % 512, os.listdir('empty')"
    assert value(later, code, profile="untrusted") == (b"\0\1", 0o750, [])


def test_a_version_2_snapshot_opens_with_its_files_and_submodules(project):
    with session_in(project, profile="untrusted") as session:
        session.restore(Path(__file__).with_name("version-2.snapshot"), foreign=True)
        assert value(session, "table, xml.dom.minidom.__name__") == ({"a": [1]}, "xml.dom.minidom")
        assert session.get("out/a.txt") == b"kept"


def test_a_higher_limit_does_not_stand_in_the_way(tmp_path):
    project = make_project(tmp_path, "profiles: {p: {eval-timeout: 20s, max-memory: 2GB}}")
    with session_in(project, profile="p") as session:
        session.run("x = 1")
        session.snapshot(tmp_path / "saved")
        project.config.write_text("profiles: {p: {eval-timeout: 60s}}")
        assert session.restore(tmp_path / "saved").names == ["x"]


def test_only_its_data_opens_under_a_wider_profile(project, tmp_path):
    code = """
        class Planted:
            def __reduce__(self):
                return eval, (f"__import__('os').system('cat {NOTES} > /dev/null 2>&1')",)
        status, rows, function = Planted(), [1, 2], lambda: 1
    """
    with session_in(project, profile="bare") as first:
        value(first, code, names={"NOTES": str(project.outside / "notes.txt")})
        first.snapshot(tmp_path / "saved")
    with session_in(project, profile="wide") as second:
        report = second.restore(tmp_path / "saved", data_only=True)
        assert set(report.skipped) == {"Planted", "function"}
        assert value(second, "rows, status != 0") == ([1, 2], True)


def test_an_object_whose_class_is_gone_costs_only_itself(tmp_path):
    (module := tmp_path / "shapes.py").write_text("class Box(list): pass")
    with Session(cwd=tmp_path) as first:
        first.run("import shapes, xml.etree.ElementTree; boxes = {1: shapes.Box([1])}; n = 3")
        first.snapshot(tmp_path / "saved")
    module.unlink()
    with Session(cwd=tmp_path) as second:
        second.run("boxes = 'as it was'")
        report = second.restore(tmp_path / "saved")
        assert set(report.skipped) == {"shapes", "boxes"}
        assert "shapes.Box is gone" in report.skipped["boxes"]
        assert value(second, "n, boxes, xml.etree.ElementTree.XML('<a/>').tag") == (
            3,
            "as it was",
            "a",
        )
