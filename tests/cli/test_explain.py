import pytest

FILE = """
    default: p
    profiles:
      p:
        extends: notebook
        ignore: "*.pem"
        net: [pypi.org, "DENY|*|a.org|*|*"]
        env: {A: b}
        python-import: [math, DENY:os]
        python-api: [ALLOW:process-exec, DENY:os.system]
"""


@pytest.mark.parametrize(
    ("words", "status", "shown"),
    [
        ("read a.csv", 0, "(built-in notebook)"),
        ("read /usr/bin/env", 0, "as every profile does"),
        ("read a.pem", 1, "sandbox.yaml:5"),
        ("read .env", 1, "Dotfiles are closed"),
        ("write a.csv", 1, "add expose-rw: "),
        ("write sandbox.yaml --profile workspace", 1, "it is a profile file"),
        ("connect pypi.org", 0, "sandbox.yaml:6"),
        ("connect pypi.org:80", 1, "add net: pypi.org:80"),
        ("connect a.org", 1, "DENY|"),
        ("env A", 0, "sandbox.yaml:7"),
        ("env B", 1, "${B}"),
        ("import math", 0, "sandbox.yaml:8"),
        ("import os.path", 1, "python-import=DENY:os"),
        ("call subprocess.run", 0, "ALLOW:process-exec"),
        ("call os.system", 1, "sandbox.yaml:9"),
        ("call os.kill", 1, "add python-api: ALLOW:os.kill"),
        ("syntax BinOp --profile calculator", 0, "eval-syntax=arith"),
        ("attribute __class__ --profile calculator", 1, "add eval-magic: __class__"),
        ("", 0, "net=pypi.org:443"),
        ("raed a", 2, '"read"'),
        ("read", 2, "target"),
        ("connect a/b", 2, "not a host"),
        ("--profile q", 2, "no profile"),
    ],
)
def test_it_names_the_deciding_rule_or_the_one_to_add(project, capsys, words, status, shown):
    project.trusted(FILE)
    result = project.command(capsys, "explain", *words.split())
    assert result[0] == status and shown in result[1] + result[2]


def test_it_explains_what_a_kernel_would_do_with_an_untrusted_file(project, capsys):
    project.write(FILE)
    status, _, err = project.command(capsys, "explain", "connect", "pypi.org")
    assert status == 1 and "is not trusted" in err


def test_it_lists_risky_rules_first_and_says_that_dotfiles_are_open(project, capsys):
    project.trusted("default: p\nprofiles: {p: {expose-ro: [.], expose-rw: ~/.ssh, env: {A: b}}}")
    lines = project.command(capsys, "explain")[1].splitlines()
    assert [line.split("  (")[0].split(". ")[0].strip() for line in lines[1:]] == [
        *("dotfiles are open", "High risk"),
        *(f"expose-rw={project.home}/.ssh", "High risk"),
        *(f"expose-ro={project.folder}", "env=A"),
    ]
