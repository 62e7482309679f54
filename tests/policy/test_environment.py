import pytest

from pysb_kernel.profiles.host import worker_environment
from tests.support.policy import one_profile, problems_of, profile_of

HOST = {"PATH": "/bin", "A_KEY": "a", "B_KEY": "b", "EMPTY": "", "JPY_API_TOKEN": "t", "HOME": "/h"}


@pytest.mark.parametrize(
    ("keys", "seen"),
    [
        ({}, {}),
        (
            {"env": {"X": 1, "Y": "", "Z": "${A_KEY}-${NO:-${B_KEY}}"}},
            {"X": "1", "Y": "", "Z": "a-b"},
        ),
        ({"env": {"X": "${NO}", "Y": "${EMPTY:-default}"}}, {}),
        ({"env": {"X": "$A_KEY $${A_KEY}"}}, {"X": "$A_KEY ${A_KEY}"}),
        ({"env": {"*_KEY": "${*_KEY}"}}, {"A_KEY": "a", "B_KEY": "b"}),
        ({"env": {"A_KEY": "x", "*_KEY": "${*_KEY}"}}, {"A_KEY": "x", "B_KEY": "b"}),
        (
            {"env": {"A_K*Y": "long", "*_KEY": "as long", "A_KE*Y": "longest"}},
            {"A_KEY": "longest", "B_KEY": "as long"},
        ),
        ({"env": {"*": "${*}"}, "unenv": ["B*", "PWD"]}, {"A_KEY": "a"}),
        (
            {
                "env": {"*_KEY": "${*_KEY}"},
                "secrets": {"K": {"from-env": "A_KEY", "hosts": "a.org"}},
            },
            {"B_KEY": "b"},
        ),
    ],
)
def test_the_worker_sees_the_minimal_set_and_what_env_gives(keys, seen):
    assert worker_environment(profile_of(HOST, **keys), HOST) == {"PATH": "/bin", **seen}


def test_unenv_removes_from_the_minimal_set():
    assert worker_environment(profile_of(HOST, unenv="P*"), HOST) == {}


def test_env_cannot_hand_over_the_value_of_a_secret():
    text = one_profile({"env": {"X": "${A_KEY}"}, "secrets": {"A_KEY": {"hosts": "a.org"}}})
    assert "real value of a secret" in problems_of(text, environ=HOST)[0].message
