"""The decisions that the broker, the gateway and the guards make are the judges here."""

import itertools
from functools import lru_cache, partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.policy.containment import breach, meet, within
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.language import registry
from pysb_kernel.policy.language.rules import BUDGETS, LISTS, name_set
from pysb_kernel.policy.network_decisions import Destination, admitting, judge, judge_request
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.profile import OUTPUTS, STATES, Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.policy.widening import extend, parse_rule
from pysb_kernel.profiles.host import HostContext, worker_environment
from tests.support.policy import FOLDER, judge_file, profile_of

HOST = {"A_KEY": "a", "B_KEY": "b", "TZ": "UTC", "K": "k"}
PATHS = [
    "/".join([FOLDER, *parts])
    for depth in range(4)
    for parts in itertools.product(["a", ".b", "c.pem"], repeat=depth)
]
GLOBS = ["*.pem", "a", "a/*.pem", f"{FOLDER}/a/a", f"{FOLDER}/*/.b"]
HOSTS = ["a.org", "x.a.org", "b.org", "10.0.0.1", "127.0.0.1", "192.0.2.1"]
NAMES = {
    "python-import": ["os", "os.path", "math"],
    "eval-syntax": ["For", "While", "BinOp"],
    "eval-call": ["len", "list", "abs"],
    "eval-attribute": ["upper", "format", "append"],
    "eval-import": ["os", "math"],
    "eval-magic": ["__name__", "__class__"],
}
FUNCTIONS = ["os.system", "subprocess.run", "os.kill"]


def some(*values):
    return st.lists(st.sampled_from(values), max_size=3)


def entries(*names):
    return some(*names, *(f"DENY:{name}" for name in names))


KEYS = {
    "extends": st.sampled_from(["notebook", "workspace", "untrusted", "calculator"]),
    "expose-ro": some("/", *PATHS[:13]),
    "expose-rw": some(*PATHS[:13]),
    "ignore": some(*GLOBS),
    "env": st.dictionaries(st.just("A_KEY"), st.sampled_from(["x", "${A_KEY}"]))
    | st.just({"*_KEY": "${*_KEY}"}),
    "unenv": some("TZ", "B*"),
    "net": st.lists(
        st.sampled_from(
            [
                *HOSTS,
                "*",
                "*.a.org",
                "*:*",
                "10.0.0.0/8:80-443",
                "DENY|*|x.a.org|*|*",
                "DENY|tcp|10.0.0.0/8|443|OUT",
                "ALLOW|*|*|80|*",
                {"host": "a.org", "methods": ["GET"]},
            ]
        ),
        max_size=3,
    ),
    "secrets": st.sampled_from(
        [{"K": {"hosts": host}} for host in ("a.org", "*.a.org", "x.a.org")]
    ),
    "python-api": entries("*", "process-exec", *FUNCTIONS),
    **{
        key: entries(*names, "all" if key == "eval-syntax" else "*") for key, names in NAMES.items()
    },
    "eval-timeout": st.sampled_from(["1s", "1m"]),
    "eval-max-iterations": st.sampled_from([10, 10**7]),
    "max-memory": st.sampled_from(["1GB", "4GB"]),
    "max-output": st.sampled_from(["1KB", "9GB"]),
    "state": st.sampled_from(STATES),
    "outputs": st.sampled_from(OUTPUTS),
}


@st.composite
def pairs(draw):
    """Two profiles that differ in a few keys, so that one often lies within the other."""
    names = st.lists(st.sampled_from(list(KEYS)), max_size=5)
    first = {name: draw(KEYS[name]) for name in draw(names)}
    second = first | {name: draw(KEYS[name]) for name in draw(names)[:2]}
    both = [profile_of(HOST, **first), profile_of(HOST, **second)]
    return draw(st.permutations(both))


@lru_cache(maxsize=64)
def file_accesses(files):
    decide = partial(judge_file, Profile("p", files), Protected())
    return {
        (action, path) for action in ("read", "write") for path in PATHS if not decide(action, path)
    }


def net_accesses(rules):
    for where in itertools.product(HOSTS, (80, 443), ("tcp", "udp"), ("IN", "OUT")):
        destination = Destination(*where)
        if rules and judge(rules, destination) is None:
            admitted = admitting(rules, destination)
            methods = ("GET", "POST")
            yield from (
                (where, m)
                for m in methods
                if not judge_request(admitted, destination, HttpRequest(m, "/"))
            )


