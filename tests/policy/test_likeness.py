"""Files that are taken for alike get the same verdict, whatever the rules."""

import itertools
import stat

import pytest

from pysb_kernel.broker.file_access import FileAccess
from pysb_kernel.broker.paths import Place, pin
from pysb_kernel.broker.rules import Refused
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.files import FilePolicy, decide
from pysb_kernel.policy.likeness import Likeness
from pysb_kernel.policy.operations import ACTIONS, Areas, File, Operation
from pysb_kernel.policy.protected import Protected

STEMS = ("1", "2", "a3", "__init__", "__init__1", "sandbox", ".1", ".~1", "lib1.so", "1-checkpoint")
ENDINGS = (
    "",
    ".csv",
    ".py",
    ".so",
    ".1",
    ".yaml",
    ".ipynb",
    ".IPYNB",
    ".py-sandboxes",
    ".egg-info",
)
FOLDERS = ("/d", "/d/lib", "/d/lib/x", "/d/.git", "/d/.ipynb_checkpoints", "/e", "/proc", "")
ONE = frozenset({"/d/2.csv", "/d/lib/2/inner", "/e/2"})


def policy_of(rules=None, protected=None):
    files = {"writable": frozenset({"/d"}), "dotfiles_closed": True} | (rules or {})
    return FilePolicy("p", FileRules(**files), Protected(**protected or {}))


POLICIES = [
    policy_of(),
    policy_of({"writable": frozenset({"/"})}),
    policy_of({"ignore": frozenset({"2*"})}),
    *(policy_of({key: ONE}) for key in ("read_only", "writable", "sources", "named")),
    *(
        policy_of(protected={key: paths})
        for key in Protected.__dataclass_fields__
        for paths in (ONE, frozenset({"/d/lib"}))
    ),
]


def test_files_that_are_alike_get_one_verdict():
    names, shared = [stem + ending for stem in STEMS for ending in ENDINGS], 0
    for policy, folder in itertools.product(POLICIES, FOLDERS):
        likeness, verdicts = Likeness(policy), {}
        for name in names:
            if (ending := likeness.ending(name, folder)) is not None:
                verdict = [
                    decide(policy, Operation(action, files=(File(f"{folder}/{name}", kind),)))
                    is None
                    for action in ACTIONS
                    for kind in (0, stat.S_IFREG)
                ]
                shared += ending in verdicts
                assert verdicts.setdefault(ending, verdict) == verdict, (policy, folder, name)
    assert shared > 1000


def test_what_may_lie_in_one_place_that_is_not_guarded_may_lie_in_any():
    inner = ["", *(f"/{stem}{ending}" for stem in STEMS for ending in ENDINGS), "/inner", "/x/a.py"]
    places = ("/d/a", "/d/2", "/d/lib", "/d/lib/2", "/d/lib/x", "/d/lib/a-b", "/d/.jupyter")
    compared = 0
    for policy in POLICIES:
        verdicts = [
            [
                (refusal := decide(policy, Operation(action, files=(File(place + name),))))
                is not None
                and refusal.rule is None
                for name in inner
                for action in ("read", "create", "symlink")
            ]
            for place in places
            if not Likeness(policy).is_guarded(place) and policy.rules.access(place).level
            if not decide(policy, Operation("create", files=(File(place),)))
        ]
        compared += len(verdicts)
        assert all(each == verdicts[0] for each in verdicts), policy
    assert compared > 50
    assert Likeness(policy_of()).is_guarded("/d/a", "/allowed/once")


class Judge(FileAccess):
    policy = None

    def may(self, verb, *paths):
        places = [Place(str(path), pin(str(path), follow=False)) for path in paths]
        try:
            return bool(self.permit(Operation(verb), *places))
        except Refused:
            return False
        finally:
            for place in places:
                place.__exit__()


@pytest.fixture
def judge(tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(50):
        (tmp_path / f"many/{number}.csv").touch()
    return Judge(Areas((), (), (), ()))


def test_a_remembered_verdict_ends_with_its_profile(judge, tmp_path):
    judge.policy = policy_of({"writable": frozenset({str(tmp_path)})})
    assert judge.may("unlink", tmp_path / "many/1.csv")
    judge.policy = policy_of({"read_only": frozenset({str(tmp_path)})})
    assert not judge.may("unlink", tmp_path / "many/2.csv")


@pytest.mark.parametrize("number", [0, 17, 49])
def test_one_closed_file_among_many_keeps_its_folder_in_place(judge, tmp_path, number):
    rules = {"writable": frozenset({str(tmp_path)})}
    judge.policy = policy_of(rules)
    assert judge.may("rename", tmp_path / "many", tmp_path / "moved")
    judge.policy = policy_of(rules | {"read_only": frozenset({f"{tmp_path}/many/{number}.csv"})})
    assert not judge.may("rename", tmp_path / "many", tmp_path / "moved")
