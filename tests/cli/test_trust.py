import pytest

from tests.support.policy import Project, one_profile


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize("words", [[], ["sandbox.yaml"], ["../project"]])
def test_it_prints_the_grants_and_trusts_the_file(project, capsys, words):
    project.environ["TOKEN"] = "hunter2"
    project.write(one_profile({"expose_ro": "../outside", "env": {"A": "${TOKEN}"}}))
    status, out, err = project.command(capsys, "trust", *words)
    assert (status, err) == (0, "")
    assert f"expose-ro={project.outside}" in out and "env=A=${TOKEN}" in out
    assert project.authority().describe()["trusted"]
    project.command(capsys, "trust", "--revoke", *words)
    assert not project.authority().describe()["trusted"]


def test_a_file_in_another_folder_is_trusted_for_that_folder(project, capsys):
    project.write(one_profile({"expose_ro": "data"}), "sub/sandbox.yaml")
    project.command(capsys, "trust", "sub/sandbox.yaml")
    project.folder /= "sub"
    assert project.authority().default().files.read_only == {f"{project.folder}/data"}


def test_an_invalid_file_is_not_trusted(project, capsys):
    project.write("profils: {}")
    assert project.command(capsys, "trust")[0] == 2
    assert not list(project.home.glob("**/*.json"))


def test_a_file_cannot_write_to_the_terminal(project, capsys):
    project.write(one_profile({"expose_ro": "a\x1b[2J\nb"}))
    assert r"a\x1b[2J\nb" in project.command(capsys, "trust")[1]
