"""Root passes every mode, so the journal's tests run once more as an ordinary user."""

from tests.support.conformance import rerun
from tests.support.users import REPOSITORY


def test_the_journal_works_for_an_ordinary_user():
    files = ("tests/conformance/test_undo_files.py", "tests/session/test_journal.py")
    rerun("bwrap", *(REPOSITORY / name for name in files))
