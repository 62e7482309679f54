"""Whatever a file holds, it gives profiles that work or a ProfileError."""

import json

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.policy.profile import KEYS
from pysb_kernel.profiles.schema import json_schema
from pysb_kernel.profiles.yaml_writer import flow
from tests.support.policy import loads

SCHEMA = jsonschema.Draft7Validator(json_schema())
PIECES = [
    *"/.,:*|#~$={}[]\"'\\-&!?% \t\n\0é²",
    *(
        "${A}",
        "${NO}",
        "${A:-",
        "..",
        "**",
        "DENY:",
        "ALLOW:",
        "0",
        "5",
        "1_0",
        "9" * 40,
        "s",
        "MB",
    ),
    *("a", "a.org", "loop", "threads", "private", "true", "notebook", "p", "__a__", "~nobody"),
    "ALLOW|tcp|10.0.0.0/8|80-|OUT",
]
WORDS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
NAMES = st.sampled_from(["host", "hosts", "methods", "paths", "headers", "from-env", "A", "*"])
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
LABELS = st.sampled_from([*KEYS, "eval-call:x", "os-sandbox", "py-sandbox", "learn", "qemu.memory"])
LINES = st.builds("{}={}".format, LABELS, WORDS) | st.builds('include "{}"'.format, WORDS) | WORDS
VALID = b"""version: 1
default: p
profiles:
  q: &q {extends: notebook, env: {A: "${A:-b}"}}
  p:
    expose-ro: [~/a, b]
    net:
      - {host: a.org, methods: [GET]}
    eval-timeout: 5s
"""


def damaged(edits):
    data = VALID
    for start, length, word in edits:
        data = data[:start] + word.encode() + data[start + length :]
    return data


def with_one_key(key, value):
    return json.dumps({"profiles": {"p": {key: value}}}).encode()


EDITS = st.lists(
    st.tuples(st.sampled_from(range(len(VALID))), st.sampled_from([0, 0, 1, 8]), WORDS), max_size=2
)
FILES = {
    "any value of any key": (
        "sandbox.yaml",
        st.builds(with_one_key, st.sampled_from(list(KEYS)), VALUES),
    ),
    "damaged YAML": ("sandbox.yaml", EDITS.map(damaged)),
    "any lines": (".py-sandboxes", st.lists(LINES, max_size=2).map("\n".join).map(str.encode)),
}


@pytest.mark.parametrize(("name", "files"), FILES.values(), ids=FILES)
def test_some_files_give_profiles_that_work_and_the_others_an_error(name, files):
    valid, invalid = set(), set()

    @settings(max_examples=400)
    @given(files)
    def check(data):
        (valid if loads(name, data) else invalid).add(data)

    check()
    assert min(len(valid), len(invalid)) >= 3


@pytest.mark.parametrize("name", ["sandbox.yaml", ".py-sandboxes", "other"])
@given(st.binary(max_size=20), st.binary(max_size=20))
def test_any_bytes_are_read_or_refused_and_a_control_character_is_refused(name, start, end):
    loads(name, start + end)
    assert not loads(name, b"# " + start + b"\x1b" + end)


@given(st.text(st.characters(exclude_categories=["Cs"])) | WORDS)
def test_any_text_that_is_written_reads_back(text):
    assert yaml.safe_load(f"[{flow(text)}]") == [text]


SAMPLES = [
    "5",
    "5s",
    "2GiB",
    "private",
    "text",
    "ask",
    "closed",
    "true",
    "notebook",
    "[]",
    "[math]",
]
SAMPLES += [
    "qemu",
    "[loop]",
    "[threads]",
    "[__a__]",
    "{A: 1}",
    "{K: {hosts: a.org}}",
    "{host: a.org}",
]


@pytest.mark.parametrize("key", KEYS)
def test_the_schema_accepts_what_the_loader_accepts(key):
    state = "" if key == "state" else "state: private, "  # Only such a profile takes a provider.
    texts = {value: f"profiles: {{p: {{{state}{key}: {value}}}}}" for value in SAMPLES}
    accepted = [value for value, text in texts.items() if loads("sandbox.yaml", text.encode())]
    assert accepted
    flagged = [value for value in accepted if not SCHEMA.is_valid(yaml.safe_load(texts[value]))]
    # To the loader this is a host's name. An editor does well to ask for quotes.
    assert flagged == (["true"] if key == "net" else [])
