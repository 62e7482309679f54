import codecs

import pytest

from pysb_kernel.policy.language.rules import NameRules
from pysb_kernel.profiles.source import MAX_BYTES
from tests.support.policy import FOLDER, catalogue_of, problems_of, profile_of

HEAD = "profiles:\n  p:\n    "


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("expose-r0: a", '"expose-ro"'),
        ("max_memory: 1GB", '"max-memory"'),
        ("expose-ro: {a: b}", "list of paths"),
        ("expose-ro: [[a]]", "list of paths"),
        ("expose-ro: 5", "in quotes"),
        ("expose-ro: ~", 'write "~"'),
        ("expose-ro:", "[] for none"),
        ("expose-ro: ${UNSET}", "path is empty"),
        ("expose-ro: ${A", "never closed"),
        ("expose-ro: ${A:=b}", "${NAME:-default}"),
        ("expose-ro: [${A}]", "in quotes"),
        ('expose-ro: "a\\0"', "NUL"),
        ("ignore: *.pem", "in quotes"),
        ("ignore: [*key]", "in quotes"),
        ("env: [A]", "must be a mapping"),
        ("env: {A: [b]}", "one text"),
        ("env: {A: }", "no value"),
        ("env: {A=B: c}", "variable's name"),
        ("net: https://a.org", "without the scheme"),
        ("net: {host: a.org, method: GET}", "methods"),
        ("net: {host: a.org, host: b.org}", "repeated"),
        ("secrets: {K: {from-env: K}}", "needs hosts"),
        ("python-api: ALLOW:thread", '"threads"'),
        ("eval-syntax: [lop]", '"loop"'),
        ("eval-attribute: str-method", '"str-methods"'),
        ("eval-timeout: 5sec", "not a unit"),
        ("eval-timeout: 0", "No cell could run"),
        ("eval-timeout: -1s", "like 5s"),
        ("eval-timeout: [5s]", "one duration"),
        ("eval-max-iterations: 1,000", "1_000_000"),
        ("eval-max-iterations: " + "9" * 25, "too large"),
        ("max-memory: 512M", '"MB"'),
        ("max-memory: 1,5GB", "like 512MB"),
        ("state: privat", '"private"'),
        ("checkpoint: maybe", "neither true nor false"),
        ("provider: qemu", "state: private"),
        ("extends: notbook", '"notebook"'),
        ("extends: p", "cannot extend itself"),
        ("<<: {}", '"extends"'),
        ("state: !!python/name:os.system x", "tag"),
        ("state: fork # \u202e", "U+202E"),
    ],
)
def test_a_wrong_value_is_named_with_its_line_and_fix(line, words):
    (problem,) = problems_of(HEAD + line)
    assert (problem.file, problem.line) == (f"{FOLDER}/sandbox.yaml", 3)
    assert words in problem.message


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("version: 2", 1, "one of: 1"),
        ("profile: {}", 1, '"profiles"'),
        ("expose-ro: a", 1, "belongs in a profile"),
        ("profiles:\n  expose-ro: [a]", 2, "belongs in a profile"),
        ("provider: subprocess", 1, "confines nothing"),
        ("provider: bwarp", 1, '"bwrap"'),
        ("```yaml\nversion: 1\n```", 1, "Markdown fence"),
        ("- a", 1, "must be a mapping"),
        ("profiles:\n  p:\n  p:", 3, "line 2"),
        ("profiles:\n  a b:", 2, "profile's name"),
        ("profiles:\n\tp:", 2, "not tabs"),
        ("profiles:\n\xa0\xa0p:", 2, "no-break"),
        ("version: 1\nexpose-ro=a\ndefault: x", 2, "`key: value`"),
        ("version: 1\n---\nversion: 1", 3, "second YAML document"),
        (b"version: 1\n# caf\xe9", 2, "UTF-8"),
    ],
)
def test_a_wrong_file_is_named_with_its_line_and_fix(text, line, words):
    (problem,) = problems_of(text)
    assert problem.line == line and words in problem.message


