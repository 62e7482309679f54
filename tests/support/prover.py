"""What a profile allows, as Z3 formulas. It follows the manual, and uses none of the kernel's code.

Each function takes a profile's keys as a file writes them, and says whether it allows the one
access that the variables above it describe.
"""

import ipaddress
from collections import defaultdict
from functools import cache

import z3
from z3 import And, Implies, Not, Or

_ANYTHING = z3.Full(z3.ReSort(z3.StringSort()))


def like(text, globs):
    """`text` names a text of the access. `solve` gives these claims their meaning."""
    return Or([z3.Bool(f"{text} ~ {glob}") for glob in globs])


def _regex(glob):
    first, *rest = map(z3.Re, glob.split("*"))
    return z3.Concat(first, *(p for each in rest for p in (_ANYTHING, each))) if rest else first


@cache
def _some_text_fits(claims):
    parts = [_regex(glob) if holds else z3.Complement(_regex(glob)) for glob, holds in claims]
    return _is_satisfiable(z3.SimpleSolver(), z3.InRe(z3.String("t"), z3.Intersect(*parts)))


def _is_satisfiable(solver, *formulas):
    solver.add(*formulas)
    verdict = solver.check()
    assert verdict != z3.unknown, solver.reason_unknown()
    return verdict == z3.sat


def solve(formula):
    """A model, or None. Z3 takes one text at a time, since with all at once it may never end."""
    solver, added = z3.SimpleSolver(), [formula]
    while _is_satisfiable(solver, *added):
        model, by_text = solver.model(), defaultdict(list)
        for claim in model.decls():
            text, _, glob = claim.name().partition(" ~ ")
            if glob:
                by_text[text].append((glob, z3.is_true(model[claim])))
        added = [
            Or([like(text, [glob]) != holds for glob, holds in _fewest(sorted(claims))])
            for text, claims in by_text.items()
            if not _some_text_fits(tuple(sorted(claims)))
        ]
        if not added:
            return model
    return None


def _fewest(claims):
    """Those that are enough to contradict each other."""
    for claim in list(claims):
        rest = [other for other in claims if other != claim]
        if rest and not _some_text_fits(tuple(rest)):
            claims = rest
    return claims


# A path, for files, programs and devices.
MAX_DEPTH = 6
NAMES = [f"name{n}" for n in range(MAX_DEPTH)]
DEPTH, WRITES = z3.Int("depth"), z3.Bool("writes")
IS_IN_FLOOR, IS_GPU = z3.Bools("is_in_floor is_gpu")


def _parts(path):
    return [part for part in path.split("/") if part]


@cache
def _has_run(globs, start=0):
    parts = _parts(globs)
    if start + len(parts) > MAX_DEPTH:
        return z3.BoolVal(False)
    fits = (like(NAMES[start + n], [part]) for n, part in enumerate(parts))
    return And(start + len(parts) <= DEPTH, *fits)


def _is_ignored(glob, exposed):
    if glob.startswith("/"):
        return _has_run(glob)
    length = len(_parts(glob))
    return Or(
        [
            And(_has_run(root), _has_run(glob, start))
            for root in exposed
            for start in range(MAX_DEPTH)
            if start + length > len(_parts(root))
        ]
    )


def _is_open(keys, exposed, writing):
    """The longest exposed path decides."""
    verdict = z3.BoolVal(False)
    for root in sorted(exposed, key=len):
        below = range(len(_parts(root)), MAX_DEPTH) if "extends" in keys else ()
        dotted = Or([And(n < DEPTH, like(NAMES[n], [".*"])) for n in below])
        verdict = z3.If(_has_run(root), And(Implies(writing, exposed[root]), Not(dotted)), verdict)
    return And(verdict, *(Not(_is_ignored(glob, exposed)) for glob in keys.get("ignore", ())))


def _at(path, formula):
    return solve(And(len(_parts(path)) == DEPTH, _has_run(path), formula)) is not None


