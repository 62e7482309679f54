import pytest

from pysb_kernel.policy.denial import refusal
from pysb_kernel.profiles.learning import folder_rule, learnable, propose

FOLDER = "/nowhere/ada/project"


def needing(rule, kind="file"):
    return refusal("p", kind, "read", "target", rule, layer="os")


def reads(*paths):
    return [f"expose-ro={path}" for path in paths]


@pytest.mark.parametrize(
    ("rule", "allowed"),
    [
        ("expose-ro=/data/a.csv", True),
        ("expose-rw=/data/tokenizer.json", True),
        ("net=pypi.org:443", True),
        ("python-import=math", True),
        (None, False),
        ("expose-ro=/data/.env", False),
        ("expose-ro=/home/ada/.aws/config", False),
        ("expose-ro=/data/credentials.json", False),
        ("expose-ro=/etc/shadow", False),
        ("expose-ro=/home/ada", False),
        ("expose-ro=/", False),
        ("expose-rw=/etc/cron.d/job", False),
        ("expose-ro=/dev/sda", False),
        ("net=localhost:8888", False),
        ("net=169.254.169.254:80", False),
        ("net=[::ffff:10.0.0.1]:443", False),
        ("net=ALLOW|tcp|0.0.0.0|80|IN", False),
        ("outputs=trusted", False),
    ],
)
def test_learning_opens_nothing_sensitive_by_itself(rule, allowed):
    assert learnable(needing(rule)) == allowed


def test_learning_lifts_no_budget_and_selects_no_profile():
    assert not learnable(needing("max-memory=9GB", "budget"))
    assert not learnable(needing("profile=workspace", "profile"))


@pytest.mark.parametrize(
    ("seen", "proposed"),
    [
        (reads("/d/x/a", "/d/x/a", "/d/x/b"), reads("/d/x/a", "/d/x/b")),
        (reads("/d/x/a", "/d/x/b", "/d/x/c"), reads("/d/x")),
        (reads("/d/x", "/d/x/y/a"), reads("/d/x")),
        (reads(*(f"/d/x/{a}/{b}" for a in "abc" for b in "abc")), reads("/d/x")),
        (reads("/d/x", "/d/x/.env"), reads("/d/x", "/d/x/.env")),
        (reads("/tmp/a", "/tmp/b", "/tmp/c"), None),
        (reads(*(f"/home/ada/{name}" for name in "abc")), None),
        (reads(*(f"/nowhere/ada/{name}" for name in "abc")), None),
        (["expose-ro=/d/x/a", "expose-rw=/d/x/a"], ["expose-rw=/d/x/a"]),
        ([f"expose-rw=/d/x/a.db{end}" for end in ("", "-wal", "-shm")], ["expose-rw=/d/x"]),
        (["eval-max-depth=100", "eval-max-depth=40"], ["eval-max-depth=100"]),
        (["outputs=trusted", "outputs=safe"], ["outputs=trusted"]),
        (["python-import=os.path", "python-import=os"], ["python-import=os"]),
        (['net={"host": "a.org:443", "methods": ["GET"]}', "net=a.org:443"], ["net=a.org:443"]),
    ],
)
def test_the_fewest_narrow_rules_are_proposed(seen, proposed):
    assert propose(map(needing, seen), FOLDER) == (proposed or seen)


@pytest.mark.parametrize(
    ("rule", "wider"),
    [
        ("expose-rw=/d/x/a", "expose-rw=/d/x"),
        ("expose-ro=/data/a", "expose-ro=/data"),
        ("expose-ro=/home/ada/a", None),
        ("expose-ro=/a", None),
        ("net=a.org", None),
    ],
)
def test_a_files_rule_widens_to_its_folder(rule, wider):
    assert folder_rule(rule) == wider