def test_all_problems_come_together_in_order():
    text = "default: q\n" + HEAD + "stat: fork\n    eval-syntax: [lop, arit]\n    extends: x"
    assert [problem.line for problem in problems_of(text)] == [1, 4, 5, 5, 6]


def chain(length):
    return "profiles:\n  p0:\n" + "".join(f"  p{n + 1}: {{extends: p{n}}}\n" for n in range(length))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (MAX_BYTES + 1), "2,000,000 bytes"),
        ("[" * 100_000, "nest 16 deep"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "aliases",
        ),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "aliases"),
        ("a: &a [*a]", "No anchor"),
        (HEAD + "ignore: " + "${A:-" * 17 + "}" * 17, "nest 16 deep"),
        (
            HEAD
            + f"unenv: [{'a, ' * 1000}]\n"
            + "".join(f"  q{n}: {{extends: p}}\n" for n in range(250)),
            "200,000 rules",
        ),
        (chain(20), "16 profiles long"),
        ("profiles: {a: {extends: b}, b: {extends: a}}", "circle"),
        ("profiles:\n" + "".join(f"  p{n}:\n" for n in range(300)), "256 profiles"),
        ("".join(f"k{n}: 1\n" for n in range(10_000)), "after 100 problems"),
    ],
    ids=lambda value: value[:20],
)
def test_limits_are_stated_when_passed(text, words):
    assert words in problems_of(text)[-1].message


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + b"profiles:\r\n  p:\r\n    python-import: [DENY:os]\r\n",
        "profiles: {p: {python-import: DENY:os}}".encode("utf-16"),
        b"---\nprofiles:\r  p:\r    python-import:\r    - DENY: os\r...\r",
        b'{"profiles": {"p": {"python-import": ["DENY:os"]}}}',
        b"profiles: {q: &same {python-import: DENY:os}, p: *same}",
    ],
)
def test_other_spellings_mean_the_same(data):
    assert catalogue_of(data).profile("p") == profile_of(python_import="DENY:os")


@pytest.mark.parametrize(
    ("written", "size"),
    [("512MB", 512 * 10**6), ("1.5 GiB", 3 * 2**29), ("1_000kb", 10**6), (4096, 4096)],
)
def test_sizes_are_decimal_unless_binary(written, size):
    assert profile_of(max_memory=written).limits.memory == size


@pytest.mark.parametrize(
    ("written", "seconds"), [("250ms", 0.25), ("2m", 120), ("1.5s", 1.5), (3, 3)]
)
def test_durations_take_units(written, seconds):
    assert profile_of(eval_timeout=written).language.timeout == seconds


def test_extends_adds_lists_overrides_scalars_and_carries_deny():
    profile = catalogue_of("""
        profiles:
          base: {expose-ro: /a, python-import: [math, DENY:os], state: fork, eval-timeout: 1s}
          p: {extends: base, expose-ro: /b, python-import: os, state: private}
    """).profile("p")
    assert profile.files.read_only == {"/a", "/b"}
    assert profile.language.imports == NameRules(frozenset({"math", "os"}), frozenset({"os"}))
    assert (profile.state, profile.language.timeout) == ("private", 1)


def test_only_deny_entries_allow_the_rest_but_an_empty_list_allows_nothing():
    assert profile_of(python_api="DENY:native").language.api.allow == {"*"}
    assert profile_of(python_api=[]).language.api == NameRules()
    assert profile_of(eval_call="DENY:len").language.calls.allow == frozenset()


def test_a_budget_stands_alone_and_a_list_turns_the_sublanguage_on():
    assert not profile_of(eval_timeout="1s").language.sublanguage
    assert profile_of(eval_call=[]).language.sublanguage


@pytest.mark.parametrize(
    ("keys", "on"),
    [
        ({}, False),
        ({"eval_timeout": "1s"}, True),
        ({"max_memory": "1GB"}, True),
        ({"max_memory": "1GB", "state": "fork"}, False),
        ({"max_memory": "1GB", "checkpoint": False}, False),
        ({"checkpoint": True}, True),
    ],
)
def test_checkpoint_is_on_where_a_shared_cell_may_be_killed(keys, on):
    assert profile_of(**keys).checkpoint == on