def files(keys, folder):
    exposed = dict.fromkeys([*[folder] * ("extends" in keys), *keys.get("expose-ro", ())], False)
    exposed |= dict.fromkeys(keys.get("expose-rw", ()), True)
    # `exec` also opens a path for reading, if nothing else does.
    readable = _is_open(keys, exposed, False)
    run = [path for path in keys.get("exec", ()) if not path.startswith("DENY:")]
    exposed = dict.fromkeys([path for path in run if not _at(path, readable)], False) | exposed
    return And(DEPTH <= MAX_DEPTH, _is_open(keys, exposed, WRITES))


def programs(keys):
    allowed, banned = [IS_IN_FLOOR], []
    for entry in keys.get("exec", ()):
        text = entry.removeprefix("DENY:")
        if "/" in text:
            (allowed if text == entry else banned).append(_has_run(text))
        else:
            banned += [And(n + 1 == DEPTH, like(name, [text])) for n, name in enumerate(NAMES)]
    return And(DEPTH > 0, DEPTH <= MAX_DEPTH, Or(allowed), Not(Or(banned)))


def devices(keys):
    listed = keys.get("devices", ())
    by_path = And(Not(IS_GPU), Or([_has_run(one) for one in listed if one != "gpu"]))
    is_node = _has_run("/dev/nvidia0")
    exists = Implies(is_node, DEPTH == 2)  # A node is no folder.
    return And(exists, Or(by_path, And("gpu" in listed, Or(IS_GPU, is_node))))


# A connection, and one request or call on it. A name has resolved to ADDRESS.
BY_NAME, IS_UDP, LISTENS, MUTATES, IS_HTTP = z3.Bools("by_name is_udp listens mutates is_http")
HOST, PROGRAM, METHOD, PATH, SPOKEN, CALLED = (
    "host",
    "program",
    "method",
    "path",
    "spoken",
    "called",
)
ADDRESS, PORT = z3.BitVec("address", 32), z3.Int("port")
#: A connection to a bare address may call its server HOST, in its TLS hello or a header.
CLAIMS_HOST = z3.Bool("claims_host")

_CLOSED = (
    *("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"),
    *("100.64.0.0/10", "224.0.0.0/4", "0.0.0.0/8", "192.0.0.0/24", "198.18.0.0/15"),
    *("240.0.0.0/4", "168.63.129.16/32"),
)


def _network(host):
    text = "127.0.0.1" if host == "localhost" else host
    return ipaddress.ip_network(text) if text[0].isdigit() else None


def _holds(network):
    return ADDRESS & int(network.netmask) == int(network.network_address)


_IS_CLOSED = Or([_holds(ipaddress.ip_network(text)) for text in _CLOSED])


def _fields(rule):
    """Verdict, protocols, host, ports, directions and further keys."""
    if isinstance(rule, dict):
        host, _, ports = rule["host"].rpartition(":")
        return "ALLOW", "tcp", host, ports, "OUT", rule
    return *rule.split("|"), {}


def _applies(protocols, ports, directions):
    spans = [part.split("-") for part in ports.replace("*", "0-65535").split(",")]
    return And(
        Or([And(int(span[0]) <= PORT, int(span[-1]) >= PORT) for span in spans]),
        protocols == "*" or IS_UDP == (protocols == "udp"),  # noqa: SIM300
        directions == "*" or LISTENS == (directions == "IN"),  # noqa: SIM300
    )


def _has_name(host):
    return host.endswith("/0") or (not _network(host) and like(HOST, [host]))


def _has_address(host):
    return host == "*" or (_network(host) is not None and _holds(_network(host)))


def _opens_address(host):
    network = _network(host)
    names_closed = network and any(network.subnet_of(ipaddress.ip_network(n)) for n in _CLOSED)
    return And(_has_address(host), Or(LISTENS, bool(names_closed), Not(_IS_CLOSED)))


