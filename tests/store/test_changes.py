import random
import stat
import subprocess

import pytest

from pysb_kernel.store.journal.changes import MAX_DIFF_CHARACTERS, Change, Version, combine
from pysb_kernel.wire.file_state import State


def version(text, mode=stat.S_IFREG | 0o644, size=None):
    return Version(State(mode, len(text) if size is None else size, 0, 0, 0), text)


def test_a_text_is_compared_by_line():
    change = Change.between("/d/a", version("1\n2\n3\n"), version("1\ntwo\n3"))
    assert change.diff() == (
        "--- /d/a\n+++ /d/a\n@@ -1,3 +1,3 @@\n 1\n-2\n-3\n+two\n+3\n\\ No newline at end of file\n"
    )


@pytest.mark.parametrize("length", [0, 1, 30, 3000])
@pytest.mark.parametrize("edit", ["replace", "insert", "delete"])
def test_git_turns_the_old_text_into_the_new_by_the_diff(tmp_path, length, edit):
    chance = random.Random(length)
    old = [f"{number % 50}\n" for number in range(length)]
    new = list(old)
    for _ in range(5):
        at = chance.randrange(len(new) + 1) if edit == "insert" else chance.randrange(len(new) or 1)
        new[at : at + (edit != "insert")] = [] if edit == "delete" and old else ["new\n"]
    (tmp_path / "a").write_text("".join(old))
    diff = Change.between("x/a", version("".join(old)), version("".join(new))).diff()
    subprocess.run(
        ["git", "apply", "--unidiff-zero"], cwd=tmp_path, input=diff.encode(), check=True
    )
    assert (tmp_path / "a").read_text() == "".join(new)


def test_other_files_are_compared_by_size():
    old, new = version(None, size=1000), version(None, stat.S_IFREG | 0o600, size=1)
    assert Change.between("/a", old, new).diff() == "mode 644 -> 600\n/a: 1,000 bytes -> 1 byte\n"
    assert Change.between("/a", old, None).diff() == "/a: 1,000 bytes -> nothing\n"


def test_a_diff_is_bounded():
    diff = Change.between("/a", None, version("a line\n" * 100_000)).diff()
    assert len(diff) <= MAX_DIFF_CHARACTERS and diff.endswith("is left out.]\n")


@pytest.mark.parametrize(
    ("path", "mode", "reason"),
    [
        ("/d/table.csv", 0o644, None),
        ("/d/helper.py", 0o644, "a Python module"),
        ("/d/RUN.SH", 0o644, "a script"),
        ("/d/tool", 0o755, "a program"),
        ("/d/.envrc", 0o644, "shell settings"),
        ("/d/.vscode/tasks.json", 0o644, "editor settings"),
        ("/d/Makefile", 0o644, "settings that make a tool run commands"),
    ],
)
def test_what_will_run_later_is_marked(path, mode, reason):
    file = version("", stat.S_IFREG | mode)
    assert Change.between(path, None, file).runs_later == reason
    assert Change.between(path, file, None).runs_later is None


def test_changes_that_cancel_out_are_left_out():
    one, two = version("1"), version("2")
    steps = [("/a", None, one), ("/b", one, two), ("/a", one, None), ("/b", two, None)]
    assert combine(Change.between(*step) for step in steps) == [Change("/b", "deleted")]
