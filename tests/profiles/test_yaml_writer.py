import pytest

from pysb_kernel.profiles.yaml_writer import Bare, block, flow
from tests.support.policy import catalogue_of

AWKWARD = ["09", "1.", "tRue", "null", "a: b", "*.pem", "a #b", "a,b", " a", "a\nb", "a\u202eb"]


@pytest.mark.parametrize("text", [*AWKWARD, "a\xa0b", "é 😀", "a b" * 200])
@pytest.mark.parametrize("write", [flow, lambda value: "\n".join(block(value))])
def test_a_text_reads_back_as_that_text(write, text):
    written = write({"profiles": {"p": {"ignore": [text]}}})
    assert catalogue_of(written.encode()).profile("p").files.ignore == {text}


def test_what_needs_no_quotes_has_none():
    value = {"max-processes": Bare("1_000"), "checkpoint": Bare("true"), "expose-ro": ["~/é"]}
    assert block(value) == ["max-processes: 1_000", "checkpoint: true", "expose-ro:", "  - ~/é"]
