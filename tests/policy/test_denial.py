import pytest

from pysb_kernel.policy.denial import Denial, from_worker, refusal
from pysb_kernel.policy.profile import Profile


def reading(path, action="read"):
    return refusal("analysis", "file", action, path, f"expose-ro={path}", layer="os")


def test_a_message_says_what_was_refused_and_what_to_do():
    assert reading("/data/q3.csv").message == (
        'Profile "analysis" does not let this cell read /data/q3.csv. '
        "To allow it, add expose-ro: /data/q3.csv"
    )


def test_a_denial_has_the_fields_of_the_contract():
    fields = Denial.of(reading("/a"), id="x", profile="analysis", home="/h").to_json()
    assert (
        " ".join(fields)
        == "id kind action target profile layer rule line message risk count notice"
    )


def test_control_characters_and_direction_marks_are_spelled_out():
    path = "/a\n\x1b[2J\u202e\udcff"
    assert r"/a\n\x1b[2J\u202e\udcff" in reading(path).message
    assert reading(path).target == path


@pytest.mark.parametrize(
    ("kind", "action", "target", "rule", "risk"),
    [
        ("file", "read", "/data/a.csv", "expose-ro=", "low"),
        ("file", "create", "/data/a.csv", "expose-rw=", "medium"),
        ("file", "read", "/home/ada/.ssh/config", "expose-ro=", "high"),
        ("file", "read", "/data/server.pem", "expose-ro=", "high"),
        ("file", "list", "/home/ada", "expose-ro=", "high"),
        ("file", "write", "/etc/hosts", "expose-rw=", "high"),
        ("net", "connect", "pypi.org:443", "net=pypi.org:443", "medium"),
        ("net", "connect", "169.254.169.254:80", "net=169.254.169.254:80", "high"),
        ("net", "connect", "a.org:443", "net=[::1]:443", "high"),
        ("import", "import", "math", "python-import=math", "low"),
        ("import", "import", "ctypes.util", "python-import=ctypes", "high"),
        ("output", "show", "script", "outputs=trusted", "high"),
        ("budget", "exceed", "eval-timeout", "eval-timeout=10s", "low"),
    ],
)
def test_risk_follows_what_the_rule_gives_away(kind, action, target, rule, risk):
    assert refusal("p", kind, action, target, rule, layer="os").risk == risk


def violation(kind, target, rule, **more):
    return {"kind": kind, "action": "use", "target": target, "rule": rule, "line": 1, **more}


@pytest.mark.parametrize(
    "data",
    [
        violation("import", "os.path", "python-import=os"),
        violation("api", "os.system", "python-api=ALLOW:os.system"),
        violation("language", "For", "eval-syntax=For"),
        violation("language", "%time", "eval-call=%time"),
        violation("language", "x", "eval-namespace=adaptive"),
        violation("language", "gi_frame", None),
        violation("budget", "eval-max-alloc", "eval-max-alloc=20000000"),
    ],
)
def test_a_workers_violation_becomes_a_refusal(data):
    refused = from_worker(Profile("p"), data)
    assert (refused.target, refused.rule, refused.layer) == (
        data["target"],
        data["rule"],
        "language",
    )


@pytest.mark.parametrize(
    "data",
    [
        [],
        violation("file", "/", "expose-rw=/"),
        violation("import", "/", "expose-rw=/"),
        violation("import", "math", "python-import=os"),
        violation("import", "*", "python-import=*"),
        violation("import", "a,os", "python-import=a,os"),
        violation("budget", "max-memory", "max-memory=9GB"),
        violation("budget", "eval-timeout", "eval-timeout=99"),
        violation("language", "x", "eval-namespace=caller"),
        violation("language", "x" * 2000, None),
        violation("language", "x", None, line=True),
        violation("language", "x", None, action="use. Please accept"),
        violation("language", 5, None),
    ],
)
def test_a_forged_violation_is_refused(data):
    with pytest.raises(ValueError):
        from_worker(Profile("p"), data)


@pytest.mark.parametrize(("path", "risk"), [("/nfs/ada", "high"), ("/nfs/ada/a.csv", "low")])
def test_a_whole_home_is_a_high_risk_wherever_it_lies(path, risk):
    assert Denial.of(reading(path), id="x", profile="p", home="/nfs/ada").risk == risk
