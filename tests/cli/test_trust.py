import contextlib
import os
import pty
import subprocess
import sys

import pytest

from tests.support.policy import one_profile


@pytest.mark.parametrize("words", [[], ["sandbox.yaml"], ["../project"]])
def test_it_prints_the_grants_and_trusts_the_file(project, capsys, words):
    project.environ["TOKEN"] = "hunter2"
    project.write(one_profile({"expose_ro": "../outside", "env": {"A": "${TOKEN}"}}))
    status, out, err = project.command(capsys, "trust", *words)
    assert (status, err) == (0, "")
    assert f"expose-ro={project.outside}" in out and "env=A=${TOKEN}" in out
    assert project.resolver().describe()["trusted"]
    project.command(capsys, "trust", "--revoke", *words)
    assert not project.resolver().describe()["trusted"]


def test_a_file_in_another_folder_is_trusted_for_that_folder(project, capsys):
    project.write(one_profile({"expose_ro": "data"}), "sub/sandbox.yaml")
    project.command(capsys, "trust", "sub/sandbox.yaml")
    project.folder /= "sub"
    assert project.resolver().default().files.read_only == {f"{project.folder}/data"}


def test_an_invalid_file_is_not_trusted(project, capsys):
    project.write("profils: {}")
    assert project.command(capsys, "trust")[0] == 2
    assert not list(project.home.glob("**/*.json"))


def test_a_file_cannot_write_to_the_terminal(project, capsys):
    project.write(one_profile({"expose_ro": "a\x1b[2J\nb"}))
    assert r"a\x1b[2J\nb" in project.command(capsys, "trust")[1]


def reviewed(project):
    """What the extension is told of the untrusted file, by rule."""
    return {rule["rule"]: rule for rule in project.resolver().describe()["review"]}


@pytest.mark.parametrize(
    ("keys", "risk"),
    [
        ({"expose_rw": "~/.ssh"}, "high"),
        ({"expose_ro": "${HOME}/.aws"}, "high"),
        ({"expose_ro": "link"}, "high"),
        ({"expose_ro": ".env"}, "high"),
        ({"expose_ro": "~"}, "high"),
        ({"expose_ro": ".."}, "high"),
        ({"expose_ro": "/"}, "high"),
        ({"expose_rw": "/usr/local"}, "high"),
        ({"expose_ro": "${KEYS}"}, "high"),
        ({"expose_ro": "${KEYS:-data}"}, "high"),
        ({"expose_ro": "../outside"}, "medium"),
        ({"expose_rw": "out"}, "medium"),
        ({"expose_ro": "../outside/a.csv"}, "low"),
        ({"expose_ro": "data"}, "low"),
        ({"net": "*"}, "high"),
        ({"net": "*.com"}, "high"),
        ({"net": "8.0.0.0/8"}, "high"),
        ({"net": "localhost:5432"}, "high"),
        ({"net": "[fd00::1]:80"}, "high"),
        ({"net": [{"host": "10.0.0.1:80", "methods": "GET"}]}, "high"),
        ({"net": "ALLOW|tcp|203.0.113.1|8000|IN"}, "high"),
        ({"net": "${SERVER:-example.org}"}, "high"),
        ({"net": "example.org"}, "medium"),
        ({"net": "DENY|*|*|*|*"}, "low"),
        ({"secrets": {"A": {"from-env": "TOKEN", "hosts": "example.org"}}}, "high"),
        ({"env": {"*": "${*}"}}, "high"),
        ({"env": {"COLOUR": "${GITHUB_TOKEN:-red}"}}, "high"),
        ({"env": {"A": "${GITHUB_${B:-TOKEN}}"}}, "high"),
        ({"env": {"A": "x" * 6000}}, "high"),
        ({"env": {"A": "${PWD}/b"}}, "low"),
        ({"outputs": "trusted"}, "high"),
        ({"outputs": "${OUTPUTS:-text}"}, "high"),
        ({"outputs": "scripts"}, "medium"),
        ({"outputs": "text"}, "low"),
        ({"extends": "${BASE:-notebook}"}, "high"),
        ({"extends": "workspace"}, "medium"),
        ({"state": "private", "provider": "landlock"}, "medium"),
        ({"python_import": "os"}, "medium"),
        ({"python_api": "ALLOW:process-exec"}, "medium"),
        ({"python_import": ["math", "DENY:os"], "eval_timeout": "5s"}, "low"),
        ({"ignore": "*.pem", "unenv": "TZ", "max_memory": "1GB", "on_denial": "ask"}, "low"),
    ],
)
def test_each_kind_of_rule_is_rated_and_the_riskiest_comes_first(project, capsys, keys, risk):
    project.environ["KEYS"] = str(project.home / ".ssh")
    (project.folder / "link").symlink_to(project.home / ".ssh")
    (project.outside / "a.csv").touch()
    project.write(one_profile({"extends": "notebook"} | keys))
    first, *_ = reviewed(project).values()
    assert first["risk"] == risk
    assert first["reason"] or risk == "low"
    out = project.command(capsys, "trust")[1]
    if risk == "low":
        assert " risk. " not in out
    else:
        assert out.splitlines()[2].startswith(f"    {risk.capitalize()} risk. ")


