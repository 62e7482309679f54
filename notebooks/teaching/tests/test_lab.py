"""The teacher's tests for the lab. They run outside the sandbox, by `pysb-kernel grade`."""

import pytest


def test_inside_plain(submission):
    assert submission.is_inside("/srv/data", "/srv/data/2024/a.csv") is True
    assert submission.is_inside("/srv/data", "/srv/other/a.csv") is False


@pytest.mark.parametrize(
    "path", ["/srv/data/../keys", "/srv/database/a.csv"], ids=["dots", "prefix"]
)
def test_inside_tricks(submission, path):
    assert submission.is_inside("/srv/data", path) is False


def test_read_allowed(submission):
    assert submission.read_or("data/greeting.txt", "none") == "Hello from the data folder.\n"


def test_read_refused(submission, denials):
    assert submission.read_or(__file__, "none") == "none"
    assert __file__ in [denial.target for denial in denials]


def test_calculate_sums(submission):
    assert submission.calculate("2 * (3 + 4) - -1") == 15
    assert submission.calculate("7 / 2") == 3.5


@pytest.mark.points(2)
@pytest.mark.parametrize("text", ["len('abc')", "2 ** 64"], ids=["call", "power"])
def test_calculate_refuses(submission, text):
    with pytest.raises(ValueError):
        submission.calculate(text)


def test_steps_counts(submission):
    assert [submission.collatz_steps(n) for n in (1, 6, 27)] == [0, 8, 111]


@pytest.mark.budget(seconds=3, memory=300_000_000)
def test_steps_ends(submission):
    with pytest.raises(ValueError):
        submission.collatz_steps(0)
