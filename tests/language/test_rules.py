import fnmatch
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.policy.language.registry import CATEGORY_OF, SPELLINGS
from pysb_kernel.policy.language.rules import (
    BUDGETS,
    LISTS,
    LanguageRules,
    NameRules,
    api_set,
    name_set,
)
from pysb_kernel.policy.language.vocabulary import NAMESPACES, problem_with
from pysb_kernel.policy.names import Patterns, matches
from tests.support.language import rules

WORDS = ["a", "ab", "ba", "aba", "a.b", "a.b.a", "format", "upper", "For", "While", "Pow", "Assert"]
GLOBS = ["a", "ab", "a.b", "*", "a*", "*a", "a*a", "*b*"]
ENTRIES = dict.fromkeys(LISTS, GLOBS) | {
    "syntax": ["all", "loop", "For", "Pow", "Assert"],
    "attributes": [*GLOBS, "format", "f*", "str-methods", "upper"],
    "api": ["*", "process-exec", "threads", "os.system", "posix.system", "subprocess.Popen"],
}


def lists(field):
    entries = st.frozensets(st.sampled_from(ENTRIES[field]), max_size=3)
    return st.builds(NameRules, entries, st.just(frozenset()) | entries)


VALUES = {field: st.none() | lists(field) for field in LISTS}
VALUES |= dict.fromkeys(BUDGETS, st.sampled_from([None, 1, 20, 10**9]))
VALUES["namespace"] = st.sampled_from([None, *NAMESPACES])
FIELDS = st.lists(st.sampled_from(sorted(VALUES)), min_size=1, max_size=3)


@st.composite
def pairs(draw):
    """Two sets of rules that differ in few keys, so that one is often within the other."""
    fields = draw(FIELDS)
    return [LanguageRules(**{field: draw(VALUES[field]) for field in fields}) for _ in range(2)]


def allowed(written):
    """A sample of what the rules let a cell do."""
    ruling = written.effective()
    things = set()
    for field, key in LISTS.items():
        entries = getattr(ruling, field)
        if field != "api":
            things |= {(key, w) for w in WORDS if entries is None or w in name_set(key, entries)}
    api = api_set(ruling.api or NameRules(frozenset("*")))
    things |= api.allowed
    opened = {CATEGORY_OF[name] for name in api.allowed}
    things |= {("inside", f) for f in SPELLINGS if CATEGORY_OF[f] in opened and f not in api.banned}
    for field in BUDGETS:
        limit = getattr(ruling, field)
        things |= {(field, n) for n in (1, 5, 20, 10**8, 10**10) if limit is None or n <= limit}
    if ruling.namespace != "closed":
        things.add("variables")
        if not ruling.sublanguage or ruling.namespace == "caller":
            things.add("builtins")
    return things


@settings(max_examples=400)
@given(pairs())
def test_within_and_meet_never_allow_more(pair):
    one, other = pair
    assert not one.within(other) or allowed(one) <= allowed(other)
    met = one.meet(other)
    assert allowed(met) <= allowed(one) & allowed(other)
    assert (met.breach(one), met.breach(other)) == (None, None)
    assert LanguageRules.from_json(json.loads(json.dumps(met.to_json()))) == met


@pytest.mark.parametrize(
    ("narrow", "wide", "breach"),
    [
        (rules(imports="xml.dom"), rules(imports="xml"), "python-import=xml"),
        (rules(imports="* DENY:os"), rules(), "python-import=os"),
        (rules(syntax="For"), rules(syntax="loop"), "eval-syntax=Break"),
        (rules(calls="get*r"), rules(calls="get* DENY:set*"), "eval-call=get*"),
        (rules(attributes="*"), rules(attributes="* format"), "eval-attribute=format"),
        (rules(api="os.nice"), rules(api="os.nice os.fork"), "python-api=ALLOW:os.fork"),
        (rules(timeout=1), rules(timeout=2), "eval-timeout above 1s"),
        (rules(calls=""), rules(calls="", timeout=6), "eval-timeout above 5.0s"),
        (rules(namespace="closed"), rules(), "eval-namespace=adaptive"),
    ],
)
def test_a_breach_names_what_is_wider(narrow, wide, breach):
    assert narrow.within(wide)
    assert wide.breach(narrow) == breach


def test_a_budget_alone_does_not_turn_the_sublanguage_on():
    assert rules(timeout=1).effective() == rules(timeout=1)
    assert rules(calls="").effective().max_iterations == 1_000_000


@pytest.mark.parametrize(
    ("entries", "opens"),
    [("threads", False), ("* DENY:process-exec", False), ("DENY:process-exec os.system", True)],
)
def test_any_allowed_function_opens_process_exec(entries, opens):
    assert rules(api=entries).allows_process_exec() == opens


@given(st.text("ab*", max_size=6), st.text("ab", max_size=8))
def test_globs_match_as_fnmatch_does(glob, name):
    assert matches(glob, name) == fnmatch.fnmatchcase(name, glob)


@pytest.mark.parametrize(
    ("key", "entry", "advice"),
    [
        ("eval-syntax", "loops", 'did you mean "loop"'),
        ("eval-syntax", "Lamda", 'did you mean "Lambda"'),
        ("eval-syntax", "*", 'write "all"'),
        ("eval-attribute", "string-methods", 'did you mean "str-methods"'),
        ("eval-attribute", "__class__", "belongs in eval-magic"),
        ("eval-attribute", "\uff55pper", "not an attribute name"),
        ("eval-magic", "name", 'did you mean "__name__"'),
        ("eval-call", "math.sqrt", 'add "sqrt" to eval-attribute'),
        ("eval-import", "os path", "not a module name"),
        ("python-import", "scikit-learn", "not a module name"),
        ("python-import", "", "empty"),
        ("python-api", "thread", 'did you mean "threads"'),
        ("python-api", "os.sytem", 'did you mean "os.system"'),
    ],
)
def test_a_wrong_entry_gets_advice(key, entry, advice):
    assert advice in problem_with(key, entry)


def test_valid_entries_have_no_problem():
    valid = {
        "eval-call": "%time",
        "eval-magic": "__*__",
        "python-import": "xml.*",
        "eval-syntax": "all",
    }
    assert [problem_with(key, entry) for key, entry in valid.items()] == [None] * 4


@given(st.lists(st.text("abc*", max_size=9), max_size=80), st.text("abc*", max_size=12))
def test_many_globs_match_what_one_of_them_does(globs, name):
    globs += [f"*{number}*" for number in range(len(globs))]
    assert (name in Patterns(globs)) == any(matches(glob, name) for glob in globs)


def test_rules_that_equal_earlier_ones_are_compared_with_them_once(monkeypatch):
    earlier, later = (NameRules(frozenset({"once"})) for _ in range(2))
    assert name_set("python-import", earlier) is name_set("python-import", later)
    monkeypatch.setattr(NameRules, "__eq__", None)
    assert "once" in name_set("python-import", later)