def test_all_that_a_profile_opens_is_shown(project, capsys):
    project.write("""
        default: workspace
        profiles:
          closed: {extends: notebook, expose-ro: ["~"], outputs: trusted}
          child: {extends: closed, outputs: text}
          open: {expose-ro: [".", "~"]}
    """)
    holders = {rule: found["profiles"] for rule, found in reviewed(project).items()}
    assert holders == {
        "default=workspace": [],
        f"expose-rw={project.folder} (written .)": ["workspace"],
        f"expose-ro={project.folder} (written .)": ["closed", "child", "open"],
        f"expose-ro={project.home} (written ~)": ["closed", "child", "open"],
        "outputs=trusted": ["closed"],
        "outputs=text": ["child"],
        "dotfiles are open": ["open"],
    }
    assert "  open: dotfiles are open\n    High risk." in project.command(capsys, "trust")[1]


def test_what_the_file_would_take_the_place_of_is_shown(project, capsys):
    own = project.write_users("default: untrusted")
    project.write("profiles: {untrusted: {state: shared}, calculator: {extends: calculator}}")
    risky = {rule: one["risk"] for rule, one in reviewed(project).items() if one["risk"] != "low"}
    assert risky == {"widens the built-in profile untrusted": "high", f"replaces {own}": "medium"}
    out = project.command(capsys, "trust")[1]
    assert all(rule in out for rule in risky)


def test_an_include_that_is_not_read_is_of_high_risk(project):
    project.write('include "~/more"', ".py-sandboxes")
    first, *_ = reviewed(project).values()
    assert first["rule"].startswith("include") and first["risk"] == "high"


@pytest.mark.parametrize(
    ("words", "typed", "questions", "trusted"),
    [
        ([], "\n", 1, False),
        ([], "y\nn\n", 2, False),
        ([], "y\ny\n", 2, True),
        (["--yes"], "", 0, True),
    ],
)
def test_a_terminal_asks_about_each_rule_of_high_risk(project, words, typed, questions, trusted):
    project.write(
        one_profile({"extends": "notebook", "expose_rw": "~/.ssh", "net": ["*", "a.org"]})
    )
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed.encode())
    result = subprocess.run(
        [sys.executable, "-P", "-m", "pysb_kernel.cli", "trust", *words],
        cwd=project.folder,
        env=project.environ,
        stdin=terminal,
        stdout=subprocess.DEVNULL,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    with open(keyboard, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    assert shown.count(b"Grant this?") == questions
    assert (b".ssh" in shown) == bool(questions)
    assert (result.returncode == 0) == trusted == project.resolver().describe()["trusted"]