def accesses(profile):
    """All that the profile allows, among the probes."""
    found = {*file_accesses(profile.files), *net_accesses(profile.net)}
    found |= set(worker_environment(profile, HOST).items())
    found |= {
        (secret.name, use) for secret in profile.secrets for use in net_accesses(secret.hosts)
    }
    language = profile.language.effective()
    for field, key in LISTS.items():
        rules = getattr(language, field)
        if key == "python-api":
            found |= {
                f for f in FUNCTIONS if not rules or registry.allows(rules.allow, rules.deny, f)
            }
        else:
            found |= {
                (key, name) for name in NAMES[key] if not rules or name in name_set(key, rules)
            }
    limits = {field: getattr(language, field) for field in BUDGETS} | vars(
        profile.limits.effective()
    )
    found |= {
        (name, n)
        for name, limit in limits.items()
        for n in range(13)
        if limit is None or 10**n <= limit
    }
    return found | {
        *STATES[: STATES.index(profile.state) + 1],
        *OUTPUTS[: OUTPUTS.index(profile.outputs) + 1],
    }


def test_a_profile_within_another_allows_nothing_that_the_other_refuses():
    narrower = []

    @settings(max_examples=400)
    @given(pairs())
    def check(pair):
        inner, outer = pair
        assert within(inner, inner)
        if within(inner, outer):
            ours, theirs = accesses(inner), accesses(outer)
            assert ours <= theirs
            narrower.append(ours < theirs)

    check()
    assert sum(narrower) >= 10


@settings(max_examples=200)
@given(pairs())
def test_a_cut_profile_allows_only_what_both_allow(pair):
    cut = meet(*pair)
    assert accesses(cut) <= accesses(pair[0]) & accesses(pair[1])
    assert within(cut, pair[1])


def path_sets():
    return st.frozensets(st.sampled_from(["/", *PATHS[:13]]), max_size=3)


FILE_RULES = st.builds(
    FileRules,
    path_sets(),
    path_sets(),
    st.frozensets(st.sampled_from(GLOBS), max_size=2),
    st.booleans(),
)


@settings(max_examples=300)
@given(FILE_RULES, FILE_RULES)
def test_file_rules_compare_and_meet_soundly(first, second):
    both = file_accesses(first) & file_accesses(second)
    cut = first.meet(second)
    assert file_accesses(cut) <= both
    assert cut.breach(first) is None and cut.breach(second) is None
    if first.breach(second) is None:
        assert file_accesses(first) == both
    if (
        first.ignore == second.ignore == frozenset()
        and first.dotfiles_closed == second.dotfiles_closed
    ):
        assert file_accesses(cut) == both


@given(FILE_RULES, st.sampled_from(["read", "write"]), st.sampled_from(PATHS))
def test_the_rule_of_a_refusal_allows_that_access_and_loses_none(files, action, path):
    profile = Profile("p", files)
    refused = judge_file(profile, Protected(), action, path)
    if refused and refused.rule:
        wider, _ = extend(profile, [parse_rule(refused.rule, HostContext(FOLDER, {}))])
        assert (action, path) in file_accesses(wider.files)
        # Exposing a parent brings the folders in between under `ignore`.
        assert files.ignore or file_accesses(wider.files) >= file_accesses(files)
    elif refused:
        with pytest.raises(RuleRefused):
            extend(profile, [parse_rule(f"expose-rw={path}", HostContext(FOLDER, {}))])


@pytest.mark.parametrize(
    ("inner", "outer", "example"),
    [
        ({"expose_ro": "/d/a"}, {"expose_rw": "/d"}, None),
        ({"expose_rw": "/d"}, {"expose_rw": "/d", "expose_ro": "/d/raw"}, "write /d/raw"),
        (
            {"expose_ro": "/d"},
            {"expose_ro": "/d", "ignore": "*.pem"},
            'read what matches "*.pem" in /d',
        ),
        ({"expose_ro": "."}, {"extends": "notebook"}, f"read dotfiles, such as {FOLDER}/.env"),
        ({"net": "a.org"}, {"net": "*.a.org"}, "reach a.org:443"),
        ({"env": {"A": "b"}}, {}, "see the variable A"),
        ({"python_import": "os"}, {"python_import": "math"}, "use python-import=os"),
        ({"max_output": "9GB"}, {}, "go past max-output=256_000_000"),
        ({"state": "fork"}, {"state": "private"}, "run with state=fork"),
        ({"extends": "untrusted"}, {"extends": "notebook"}, None),
    ],
)
def test_a_breach_names_an_access(inner, outer, example):
    assert breach(profile_of(**inner), profile_of(**outer)) == example
