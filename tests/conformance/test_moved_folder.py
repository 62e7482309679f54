"""The notebook's folder is renamed, or deleted and made again, while its kernel runs."""

import os
import shutil
import subprocess
import sys

import pytest

from pysb_kernel import Session
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.store.log import DecisionLog
from tests.support.conformance import allowed, environment_for
from tests.support.kernels import kernel_in

pytestmark = pytest.mark.timeout(1800)  # A virtual machine is prepared on first use.

PROFILES = """
default: strict
profiles:
  strict: {extends: notebook, expose-rw: [out], eval-timeout: 60s, python-import: [os, time]}
  untrusted: {extends: untrusted}
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path.resolve() / "work/notebook"
    (folder / "out").mkdir(parents=True)
    (folder / "a.txt").write_text("a")
    (folder / "sandbox.yaml").write_text(PROFILES)
    ProfileResolver(folder, os.environ).trust()
    return folder


@pytest.fixture
def session(folder, provider):
    with Session(cwd=folder, environ=os.environ | environment_for(provider)) as session:
        allowed(session, "import os, time; kept = 1")
        yield session


def is_strict(session):
    result = session.run("import json")
    rules = [denial.rule for denial in result.denials]
    return (result.profile, rules) == ("strict", ["python-import=json"]) and (
        result.usage["limits"]["eval-timeout"] == 60
    )


def command(folder, *words):
    argv = [sys.executable, "-P", "-m", "pysb_kernel.cli", *words]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("renamed", ["the folder", "its parent"])
def test_after_a_rename_the_rules_hold_and_cells_carry_on(folder, session, renamed):
    session.accept(session.run("open('granted', 'w')").denials[0].id, "session")
    if renamed == "the folder":
        folder = folder.rename(folder.with_name("new"))
    else:
        folder = folder.parent.rename(folder.parent.with_name("new")) / folder.name

    result = session.run("open('a.txt').read(), os.getcwd(), kept")
    assert (result.value, result.stderr, result.denials) == (("a", str(folder), 1), "", [])
    assert is_strict(session)
    allowed(session, "for name in ('granted', 'out/b'): open(name, 'w').close()")
    assert (folder / "granted").exists() and (folder / "out/b").exists()
    assert allowed(session, "%%sandbox untrusted\n1 + 1") == 2

    (denial,) = session.run("open('saved', 'w')").denials
    assert f" in {folder}\n" in command(folder, "accept")
    command(folder, "accept", denial.id, "--scope", "saved")
    assert "[out, saved]" in (folder / "sandbox.yaml").read_text()
    allowed(session, "open('saved', 'w').close()")
    assert ProfileResolver(folder, os.environ).describe()["trusted"]
    accepted = DecisionLog(folder, os.environ).read({"event": "accepted"})
    assert [record["scope"] for record in accepted] == ["session", "saved"]
    assert "kept" in command(folder, "snapshot", "save", "out/state")


def test_a_folder_that_is_deleted_and_cloned_again_shows_its_new_files(folder, session):
    listing = f"sorted(os.listdir({str(folder)!r}))"
    for runs_between in (False, True):
        shutil.rmtree(folder)
        if runs_between:
            result = session.run("kept")
            assert result.value == 1 and "sandbox.yaml is gone" in result.stderr
            assert is_strict(session)
            assert allowed(session, "1 + 1", profile="untrusted") == 2
        (folder / "out").mkdir(parents=True)
        (folder / "sandbox.yaml").write_text(PROFILES)
        (folder / f"{runs_between}.txt").write_text("new")
        assert allowed(session, listing) == [f"{runs_between}.txt", "out", "sandbox.yaml"]
        assert allowed(session, f"open('{runs_between}.txt').read()") == "new"
        allowed(session, "open('out/b', 'w').close()")
        assert is_strict(session)
    assert allowed(session, "%%sandbox untrusted\n1 + 1") == 2


def test_a_cell_cannot_rename_the_folder_or_one_above_it(tmp_path, provider):
    (folder := tmp_path / "work/notebook").mkdir(parents=True)
    (config := tmp_path / "rules.yaml").write_text("profiles: {notebook: {expose-rw: [../..]}}")
    with Session(config, cwd=folder, environ=os.environ | environment_for(provider)) as session:
        for path in (folder, folder.parent):
            result = session.run(f"import os; os.rename('{path}', '{path}2')")
            assert [denial.rule for denial in result.denials] == [None]
    assert folder.is_dir()


def test_the_hosts_programs_in_the_folder_stay_unwritable(folder, provider):
    (folder / "out/bin").mkdir()
    environ = os.environ | environment_for(provider)
    environ["PATH"] += f":{folder}/out/bin"
    with Session(cwd=folder, environ=environ) as session:
        assert session.run("1").ok
        folder.rename(folder.with_name("new"))
        assert [denial.rule for denial in session.run("open('out/bin/a', 'w')").denials] == [None]


def test_a_kernel_carries_on_and_its_successor_has_the_same_rules(folder, provider):
    environ = environment_for(provider)
    with kernel_in(folder, env=environ) as kernel:
        assert kernel.run("1").ok
        folder = folder.rename(folder.with_name("new"))
        assert kernel.run("open('a.txt').read()").result == "'a'"
        shutil.copytree(folder, copy := folder.with_name("copy"))
        shutil.rmtree(folder)
        copy.rename(folder)
        assert kernel.run("%%sandbox untrusted\n1 + 1").result == "2"
        folder = folder.rename(folder.with_name("last"))
    successor = ProfileResolver(folder, os.environ)
    assert successor.default().files.writable == {f"{folder}/out"}
