"""Ten times the rules cost about ten times the work, and a decision hardly more.

Work is counted in calls, Python's and C's, so that no clock is read.
"""

import cProfile
import json
from collections.abc import Callable
from typing import NamedTuple

import pytest

from pysb_kernel.policy import network_decisions as net
from pysb_kernel.policy.containment import within
from pysb_kernel.policy.language.rules import name_set
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.profile import Profile
from tests.support.policy import Project


class Kind(NamedTuple):
    """`{n}` is a rule's number, and `{ip}` that as two bytes. `wide` covers `narrow`."""

    key: str
    narrow: str
    wide: str
    decide: Callable[[Profile], object]


def file(profile):
    return profile.files.access("/nowhere/d7/a/b.csv")


def connection(host):
    return lambda profile: net.judge(profile.net, net.Destination(host, 443))


def request(profile):
    destination = net.Destination("a.org", 443)
    admitted = net.admitting(profile.net, destination)
    return net.judge_request(admitted, destination, HttpRequest("GET", "/v1/other"))


def module(profile):
    return "other.module" in name_set("python-import", profile.language.imports)


KINDS = {
    "read": Kind("expose-ro", "/nowhere/d{n}/a", "/nowhere/d{n}", file),
    "write": Kind("expose-rw", "/nowhere/d{n}/a", "/nowhere/d{n}", file),
    "ignored names": Kind("ignore", "*key{n}-*", "*key{n}-*", file),
    "ignored runs": Kind("ignore", "d{n}x/*/b.csv", "d{n}x/*/b.csv", file),
    "hosts": Kind("net", "ALLOW|tcp|a.h{n}.org|443|OUT", "*.h{n}.org", connection("b.org")),
    "ranges": Kind("net", "ALLOW|tcp|10.{ip}.1|443|OUT", "10.{ip}.0/24", connection("10.0.0.9")),
    "ports": Kind("net", "ALLOW|tcp|a.org|{n}|OUT", "*.org:{n}", connection("a.org")),
    "bans": Kind("net", "DENY|*|*.h{n}.org|*|*", "DENY|*|a.h{n}.org|80|OUT", connection("b.org")),
    "requests": Kind(
        "net",
        '{{"host": "a.org", "paths": "/v1/{n}/a"}}',
        '{{"host": "a.org", "paths": "/v1/{n}/*"}}',
        request,
    ),
    "imports": Kind("python-import", "m{n}.a", "m{n}", module),
    "denied imports": Kind("python-import", "DENY:m{n}", "DENY:m{n}.a", module),
    "variables": Kind("env", "V{n}=a", "V{n}=a", lambda profile: None),
}
BASE = {
    "ignore": ["expose-ro=/nowhere"],
    "env": ["unenv=W{n}_*"],
    "python-import": ["python-import=allowed{n}"],
}


def rules(kind: Kind, template: str, count: int) -> list[str]:
    templates = [f"{kind.key}={template}", *BASE.get(kind.key, ())]
    numbers = [{"n": n, "ip": f"{n // 256}.{n % 256}"} for n in range(1000, 1000 + count)]
    return list(dict.fromkeys(one.format(**number) for one in templates for number in numbers))


def as_yaml(texts: list[str]) -> str:
    keys = {}
    for key, _, value in (text.partition("=") for text in texts):
        keys.setdefault(key, []).append(value.split("=") if key == "env" else value)
    body = {key: dict(values) if key == "env" else values for key, values in keys.items()}
    return json.dumps({"default": "default", "profiles": {"default": body}})


def steps(project: Project, kind: Kind, count: int, name: str):
    """Yield the name of each step after doing it."""
    narrow, wide = (rules(kind, template, count) for template in (kind.narrow, kind.wide))
    project.write(as_yaml(narrow) if name == "sandbox.yaml" else "\n".join(narrow), name)
    project.write(as_yaml(wide), project.root / "ceiling.yaml")
    yield "set up"
    project.resolver().default()
    yield "load"
    project.resolver().trust()
    yield "trust"
    project.environ["PYSB_CEILING"] = str(project.root / "ceiling.yaml")
    resolver = project.resolver()
    profile = resolver.default()
    yield "cut to the ceiling"
    ceiling = project.resolver(config=project.root / "ceiling.yaml").default()
    assert within(profile, ceiling)
    within(ceiling, profile)
    yield "compare"
    received = Profile.from_json(json.loads(json.dumps(profile.to_json())))
    kind.decide(received)
    yield "send"
    kind.decide(received)
    yield "decide"
    resolver.describe()
    yield "describe"
    del project.environ["PYSB_CEILING"]
    project.resolver().save("default", ["net=new.org", "expose-ro=/new", "python-import=new"])
    yield "save one"
    if kind.key in ("expose-ro", "expose-rw", "net", "python-import") and "DENY" not in kind.wide:
        project.resolver().save("default", wide)
        yield "save many"


def calls(project: Project, *case) -> dict[str, int]:
    counts, running = {}, steps(project, *case)
    while True:
        with cProfile.Profile() as profiler:
            step = next(running, None)
        if step is None:
            return counts
        counts[step] = sum(entry.callcount for entry in profiler.getstats())


CASES = [(kind, "sandbox.yaml") for kind in KINDS]
CASES += [(kind, ".py-sandboxes") for kind in ("write", "hosts", "imports")]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_work_grows_no_faster_than_the_rules(tmp_path, kind, name):
    few, many = (calls(Project(tmp_path / f"{n:04}"), KINDS[kind], n, name) for n in (25, 250))
    most = {step: count * (3 if step == "decide" else 13) for step, count in few.items()}
    assert {step: (few[step], many[step]) for step in few if many[step] > most[step]} == {}


def calls_to_choose(project: Project, count: int) -> int:
    """What the host asks of the resolver for one more pinned cell with a `%%sandbox` line."""
    texts = [text for kind in KINDS.values() for text in rules(kind, kind.narrow, count)]
    resolver = project.resolver(config=project.write(as_yaml(texts)))

    def choose():
        pin = resolver.default()
        assert within(resolver.select("default", pin=pin), pin)

    choose()
    with cProfile.Profile() as profiler:
        choose()
    return sum(entry.callcount for entry in profiler.getstats())


def test_choosing_a_cells_profile_does_no_work_for_each_rule(tmp_path):
    few, many = (calls_to_choose(Project(tmp_path / f"{n:04}"), n) for n in (5, 100))
    assert many < few + 100
