"""Whatever a file holds, it gives profiles that work or a ProfileError."""

import json

import jsonschema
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


@settings(max_examples=400)
@given(st.sampled_from(list(KEYS)), VALUES)
def test_any_value_of_any_key(key, value):
    loads("sandbox.yaml", json.dumps({"profiles": {"p": {key: value}}}).encode())


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(VALID)), st.integers(0, 8), WORDS), max_size=3))
def test_damaged_yaml(edits):
    data = VALID
    for start, length, word in edits:
        data = data[:start] + word.encode() + data[start + length :]
    assert loads("sandbox.yaml", data) or edits


@settings(max_examples=400)
@given(st.lists(LINES, max_size=2))
def test_any_lines(lines):
    assert loads(".py-sandboxes", "\n".join(lines).encode()) or lines


@given(st.sampled_from(["sandbox.yaml", ".py-sandboxes", "other"]), st.binary(max_size=40))
def test_any_bytes(name, data):
    assert loads(name, data) or data


@given(st.text(st.characters(exclude_categories=["Cs"])) | WORDS)
def test_any_text_that_is_written_reads_back(text):
    assert yaml.safe_load(f"[{flow(text)}]") == [text]


@given(
    st.sampled_from(list(KEYS)),
    st.sampled_from(
        [
            "5",
            "5s",
            "2GiB",
            "private",
            "true",
            "[math]",
            "{A: 1}",
            "{K: {hosts: a.org}}",
            "{host: a.org}",
            "notebook",
            "[]",
        ]
    ),
)
def test_the_schema_accepts_what_the_loader_accepts(key, value):
    text = f"version: 1\nprofiles: {{p: {{{key}: {value}}}}}"
    if loads("sandbox.yaml", text.encode()) and value != "true":
        SCHEMA.validate(yaml.safe_load(text))