def _conditions(keys):
    met = [like(PROGRAM, keys["programs"])] if "programs" in keys else []
    if "methods" in keys:
        met += [IS_HTTP, like(METHOD, keys["methods"])]
    if "paths" in keys:
        met += [IS_HTTP, like(PATH, keys["paths"])]
    for kind in ("headers", "query"):
        for name, globs in keys.get(kind, {}).items():
            met += [IS_HTTP, z3.Bool(f"has {kind} {name}"), like(f"{kind} {name}", globs)]
    if "protocol" in keys:
        met += [like(SPOKEN, [keys["protocol"]]), (keys["protocol"] != "postgres") == IS_HTTP]
        met += [Not(MUTATES)] * keys.get("read-only", False)
        met += [
            like(CALLED, ["(handshake)", *keys[key]]) for key in ("tools", "calls") if key in keys
        ]
    return And(met)


def _matching(rules, verdict, fits):
    return Or(
        [
            And(fits(host), _applies(protocols, ports, directions), _conditions(keys))
            for own, protocols, host, ports, directions, keys in map(_fields, rules)
            if own == verdict
        ]
    )


def _admits(rules):
    return z3.If(
        BY_NAME, _matching(rules, "ALLOW", _has_name), _matching(rules, "ALLOW", _opens_address)
    )


def net(keys):
    rules = keys.get("net", ())
    return And(
        Implies(LISTENS, Not(BY_NAME)),
        Implies(Or(LISTENS, IS_UDP), Not(CLAIMS_HOST)),
        like(PATH, ["/*"]),
        _admits(rules),
        Implies(_IS_CLOSED, _matching(rules, "ALLOW", _opens_address)),
        Not(_matching(rules, "DENY", _has_address)),
        Implies(BY_NAME, Not(_matching(rules, "DENY", _has_name))),
    )


def claims(inner, outer):
    """Whether `inner` lets a bare address be called by a name that `outer` bans.

    Any DENY by name makes the gateway check names, and so does a condition on what is said.
    """
    rules = inner.get("net", ())
    if any(own == "DENY" and not _network(host) for own, _, host, *_ in map(_fields, rules)):
        return z3.BoolVal(False)
    plain = [rule for rule in rules if _fields(rule)[-1].keys() <= {"host", "programs"}]
    return And(
        net(inner),
        Not(BY_NAME),
        CLAIMS_HOST,
        _matching(plain, "ALLOW", lambda host: host != "localhost" and _opens_address(host)),
        _matching(outer.get("net", ()), "DENY", lambda h: not _network(h) and _has_name(h)),
    )


def secrets(keys):
    """Whether a secret is put into the request, given a net rule."""
    return Or(
        [
            And(
                like("secret", [f"{name} {secret['from-env']} {secret.get('sign')}"]),
                _admits(secret["hosts"]),
                _conditions(secret),
            )
            for name, secret in keys.get("secrets", {}).items()
        ]
    )


_DEFAULTS = {"max-processes": 4096, "max-output": 256 * 10**6, "max-disk": 100 * 10**9}
_ORDERS = {
    "state": (["private", "fork", "shared"], "shared"),
    "outputs": (["text", "safe", "scripts", "trusted"], "safe"),
}


def limits(keys):
    given = _DEFAULTS | {key: keys[key] for key in keys if key.startswith(("max-", "eval-timeout"))}
    given |= {key: order.index(keys.get(key, usual)) for key, (order, usual) in _ORDERS.items()}
    return And([z3.Int(key) <= most for key, most in given.items()])


def breach(inner, outer, folder):
    """An access that `inner` allows and `outer` refuses, or None if Z3 proves there is none."""
    kinds = (lambda keys: files(keys, folder), programs, devices, net, secrets, limits)
    pairs = ((allows(inner), allows(outer)) for allows in kinds)
    asked = [And(ours, Not(theirs)) for ours, theirs in pairs if not ours.eq(theirs)]
    models = map(solve, (*asked, claims(inner, outer)))
    return next((model for model in models if model is not None), None)
