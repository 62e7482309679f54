"""The comparison that the tutorials rely on notices a difference."""

import pytest

from tests.support.cell_verdicts import DENIED, FOLLOWS, PARSED, SAME, SILENT, VARIES, verdicts


def cell(shown, source="x", denied=None, mime="text/plain", files=None):
    result = {"outputs": [{"data": {mime: shown}}], "files": files or {}}
    return {"source": source, "result": result, "denials": [{"kind": denied}] if denied else []}


def html(markup):
    return cell(markup, mime="text/html")


@pytest.mark.parametrize(
    ("ours", "first", "second", "expected"),
    [
        (cell("1"), cell("1"), cell("1"), SAME),
        (cell("2"), cell("1"), cell("1"), SILENT),
        (cell("1 at 0xc"), cell("1 at 0xa"), cell("1 at 0xb"), VARIES),
        (cell("2 at 0xc"), cell("1 at 0xa"), cell("1 at 0xb"), SILENT),
        (cell("1"), cell("1", files={"a": ""}), cell("1", files={"a": ""}), SILENT),
        (html('<p title="a">1'), html("<p title='a'>1"), html("<p title='a'>1"), PARSED),
        (html("<p>1"), html("<p title='a'>1"), html("<p title='a'>1"), SILENT),
        (cell("2", denied="file"), cell("1"), cell("1"), DENIED),
    ],
)
def test_only_what_varies_on_ipykernel_may_vary(ours, first, second, expected):
    assert [verdict for verdict, _ in verdicts([ours], [first], [second])] == [expected]


@pytest.mark.parametrize(
    ("kind", "later", "expected"),
    [("file", "a + 1", FOLLOWS), ("file", "b + 1", SILENT), ("output", "a + 1", SILENT)],
)
def test_a_denial_excuses_only_the_cells_that_need_what_it_prevented(kind, later, expected):
    baseline = [cell("1", "a = load()"), cell("2", later)]
    ours = [cell("error", "a = load()", kind), cell("error", later)]
    assert [verdict for verdict, _ in verdicts(ours, baseline, baseline)] == [DENIED, expected]
