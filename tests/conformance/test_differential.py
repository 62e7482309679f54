"""Random file calls: allowed ones do what they do unconfined, and refused ones do nothing.

Each seed gives a sequence, which runs as one cell on a tree of its own. The calls that were not
refused are then made unconfined on an equal tree. The denials are compared with `landlock`'s.
PYSB_DIFFERENTIAL_SEEDS asks for more seeds than ten.
"""

import inspect
import json
import os
from collections import Counter
from functools import cache
from typing import NamedTuple

import pytest

from tests.support import file_calls
from tests.support.conformance import allowed, open_session
from tests.support.file_sequences import KINDS, READ_ONLY, WRITABLE, plant, sequence, tree_of
from tests.support.kernels import make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

SEEDS = range(int(os.environ.get("PYSB_DIFFERENTIAL_SEEDS", 10)))
#: Short enough that a cell lists all of its denials.
LENGTH = 300
#: Longer runs found these. The first sequence begins with them.
CORNERS = [
    ("open", "slash-a", "RDONLY"),
    ("truncate", "slash-a", 0),
    ("create", "slash-g", "WRONLY CREAT"),
    ("create", "missing/a/", "WRONLY CREAT"),
    ("create", "d/./", "WRONLY CREAT EXCL"),
    ("link", "missing", "a/b", False),
    ("link", "a/", "missing/../b", False),
    ("rename", "missing", "d/."),
    ("rename", "a", "d/../"),
    ("rename", "missing/a", "a/b"),
    ("rename", "a/", "missing/a"),
    ("unlink", "../read-only/to-a"),
    ("utime", "../read-only/to-a", 0, False),
]
REFUSED = ("EACCES", None)
each_seed = pytest.mark.parametrize("seed", SEEDS)


class Run(NamedTuple):
    outcomes: list[tuple]
    denials: list[dict]
    tree: dict[str, tuple]


def ignores(seed):
    """Reading takes a shorter way under a profile that ignores nothing."""
    return seed % 3 != 2


def profile_for(seed):
    return {
        "extends": "workspace",
        "expose-rw": [f"../tree{seed}/{name}" for name in WRITABLE],
        "expose-ro": [f"../tree{seed}/{name}" for name in READ_ONLY],
        "ignore": ["*.pem"] if ignores(seed) else [],
    }


def run_confined(session, root, seed, calls):
    result = session.run(f"outcomes_of({calls!r}, {str(root)!r})", profile=f"p{seed}")
    assert result.ok, result.error
    # A denial has no line if the worker was too busy to say in time, under any provider.
    assert {denial.line for denial in result.denials} - {None} == {1}
    told = json.dumps([denial.to_json() | {"id": None, "line": None} for denial in result.denials])
    return Run(result.value, json.loads(told.replace(str(root), "@")), tree_of(root))


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    return [
        sequence(folder / f"tree{s}", s, LENGTH, ignores=ignores(s), first=() if s else CORNERS)
        for s in SEEDS
    ]


@pytest.fixture(scope="module")
def runs_under(tmp_path_factory, sequences):
    @cache
    def run_all(provider):
        folder = tmp_path_factory.mktemp("confined")
        profiles = {f"p{seed}": profile_for(seed) for seed in SEEDS}
        project = make_project(folder, f"profiles: {json.dumps(profiles)}")
        for seed in SEEDS:
            plant(folder / f"tree{seed}")
        with open_session(project, provider) as session:
            allowed(session, inspect.getsource(file_calls))
            return [
                run_confined(session, folder / f"tree{seed}", seed, [step.call for step in steps])
                for seed, steps in enumerate(sequences)
            ]

    return run_all


@pytest.fixture(scope="module")
def runs(runs_under, provider):
    return runs_under(provider)


@each_seed
def test_what_is_not_refused_gives_the_unconfined_results_and_tree(sequences, runs, seed, tmp_path):
    pairs = zip(sequences[seed], runs[seed].outcomes, strict=True)
    made = [(step, outcome) for step, outcome in pairs if outcome != REFUSED]
    assert [step for step, (status, _) in made if step.forbidden and status == "ok"] == []
    plant(root := tmp_path / "tree")
    with file_calls.calls_in(str(root)) as unconfined:
        for step, outcome in made:
            assert outcome == unconfined.make(step.call), step.call
    assert runs[seed].tree == tree_of(root)


@each_seed
def test_only_what_the_manual_forbids_is_refused_and_each_is_one_denial(sequences, runs, seed):
    outcomes, denials, _ = runs[seed]
    pairs = zip(sequences[seed], outcomes, strict=True)
    refused = [step for step, outcome in pairs if outcome == REFUSED]
    assert [step for step in refused if not step.forbidden] == []
    assert sum(denial["count"] for denial in denials) == len(refused)
    named = {os.path.normpath(denial["target"]) for denial in denials}
    forbidden = [{os.path.normpath(f"@/{name}") for name in step.forbidden} for step in refused]
    assert named <= set().union(*forbidden)
    assert [names for names in forbidden if not names & named] == []


@each_seed
def test_each_provider_refuses_the_same_calls_in_the_same_words(sequences, runs, runs_under, seed):
    ours, theirs = runs[seed], runs_under("landlock")[seed]
    for step, *outcomes in zip(sequences[seed], ours.outcomes, theirs.outcomes, strict=True):
        assert outcomes[0] == outcomes[1], step.call
    for denials in zip(ours.denials, theirs.denials, strict=True):
        assert denials[0] == denials[1]


def test_the_sequences_hold_many_allowed_and_refused_calls_of_each_kind(sequences, runs):
    calls, reasons, own = Counter(), Counter(), Counter()
    for steps, run in zip(sequences, runs, strict=True):
        for step, (status, _) in zip(steps, run.outcomes, strict=True):
            calls.update([(step.call[0], status), status])
            if status == "EACCES":
                reasons.update({*step.forbidden.values()})
            elif status == "ok" and step.call[0] not in ("create", "mkdir", "link", "symlink"):
                own.update({os.path.basename(name) for name in step.names[:1]})

    def rare(counts, keys, least):
        return {key: counts[key] for key in keys if counts[key] < least}

    judged = set(KINDS) - {"stat", "lstat", "readlink", "read", "write", "fstat"}
    errors = ["ENOENT", "EEXIST", "ENOTDIR", "EISDIR", "ENOTEMPTY", "ELOOP", "EINVAL", "EBADF"]
    why = ["closed", "read-only", "ignored", "dotfile", ".git", "profile file", "symlink"]
    assert not rare(calls, [(kind, "ok") for kind in KINDS], 15)
    assert not rare(calls, [(kind, "EACCES") for kind in judged], 15)
    assert not rare(calls, errors, 10)
    assert not rare(reasons, [*why, "notebook", "notebook in capitals"], 10)
    assert not rare(own, [".made", "made.ipynb", "MADE.IPYNB"], 5)
