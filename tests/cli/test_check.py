import pytest

from tests.support.policy import one_profile


def test_a_valid_file_passes_with_a_warning_for_a_missing_path(project, capsys):
    project.write(one_profile({"expose_ro": "*.csv"}))
    status, out, err = project.command(capsys, "check")
    assert status == 0 and "Profiles: p (the default)" in out
    assert "A path is not a glob" in err


def test_an_invalid_file_exits_with_2_and_lists_every_problem(project, capsys):
    path = project.write("profils: {}\nprovider: bwarp", "other.yaml")
    status, _, err = project.command(capsys, "check", path)
    assert status == 2
    assert [line.partition(": ")[0] for line in err.splitlines()] == [f"{path}:1", f"{path}:2"]


@pytest.mark.parametrize("words", [[], ["absent.yaml"]])
def test_a_missing_file_exits_with_2(project, capsys, words):
    status, _, err = project.command(capsys, "check", *words)
    assert status == 2 and "There is no" in err


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [({"expose_ro": "/d/a"}, 0, '"p" is within'), ({"expose_rw": "/d/a"}, 1, "write /d/a")],
)
def test_within_prints_an_access_that_shows_a_breach(project, capsys, keys, status, words):
    project.write(one_profile(keys))
    ceiling = project.write(one_profile({"expose_ro": "/d"}), "ceiling.yaml")
    result = project.command(capsys, "check", "--within", ceiling)
    assert result[0] == status and words in result[1]
