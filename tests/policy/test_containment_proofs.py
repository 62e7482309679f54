"""`check --within` against Z3. With `-s` it prints how often it says no where Z3 proves yes."""

import copy
import random
from collections import Counter

import pytest

from pysb_kernel.policy.containment import breach
from tests.support import prover
from tests.support.policy import FOLDER, profile_of

PATHS = ["/nowhere", FOLDER, *(f"{FOLDER}/{p}" for p in ("a", "a/b", "a/.c", "a/.c/b", "ab", ".c"))]
GLOBS = ["*.pem", "k.pem", "k*", "a/k*", "b/*.pem", f"{FOLDER}/a/k"]
HOSTS = ["*", "*.org", "*.a.org", "a.org", "x.a.org", "localhost", "127.0.0.1", "127.0.0.0/8"]
HOSTS += ["0.0.0.0/0", "10.0.0.0/7", "10.0.0.0/8", "10.0.0.1", "11.0.0.1", "203.0.113.0/24"]
PORTS = ["443", "443", "80", "80,443", "80-443", "444-8000", "*"]
URLS = ["/*", "/v1/*", "/v1/a", "/v*/a", "/*/a", "/v1/*a*", "/mcp"]
WORDS = ["*", "get*", "get_a", "*_a", "put"]
CALLERS = ["git", "curl", "python"]


def some(rng, values, most=2):
    return rng.sample(values, rng.randint(1, most))


def conditions(rng):
    keys = {
        "methods": some(rng, ["GET", "POST", "PUT"]),
        "paths": some(rng, URLS),
        "headers": {rng.choice(["x-a", "x-b"]): some(rng, WORDS)},
        "query": {"q": some(rng, WORDS)},
        "programs": some(rng, CALLERS),
    }
    return {key: value for key, value in keys.items() if rng.random() < 0.3}


def any_rule(rng):
    if rng.random() < 0.4:
        return {"host": f"{rng.choice(HOSTS)}:{rng.choice(PORTS)}"}
    words = (["ALLOW", "DENY"], ["tcp", "udp", "*"], HOSTS, PORTS, ["OUT", "OUT", "IN", "*"])
    return "|".join(map(rng.choice, words))


def http_rule(rng):
    return {"host": rng.choice(["a.org:443", "a.org:443", "*.org:*"])} | conditions(rng)


def protocol_rule(rng):
    rule = {"host": "a.org:443", "protocol": rng.choice(["mcp", "jsonrpc", "graphql", "postgres"])}
    if rule["protocol"] != "postgres":
        rule["paths"] = some(rng, URLS[:3])
    key = {"mcp": "tools", "jsonrpc": "calls"}.get(rule["protocol"])
    if rng.random() < 0.7:
        rule |= {key: some(rng, WORDS)} if key else {"read-only": True}
    return rule if rng.random() < 0.8 else http_rule(rng)


def secret(rng):
    host = {"host": rng.choice(["a.org:443", "*.org:*"])}
    host |= conditions(rng) if rng.random() < 0.5 else {}
    keys = {"from-env": rng.choice("AAAAAB"), "hosts": [host]}
    if rng.random() < 0.3 and "programs" not in keys["hosts"][0]:
        keys["programs"] = some(rng, CALLERS)
    return {"KEY": keys | ({"sign": "aws"} if rng.random() < 0.1 else {})}


def pick(*values):
    return lambda rng: rng.choice(values)


#: For each subject, its keys, and how to make one value or one entry of a list.
SUBJECTS = {
    "files": {
        "extends": pick("notebook"),
        "expose-ro": pick(*PATHS),
        "expose-rw": pick(*PATHS),
        "ignore": pick(*GLOBS),
    },
    "programs": {
        "exec": pick(*PATHS, "DENY:b", "DENY:curl", *(f"DENY:{path}" for path in PATHS[1:4])),
        "expose-rw": pick(*PATHS),
        "devices": pick("gpu", "/dev/nvidia0", "/dev/serial", "/dev/serial/a", "/dev/serial0"),
    },
    "hosts": {"net": any_rule},
    "requests": {"net": http_rule},
    "protocols": {"net": protocol_rule},
    "secrets": {"secrets": secret},
    "limits": {
        "max-memory": pick(10**8, 10**12),
        "max-processes": pick(10, 4096, 5000),
        "max-output": pick(10**6, 10**9),
        "max-disk": pick(10**6, 10**12),
        "eval-timeout": pick(1, 5),
        "state": pick("private", "fork", "shared"),
        "outputs": pick("text", "safe", "scripts", "trusted"),
    },
}
LISTS = {"expose-ro", "expose-rw", "ignore", "exec", "devices", "net"}


def changed(rng, keys, makers, times):
    """Add, drop or replace entries, so that a pair is near the line between yes and no."""
    keys = copy.deepcopy(keys)
    for key in rng.choices(list(makers), k=times):
        if key not in LISTS:
            keys[key] = makers[key](rng)
            continue
        entries = keys.setdefault(key, [])
        if entries and rng.random() < 0.4:
            entries.pop(rng.randrange(len(entries)))
        if rng.random() < 0.8:
            entries.append(makers[key](rng))
    return keys


def judged(inner, outer):
    """Whether `check` says within, and whether Z3 does. The first must imply the second."""
    said = breach(profile_of(**inner), profile_of(**outer)) is None
    access = prover.breach(inner, outer, FOLDER)
    assert not said or access is None, f"{inner} is not within {outer}: {access}"
    return said, access is None


@pytest.mark.parametrize("pairs", [60, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_within_is_never_said_where_z3_finds_a_breach(subject, pairs):
    rng, makers, outcomes = random.Random(subject), SUBJECTS[subject], Counter()
    while outcomes.total() < pairs:
        first = changed(rng, {}, makers, rng.randint(1, 5))
        second = changed(rng, first, makers, rng.randint(1, 3))
        if first != second:
            outcomes.update([judged(first, second), judged(second, first)])
    proved = outcomes[True, True] + outcomes[False, True]
    print(f"{subject}: of {pairs}, {proved} are within; we say no to {outcomes[False, True]}")
    assert outcomes[True, True] and outcomes[False, False]


@pytest.mark.parametrize(
    ("inner", "outer", "outcome"),
    [
        # A request to the address could name the banned host, which only the outer checks.
        ([{"host": "11.0.0.1:443"}], [{"host": "11.0.0.1:443"}, "DENY|*|a.org|*|*"], (0, 0)),
        ([{"host": "11.0.0.1:443"}], [{"host": "11.0.0.1:443"}, "DENY|*|a.org|80|*"], (1, 1)),
        ([{"host": "10.0.0.1:443"}], [{"host": "10.0.0.0/7:443"}], (0, 0)),
        ([{"host": "a.org:80,443"}], [{"host": "a.org:80"}, {"host": "a.org:443"}], (0, 1)),
    ],
)
def test_known_pairs(inner, outer, outcome):
    assert judged({"net": inner}, {"net": outer}) == outcome
