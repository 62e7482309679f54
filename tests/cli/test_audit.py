import json
import re

import pytest

from tests.support.users import REPOSITORY

READER = {"expose-ro": ["/data/secret"], "env": {"TOKEN": "hush"}}
SENDER = {"net": ["a.org"]}
PRIVATE = {"state": "private"}


@pytest.fixture
def report(project, capsys):
    def run(**profiles):
        path = project.write(json.dumps({"default": next(iter(profiles)), "profiles": profiles}))
        status, said, _ = project.command(capsys, "audit", path)
        assert status == 0 and "hush" not in said
        return said

    return run


def test_with_no_file_it_reports_on_the_built_in_profiles(project, capsys):
    status, said, _ = project.command(capsys, "audit")
    assert status == 0 and said.startswith("Under the built-in profiles, no profile has a way out.")
    assert f"{project.folder} (less dotfiles)" in said and '"workspace"' in said


def test_the_manuals_example_is_what_it_prints(project, capsys):
    page = (REPOSITORY / "docs/audit.md").read_text()
    file, shown = re.findall(r"```\w+\n(?:\$.*?\n)?(.*?)```", page, re.S)
    project.write(file)
    said = project.command(capsys, "audit", "sandbox.yaml")[1]
    assert said.replace(f"{project.folder}/", "").startswith(shown)


def test_a_file_that_is_not_trusted_is_cut_unless_it_is_named(project, capsys, report):
    assert "a.org:443" in report(p=SENDER)
    _, said, warned = project.command(capsys, "audit")
    assert "no profile has a way out" in said and "trust" in warned


def test_a_missing_file_is_an_error(project, capsys):
    status, _, said = project.command(capsys, "audit", "none.yaml")
    assert status == 2 and "none.yaml" in said


@pytest.mark.parametrize(
    ("reader", "sender", "route"),
    [
        ({}, {}, "through shared variables"),
        ({}, {"state": "fork"}, "through shared variables"),
        ({"state": "fork"}, {}, "through the worker's temporary files"),
        ({}, PRIVATE, "if a cell's first line passes it by in="),
        (PRIVATE, {}, "if a cell's first line passes it by out="),
        (PRIVATE, PRIVATE, "if a cell's first line passes it by out= and in="),
        ({"expose-rw": ["/w"]}, PRIVATE | {"expose-ro": ["/w/a"]}, "through /w/a"),
        ({"expose-rw": ["/w/a"]}, PRIVATE | {"expose-ro": ["/w"]}, "through /w/a"),
        (
            {"expose-rw": ["/w/a"]},
            PRIVATE | {"expose-ro": ["/w"], "ignore": ["a"]},
            "if a cell's first line passes it by in=",
        ),
    ],
)
def test_the_way_from_cell_to_cell(report, reader, sender, route):
    said = report(reader=READER | reader, sender=SENDER | sender)
    assert f'"reader" reads, {route}:\n    /data/secret' in said and "the variable TOKEN" in said


def test_a_way_by_a_third_profile_comes_before_one_that_needs_a_first_line(report):
    said = report(
        reader=READER,
        writer={"expose-rw": ["/w"]},
        sender=SENDER | PRIVATE | {"expose-ro": ["/w"]},
    )
    assert '"reader" reads, through shared variables to "writer", and then through /w:' in said


@pytest.mark.parametrize(
    ("keys", "way"),
    [
        ({"net": ["*:*"]}, "any public host"),
        ({"net": ["*.a.org"]}, "any host below a.org"),
        ({"net": ["ALLOW|udp|a.org|53|OUT"]}, "a.org:53, by UDP"),
        ({"net": ["ALLOW|tcp|0.0.0.0|80|IN"]}, "whoever can reach 0.0.0.0:80"),
        ({"net": [{"host": "a.org", "programs": "git"}]}, "a.org:443, through git"),
        ({"net": [{"host": "a.org", "protocol": "mcp", "tools": "get"}]}, "with tools: get"),
        ({"net": [{"host": "db", "protocol": "postgres", "read-only": True}]}, "only read"),
        ({"net": ["*.a.org", "DENY|*|x.a.org|*|*"]}, "any host below a.org"),
        ({"outputs": "scripts"}, "that your browser runs"),
        ({"outputs": "trusted"}, "all that your Jupyter login can read"),
        ({"devices": ["/dev/ttyUSB0"]}, "the device /dev/ttyUSB0"),
    ],
)
def test_each_way_out_is_named(report, keys, way):
    said = report(p=keys)
    assert 'data could leave through "p"' in said and way in said


def test_a_host_that_is_banned_is_no_way_out_and_gets_no_secret(report):
    said = report(p={"net": ["a.org", "DENY|*|a.org|*|*"], "secrets": {"K": {"hosts": "a.org"}}})
    assert "no profile has a way out" in said and "K goes nowhere" in said


def test_a_secret_goes_where_both_its_hosts_and_the_rules_allow(report):
    said = report(p={"net": ["x.a.org", "b.org"], "secrets": {"K": {"hosts": "*.a.org"}}})
    assert "K goes only to x.a.org:443\n" in said
