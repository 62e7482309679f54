"""The manual's examples run, and what it derives from the keys is current."""

import json
import re
import shlex

import jsonschema
import pytest
import yaml

from pysb_kernel.policy.profile import FILE_KEYS, KEYS
from pysb_kernel.profiles.schema import json_schema, reference_table
from tests.support.manual import DOCS, blocks
from tests.support.policy import catalogue_of


@pytest.mark.parametrize("keys", [KEYS, FILE_KEYS], ids=["profile", "file"])
def test_the_reference_tables_come_from_the_keys(keys):
    assert reference_table(keys.values()) in (DOCS / "profiles.md").read_text()


def test_the_published_schema_is_what_the_command_prints(project, capsys):
    assert (
        project.command(capsys, "check", "--schema")[1]
        == (DOCS / "sandbox.schema.json").read_text()
    )


@pytest.mark.parametrize("text", blocks("profiles.md", "yaml"))
def test_each_example_loads_and_fits_the_schema(text):
    assert catalogue_of(text).document.profiles
    jsonschema.validate(yaml.safe_load(text), json_schema())


@pytest.mark.parametrize(
    "keys", [{"expose": "a"}, {"state": "open"}, {"expose-ro": 5}, {"max-memory": "lots"}]
)
def test_the_schema_refuses_mistakes(keys):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            {"profiles": {"p": keys}}, json.loads((DOCS / "sandbox.schema.json").read_text())
        )


@pytest.mark.parametrize(
    ("page", "language", "name"),
    [("profiles.md", "yaml", "sandbox.yaml"), ("pysandboxes.md", "ini", ".py-sandboxes")],
)
def test_the_commands_print_what_is_shown(project, capsys, page, language, name):
    project.write(blocks(page, language)[0], name)
    (session,) = blocks(page, "console")
    steps = re.findall(r"^\$ pysb-kernel (.*)\n(.*)", session, re.M)
    assert len(steps) >= 3
    for command, shown in steps:
        out = project.command(capsys, *shlex.split(command))[1]
        assert out.replace(f"{project.folder}/", "").splitlines()[0] == shown
