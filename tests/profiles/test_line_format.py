import pytest

from pysb_kernel.policy.language.rules import LanguageRules, NameRules
from tests.support.policy import catalogue_of, problems_of

NAME = ".py-sandboxes"


def default_of(text, **options):
    return catalogue_of(text, NAME, **options).profile("default")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("expose=a", '"expose-r'),
        ("expose-ro a", "key=value"),
        ("expose-ro=a,b", "one path on each line"),
        ('expose-ro="a b"', "Write it bare"),
        ("expose-rw=/d", ".py-sandboxes:1"),
        ("expose-ro:x=a", "Only eval-* keys"),
        ("include more", "with the quotes"),
        ("env=A", "env=NAME=value"),
        ("net=ALLOW|tcp|a.org|443", "five fields"),
        ("python-api=threads", "ALLOW: or DENY:"),
        ("eval-call=len,DENY:abs", "two lines"),
        ("eval-timeout=2s", "repeated"),
        ("eval-timout:x=2s", '"eval-timeout"'),
        ("eval-syntax=comparison", '"compare"'),
        ("os-sandbox=none", "confines nothing"),
        ("os-sandbox=subprocess", "confines nothing"),
        ("provider=bwrap", '"os-sandbox"'),
        ("py-sandbox=maybe", "neither true nor false"),
        ("secrets=A", "needs sandbox.yaml"),
    ],
)
def test_a_wrong_line_is_named_with_its_fix(line, words):
    (problem,) = problems_of(f"expose-ro=/d\neval-timeout=1s\n{line}", NAME)
    assert problem.line == 3 and words in problem.message


def test_everything_is_denied_unless_granted():
    profile = default_of("python-api=DENY:native")
    assert profile.language.imports == NameRules()
    assert profile.language.api.allow == frozenset()
    assert not (profile.files.exposed or profile.net or profile.language.sublanguage)


def test_a_named_profile_has_its_own_eval_keys_and_the_files_other_rules():
    catalogue = catalogue_of("expose-ro=/d\neval-call=len\neval-timeout:slow=1m", NAME)
    slow = catalogue.profile("slow")
    assert slow.files.read_only == {"/d"}
    assert (slow.language.sublanguage, slow.language.calls, slow.language.timeout) == (
        True,
        None,
        60,
    )
    assert catalogue.profile("default").language.timeout is None


def test_py_sandbox_false_turns_the_language_layer_off():
    assert default_of("py-sandbox=false\neval-call=len").language == LanguageRules()


def test_lines_with_no_meaning_here_give_one_warning():
    text = "remote-result-guard=true\nbwrap.bind=/\nlearn=more\nport=80\nos-sandbox=BWRAP"
    document = catalogue_of(text, NAME).document
    (warning,) = document.warnings
    assert "remote-result-guard, bwrap.bind, learn" in warning
    assert (document.provider_options, document.setting("provider", None)) == ({}, "bwrap")


def test_an_unclear_use_kvm_is_warned_of():
    document = catalogue_of("qemu.use_kvm=yes", NAME).document
    assert document.provider_options == {"qemu.accelerator": "emulate"}
    assert ["neither true nor false" in warning for warning in document.warnings] == [True]


def test_the_options_of_qemu_are_passed_on():
    options = catalogue_of("qemu.memory=2G\nqemu.use_kvm=false", NAME).document.provider_options
    assert options == {"qemu.memory": "2g", "qemu.accelerator": "emulate"}


def test_a_variables_value_is_not_read_as_syntax():
    profile = default_of("expose-ro=/d/${A}", environ={"A": "${B} # x", "B": "b"})
    assert profile.files.read_only == {"/d/${B} # x"}


def test_problems_name_the_included_file(project):
    project.write('\nstate=wrong\ninclude ".py-sandboxes"', "more")
    problems = problems_of('include "more"\nwrong', NAME, folder=project.folder)
    assert [(problem.file.rpartition("/")[2], problem.line) for problem in problems] == [
        (NAME, 2),
        ("more", 1),
    ]


def test_includes_are_limited_in_number_and_size(project):
    for n in range(40):
        project.write(f'include "{n + 1}"', str(n))
    assert "32 includes" in problems_of('include "0"', NAME, folder=project.folder)[0].message
    for name in "ab":
        project.write("#" * 1_500_000, name)
    (problem,) = problems_of('include "a"\ninclude "b"', NAME, folder=project.folder)
    assert "2,000,000 bytes" in problem.message
