"""The manual's cells run under the manual's profiles, and give what it shows."""

import pytest
import yaml

from pysb_kernel import Session
from tests.support.manual import blocks
from tests.support.sessions import value


def session_under(text, folder):
    (folder / "profiles.yaml").write_text(text)
    return Session(folder / "profiles.yaml", cwd=folder)


def test_limits_and_state(tmp_path):
    with session_under(blocks("limits.md", "yaml")[0], tmp_path) as session:
        session.run("import pandas; table = pandas.DataFrame({'a': [1, 3]})")
        assert session.run(blocks("limits.md", "python")[0]).ok
        assert session.run("%%sandbox trial\ndel summary").ok
        crash = session.run("%%sandbox careful\nimport os; os.abort()")
        assert "rolled back" in crash.error.evalue
        assert value(session, "float(summary.a['mean'])") == 2


def test_the_report_of_violations(tmp_path):
    (shown,) = blocks("language.md", "")
    with session_under(blocks("language.md", "yaml")[0], tmp_path) as session:
        cell = "for word in words: word.encode()"
        result = session.run(cell, profile="formulas", names={"words": ["a"]})
    assert shown.strip() in result.error.evalue


@pytest.mark.parametrize("text", [t for t in blocks("network.md", "yaml") if t.startswith("net:")])
def test_a_key_on_its_own_is_valid_in_a_profile(text, tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_API_KEY", "an example key")
    whole = yaml.safe_dump({"profiles": {"example": yaml.safe_load(text)}})
    with session_under(whole, tmp_path) as session:
        assert value(session, "1 + 1", profile="example") == 2


def test_undoing_a_table_and_its_file(tmp_path, capsys):
    (tmp_path / "sales.csv").write_text(before := "region,sum\nnorth,1\n")
    with session_under(blocks("undo.md", "yaml")[0], tmp_path) as session:
        session.run("import pandas; table = sales = pandas.read_csv('sales.csv')")
        cell, marks = blocks("undo.md", "python")
        assert session.run(cell).ok
        session.undo()
        assert (tmp_path / "sales.csv").read_text() == before

        exec(marks, {"session": session, "candidates": [cell, "del sales"]})
        assert value(session, "list(sales)") == ["region", "sum"]

        exec(blocks("undo-files.md", "python")[0], {"session": session})
    assert "+0,north,1\n" in capsys.readouterr().out
