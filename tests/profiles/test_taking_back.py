"""Removing a saved rule, ending trust, and what a person is shown of an edit."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.profiles.removing import without_rule
from tests.support.policy import allows, catalogue_of, one_profile

HEAD = "default: p\nprofiles:\n  p:\n"

#: The profile's text, the rule, and the text without it.
REMOVALS = [
    ("    expose-ro: [/a, /b, /c]  # why\n", "expose-ro=/a", "    expose-ro: [/b, /c]  # why\n"),
    ("    expose-ro: [/a, /b, /c]\n", "expose-ro=/c", "    expose-ro: [/a, /b]\n"),
    (
        "    expose-ro: [/a,  # a\n      /b,]\n",
        "expose-ro=/b",
        "    expose-ro: [/a,  # a\n      ]\n",
    ),
    (
        "    expose-ro:\n    - /a  # a\n    - /b  # b\n",
        "expose-ro=/a",
        "    expose-ro:\n    - /b  # b\n",
    ),
    ("    expose-ro:\n    - /a\n    net: x.test\n", "expose-ro=/a", "    net: x.test\n"),
    ("    expose-ro: /a\n# end\n", "expose-ro=/a", "# end\n"),
    ("    expose-ro: [/a, /b, /a/]\n", "expose-ro=/a", "    expose-ro: [/b]\n"),
    ("    {expose-ro: [/a], outputs: scripts}\n", "outputs=scripts", "    {expose-ro: [/a]}\n"),
    ("    env: {A: '1', B: '2'}\n", "env=A", "    env: {B: '2'}\n"),
    ("    python-import:\n    - json\n", "python-import=json", "    python-import: []\n"),
    (
        "    extends: untrusted\n    eval-timeout: 60s\n",
        "eval-timeout=60s",
        "    extends: untrusted\n",
    ),
]


@pytest.mark.parametrize(("before", "rule", "after"), REMOVALS)
def test_a_removed_rule_leaves_the_rest_of_the_text_and_its_trust(project, before, rule, after):
    resolver = project.trusted(HEAD + before)
    (listed,) = (one for one in resolver.origins(resolver.default()) if one["rule"] == rule)
    assert listed["removable"]
    resolver.remove("p", rule)
    assert (project.folder / "sandbox.yaml").read_text() == HEAD + after
    assert rule not in [one["rule"] for one in resolver.origins(resolver.default())]
    assert project.resolver().describe()["trusted"]


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("{eval-timeout: 5s}", "eval-timeout=5s"),
        ("{outputs: text}", "outputs=text"),
        ("{expose-ro: /a, ignore: '*.key'}", "ignore=*.key"),
        ("{expose-rw: /a, expose-ro: /a/b}", "expose-ro=/a/b"),
        ("{python-import: ['DENY:os']}", "python-import=DENY:os"),
        ("{expose-ro: &shared [/a], expose-rw: *shared}", "expose-rw=/a"),
        ("{extends: notebook}", "net=x.test:443"),
    ],
)
def test_no_removal_widens_a_profile_or_changes_another_place(project, body, rule):
    resolver = project.trusted(text := f"{HEAD}    {body}\n")
    with pytest.raises(RuleRefused):
        resolver.remove("p", rule)
    assert (project.folder / "sandbox.yaml").read_text() == text


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab ,#[]'\"", min_size=1, max_size=6), min_size=1, max_size=4, unique=True),
    st.sampled_from([True, False, None]),
    st.sampled_from([20, 80]),
    st.data(),
)
def test_any_one_path_can_be_removed_however_the_file_is_laid_out(names, flow, width, data):
    paths = [f"/{name}x" for name in names]
    profile = {"expose-ro": paths, "net": ["x.test"]}
    text = yaml.safe_dump({"profiles": {"p": profile}}, default_flow_style=flow, width=width)
    gone = data.draw(st.sampled_from(paths))
    _, new = without_rule(catalogue_of(text), "p", f"expose-ro={gone}")
    assert new.profile("p").files.read_only == set(paths) - {gone}


def test_a_rule_is_removed_from_the_line_format_if_it_has_its_own_line(project):
    text = "expose-ro=/a # why\nexpose-ro=/b\npython-import=json,re\n"
    resolver = project.trusted(text, ".py-sandboxes")
    resolver.remove("default", "expose-ro=/a")
    with pytest.raises(RuleRefused, match=r"\.py-sandboxes:2: .* Edit the file"):
        resolver.remove("default", "python-import=re")
    assert (project.folder / ".py-sandboxes").read_text() == text.partition("\n")[2]


def test_removing_from_an_untrusted_file_trusts_no_more_of_it(project):
    project.write("profiles:\n  notebook: {extends: notebook, expose-ro: [/theirs]}\n")
    resolver = project.resolver()
    resolver.save("notebook", ["expose-ro=/a", "expose-ro=/b"])
    resolver.remove("notebook", "expose-ro=/a")
    default = project.resolver().default()
    assert [allows(default, "read", path) for path in ("/a", "/b", "/theirs")] == [0, 1, 0]


def test_nothing_is_removed_where_accepting_is_forbidden(project):
    resolver = project.trusted(f"learn: false\n{HEAD}    expose-ro: /a\n")
    with pytest.raises(RuleRefused, match="learn=false"):
        resolver.remove("p", "expose-ro=/a")


def test_ending_trust_takes_effect_at_once_and_leaves_the_file(project):
    resolver = project.trusted(text := one_profile({"expose_ro": "/a"}))
    assert resolver.describe()["has_trust"] and allows(resolver.default(), "read", "/a")
    resolver.untrust()
    assert not resolver.describe()["has_trust"] and not allows(resolver.default(), "read", "/a")
    assert resolver.describe()["changes"] is None
    assert (project.folder / "sandbox.yaml").read_text() == text


def changes(project):
    found = project.resolver().describe()["changes"]
    return [(one["change"], one["rule"], one["risk"]) for one in found]


BASE = {"extends": "notebook", "expose_ro": ["/d/a"], "net": "x.test", "eval_timeout": "5s"}
EDITS = [
    ({}, []),
    ({"expose_ro": ["/d/a", "/d/.ssh"]}, [("added", "expose-ro=/d/.ssh", "high")]),
    ({"net": []}, [("removed", "net=x.test", "low")]),
    (
        {"eval_timeout": "9s"},
        [("removed", "eval-timeout=5s", "medium"), ("added", "eval-timeout=9s", "low")],
    ),
]


@pytest.mark.parametrize(("edit", "expected"), EDITS)
def test_an_edit_is_shown_as_its_difference_from_what_was_trusted(project, edit, expected):
    project.trusted(one_profile(BASE))
    project.write(one_profile(BASE | edit) + "\n# edited\n")
    assert changes(project) == expected


def test_saved_rules_are_no_part_of_the_next_difference(project):
    project.resolver().save("notebook", ["expose-ro=/d/a"])
    file = project.folder / "sandbox.yaml"
    file.write_text(file.read_text() + "# edited\n")
    assert changes(project) == []


def test_the_difference_shows_what_changed_behind_the_same_words(project):
    (link := project.folder / "data").symlink_to(project.outside)
    project.environ["PLACE"] = "/d/a"
    project.trusted(one_profile({"extends": "notebook", "expose_ro": ["data", "${PLACE}"]}))
    link.unlink()
    link.symlink_to(project.home)
    assert sorted(changes(project)) == [
        ("added", "expose-ro=${PLACE}", "high"),
        ("added", f"expose-ro={project.home} (written data)", "high"),
        ("removed", f"expose-ro={project.outside} (written data)", "low"),
    ]


def test_a_path_that_an_edit_makes_writable_is_marked(project):
    project.trusted(one_profile({"expose_rw": "/d", "expose_ro": "/d/raw"}))
    project.write(one_profile({"expose_rw": "/d"}))
    assert changes(project) == [("removed", "expose-ro=/d/raw", "medium")]
