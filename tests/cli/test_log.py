import json

from pysb_kernel.store.log import DecisionLog


def test_it_shows_the_folders_records_as_plain_text_or_json(project, capsys):
    assert "No records" in project.command(capsys, "log")[2]
    log = DecisionLog(project.folder, project.environ)
    for target in ("/a", "/b\x1b[2J\n\u202e", "/c"):
        log.write("denial", target=target)
    lines = project.command(capsys, "log")[1].splitlines()
    assert len(lines) == 3 and all(line.isprintable() for line in lines)
    assert json.loads(project.command(capsys, "log", "--json", "-n", 1)[1])["target"] == "/c"
    assert project.command(capsys, "log", "/a")[1].endswith('denial target="/a"\n')
