"""The first choice is what a person wants, and is never a home, `/` or a credential."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pysb_kernel.policy.choice import Surroundings, is_asked_by
from pysb_kernel.policy.denial import Denial, refusal
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.session.choices import choices_for

FOLDERS = """proj/notebooks/out proj/data/raw proj/data/processed proj/src proj/models proj/figures
sets/train/cats sets/train/dogs Downloads tokens .ssh"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("choices") / "ada"
    for name in FOLDERS.split():
        (home / name).mkdir(parents=True)
    (home / "proj/reports").symlink_to(home)
    return str(home)


def denial_of(home, action, name):
    path = os.path.normpath(os.path.join(home, name))
    rule = f"{'expose-ro' if action in ('read', 'list') else 'expose-rw'}={path}"
    refused = refusal("notebook", "file", action, path, rule, layer="os")
    return Denial.of(refused, id="1", profile="notebook", home=home)


def offered(home, denial, granted=(), folder="/proj/notebooks", project="/proj"):
    granted = [f"expose-ro={home}/{name}" for name in granted]
    return choices_for(denial, Surroundings(home + folder, home + project, home, {}, granted))


def paths_of(choice, home):
    return " ".join(rule.partition("=")[2].removeprefix(f"{home}/") for rule in choice.rules)


@pytest.mark.parametrize(
    ("action", "name", "first"),
    [
        ("create", "proj/notebooks/out/a.png", "proj/notebooks"),
        ("create", "proj/notebooks/.a.tmp", "proj/notebooks"),
        ("create", "proj/notebooks/token_counts.csv", "proj/notebooks"),
        ("read", "proj/data/raw/a.csv", "proj/data"),
        ("list", "proj/data/raw", "proj/data"),
        ("read", "proj/src/a.py", "proj/src proj/data"),
        ("create", "proj/models/a.pkl", "proj/models proj/figures"),
        ("create", "proj/data/processed/day1/a.csv", "proj/data/processed"),
        ("create", "proj/cache", "proj/cache"),
        ("read", "proj/config.json", "proj/config.json"),
        ("create", "proj/model.pkl.tmp", "proj"),
        ("list", "proj", "proj"),
        ("read", "sets/train/cats/1.jpg", "sets/train/cats"),
        ("read", "Downloads/a.csv", "Downloads/a.csv"),
        ("read", "tokens/a.txt", "tokens/a.txt"),
        ("create", "results.csv", "results.csv"),
        ("create", "results.csv.tmp", "results.csv.tmp"),
        ("read", "/etc/fstab", "/etc/fstab"),
        ("create", "/tmp/a.csv", "/tmp/a.csv"),
        *(("list", name, "") for name in (".", "..", "/", "/home", "/home/ben", "/tmp", ".ssh")),
        *(("read", name, "") for name in ("proj/.env", "proj/data/a.pem", ".ssh/config")),
        *(("create", name, "") for name in ("proj/.git/hooks/a", ".bash_profile", ".aws")),
        ("read", "proj/passwords/mail.txt", "proj/passwords/mail.txt"),
        ("read", "/var/home/ben/a.csv", "/var/home/ben/a.csv"),
        ("read", "/mnt/c/Users/ada/a.csv", "/mnt/c/Users/ada/a.csv"),
    ],
)
def test_the_first_choice(home, action, name, first):
    assert paths_of(offered(home, denial_of(home, action, name))[0], home) == first


@pytest.mark.parametrize(
    ("name", "granted", "first"),
    [
        ("sets/train/dogs/1.jpg", "sets/train/cats", "sets/train"),
        ("sets/a.csv", "Downloads", "sets"),
        ("proj/params.json", "proj/config.json", "proj"),
    ],
)
def test_a_second_question_nearby_offers_the_folder_that_holds_both(home, name, granted, first):
    assert paths_of(offered(home, denial_of(home, "read", name), [granted])[0], home) == first


NAMES = st.sampled_from([*FOLDERS.replace("/", " ").split(), "..", ".env", "a.tmp", "a.csv", "new"])


@given(
    st.sampled_from(["read", "list", "write", "create", "delete", "rename"]),
    st.lists(NAMES, max_size=4).map("/".join),
    st.lists(st.sampled_from(FOLDERS.split()), max_size=2),
    st.sampled_from([("/proj/notebooks", "/proj"), ("/proj", "/proj"), ("", "")]),
)
def test_every_choice_allows_the_call_and_none_but_its_own_holds_the_home(
    home, action, name, granted, place
):
    denial = denial_of(home, action, name)
    choices = offered(home, denial, granted, *place)
    assert (denial.rule,) in [choice.rules for choice in choices]
    for index, choice in enumerate(choices):
        assert not choice.rules or is_asked_by(choice.rules, denial)
        if lies_in(home, {rule.partition("=")[2] for rule in choice.rules}):
            assert index > 0 and choice.rules == (denial.rule,)


@pytest.mark.parametrize(
    ("kind", "target", "rule", "refuses"),
    [
        ("net", "api.example.org:443", "net=api.example.org:443", False),
        ("net", "10.0.0.5:5432", "net=10.0.0.5:5432", False),
        ("net", "169.254.169.254:80", "net=169.254.169.254:80", True),
        ("net", "metadata.example:80", "net=169.254.169.254:80", True),
        ("env", "DATA_VERSION", "env=DATA_VERSION=${DATA_VERSION}", False),
        ("env", "API_TOKEN", "env=API_TOKEN=${API_TOKEN}", True),
        ("budget", "eval-timeout", "eval-timeout=60s", True),
    ],
)
def test_a_secret_or_a_budget_is_refused_first(home, kind, target, rule, refuses):
    refused = refusal("notebook", kind, "connect", target, rule, layer="os")
    choices = offered(home, Denial.of(refused, id="1", profile="notebook", home=home))
    assert [choice.rules for choice in choices] == [()] * refuses + [(rule,)]
