import pytest


def test_it_writes_a_new_file_and_keeps_variables(project, capsys):
    project.environ["TOKEN"] = "hunter2"
    project.write("env=TOKEN=${TOKEN}\nexpose-ro=data\nport=80", ".py-sandboxes")
    status, _, err = project.command(capsys, "convert", "-o", "sandbox.yaml")
    assert status == 0 and "not used here: port" in err
    text = (project.folder / "sandbox.yaml").read_text()
    assert "TOKEN: ${TOKEN}" in text and "- data" in text
    assert project.command(capsys, "convert")[1] == text


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["-o", "sandbox.yaml"], "exists"),
        (["sandbox.yaml"], "YAML already"),
        (["absent"], "no such"),
    ],
)
def test_it_overwrites_nothing_and_explains_wrong_input(project, capsys, words, shown):
    project.write("", ".py-sandboxes")
    existing = project.write("# mine")
    status, _, err = project.command(capsys, "convert", *words)
    assert status == 2 and shown in err
    assert existing.read_text() == "# mine"
