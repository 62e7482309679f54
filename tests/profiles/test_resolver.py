import os
import subprocess
import sys

import pytest

from pysb_kernel.policy.errors import ProfileError, RuleRefused, SelectionRefused, UnknownProfile
from pysb_kernel.profiles import discovery
from pysb_kernel.profiles.host import worker_environment
from pysb_kernel.profiles.resolver import ProfileResolver
from tests.support.policy import allows, one_profile

WIDE = """
    profiles:
      wide: {expose-ro: /d}
      part: {expose-ro: sub, eval-timeout: 2s}
"""


def refusal_of(resolver, name, **options):
    with pytest.raises(SelectionRefused) as caught:
        resolver.select(name, **options)
    return caught.value.refusal


class TestFinding:
    def test_with_no_file_the_folder_is_read_only(self, project):
        profile = project.resolver().default()
        assert allows(profile, "read", project.folder / "a")
        assert not allows(profile, "create", project.folder / "a")

    @pytest.mark.parametrize("name", ["notebook", "workspace"])
    def test_home_and_the_root_are_not_exposed(self, project, name):
        for folder in (project.home, "/"):
            assert not ProfileResolver(folder, project.environ).choose(name).files.exposed

    def test_the_nearest_file_wins(self, project):
        project.write_users(one_profile({"provider": "qemu", "state": "private"}))
        assert project.resolver().default().provider == "qemu"
        assert project.trusted("python-import=a", ".py-sandboxes").default().name == "default"
        resolver = project.trusted("default: workspace")
        assert resolver.default().name == "workspace"
        assert ".py-sandboxes is not read" in resolver.warnings[0]
        project.environ["PYSB_CONFIG"] = str(project.write("default: calculator", "other.yaml"))
        assert project.resolver().default().name == "calculator"

    @pytest.mark.parametrize(
        ("variable", "value", "words"),
        [
            ("PYSB_CONFIG", "/nowhere/a.yaml", "no such profile file"),
            ("PYSB_CEILING", "/nowhere/a.yaml", "no such profile file"),
            ("PYSB_PROFILE", "untrustd", '"untrusted"'),
            ("PYSB_PROVIDER", "none", "confines nothing"),
        ],
    )
    def test_a_wrong_variable_is_an_error(self, project, variable, value, words):
        project.environ[variable] = value
        resolver = project.resolver()
        with pytest.raises(ProfileError, match=words):
            resolver.refresh()

    @pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
    def test_a_profile_file_must_be_a_regular_file(self, project, make):
        make(project.folder / "sandbox.yaml")
        with pytest.raises(ProfileError, match="not a regular file"):
            project.resolver().refresh()

    def test_an_invalid_file_fails_until_it_is_mended(self, project):
        resolver = project.resolver()
        assert (resolver.refresh(), resolver.refresh()) == (True, False)
        project.write("default: calculater")
        for _ in range(2):
            with pytest.raises(ProfileError, match=r"sandbox.yaml:1: .*calculator"):
                resolver.refresh()
        assert resolver.default().name == "notebook"
        project.write("default: calculator")
        assert resolver.refresh()
        assert resolver.default().name == "calculator"

    def test_profiles_are_the_same_objects_while_nothing_changes(self, project):
        resolver = project.trusted(WIDE)
        before = resolver.default(), resolver.select("wide"), resolver.select("calculator")
        (project.folder / "sandbox.yaml").touch()
        resolver.refresh()
        after = resolver.default(), resolver.select("wide"), resolver.select("calculator")
        assert list(map(id, before)) == list(map(id, after))

    def test_start_up_without_a_file_loads_no_heavy_module(self, project):
        code = (
            "import sys; from pysb_kernel.profiles.resolver import ProfileResolver\n"
            "ProfileResolver('.', {'HOME': '/nowhere'}).default()\n"
            "print(sorted({'yaml', 'difflib', 'hashlib', 'asyncio'} & set(sys.modules)))"
        )
        assert subprocess.check_output([sys.executable, "-c", code], cwd=project.folder) == b"[]\n"


class TestSelecting:
    @pytest.mark.parametrize("name", ["notebook", "calculator", "untrusted", "wide", "part"])
    def test_narrower_and_declared_profiles_are_free(self, project, name):
        assert project.trusted(WIDE).select(name).name == name

    def test_a_wider_profile_is_a_denial_that_a_person_may_accept(self, project):
        resolver = project.resolver()
        refused = refusal_of(resolver, "workspace")
        assert (refused.kind, refused.target, refused.rule) == (
            "profile",
            "workspace",
            "profile=workspace",
        )
        assert resolver.select("workspace", accepted=True).files.writable
        refusal_of(resolver, "workspace")
        resolver.grant("notebook", refused.rule)
        assert resolver.select("workspace").files.writable
        refusal_of(resolver, "workspace", pin=resolver.choose("untrusted"))
        resolver.revoke("notebook", refused.rule)
        refusal_of(resolver, "workspace")

    def test_an_unknown_name_gets_the_nearest(self, project):
        with pytest.raises(UnknownProfile, match='"workspace"'):
            project.resolver().select("worksapce")

    def test_a_pin_holds_against_declared_profiles(self, project):
        resolver = project.trusted(WIDE, pin="notebook")
        assert refusal_of(resolver, "wide", accepted=True).rule is None
        assert resolver.select("part").files.dotfiles_closed
        assert refusal_of(project.resolver(), "wide", pin=resolver.default()).rule is None
        assert refusal_of(project.resolver(owned=True, pin="notebook"), "wide").rule

    def test_a_pin_holds_against_the_grants_of_another_profile(self, project):
        resolver = project.resolver(pin="notebook", owned=True)
        resolver.grant("calculator", "expose-ro=/d")
        assert not allows(resolver.select("calculator"), "read", "/d")

    def test_a_pin_holds_against_a_change_of_provider(self, project):
        text = "provider: qemu\nprofiles: {weak: {state: private, provider: landlock}}"
        assert "provider" in refusal_of(project.trusted(text, pin="notebook"), "weak").message


class TestGranting:
    @pytest.mark.parametrize("name", ["${HOME}", "a#b", "*", "a,b", "'a\"", "a\nb", "~", " a "])
    def test_a_granted_path_is_literal(self, project, name):
        resolver = project.resolver()
        resolver.grant("notebook", f"expose-ro=/d/{name}")
        assert resolver.default().files.read_only == {str(project.folder), f"/d/{name}"}

    def test_a_granted_path_that_became_a_link_opens_nothing_else(self, project):
        (project.outside / "a").symlink_to(project.home)
        resolver = project.resolver()
        resolver.grant("notebook", f"expose-ro={project.outside}/a")
        assert not allows(resolver.default(), "list", project.home)

    @pytest.mark.parametrize(
        "rule",
        [
            "expose-ro=.",
            "expose-ro=sub",
            "python-import=os",
            "eval-syntax=For",
            "eval-timeout=1s",
            "max-output=1KB",
            "outputs=text",
        ],
    )
    def test_a_rule_never_narrows(self, project, rule):
        resolver = project.resolver()
        profile = resolver.choose("workspace")
        assert resolver.widen(profile, [rule]) is profile

    @pytest.mark.parametrize(
        ("keys", "rule", "words"),
        [
            ({"ignore": "*.pem"}, "expose-ro=/a.pem", "ignores"),
            ({"python_import": "DENY:os"}, "python-import=os.path", "DENY"),
            ({"python_api": "DENY:process-exec"}, "python-api=ALLOW:os.system", "DENY"),
            ({"eval_syntax": "DENY:loop"}, "eval-syntax=For", "DENY"),
            ({"net": "DENY|*|*|*|*"}, "net=a.org", "forbids"),
            ({}, "state=shared", "Edit the profile file"),
            ({}, "expose=/a", '"expose-r'),
            ({}, "expose-ro=", "does not name a path"),
            ({}, "max-memory=lots", "not a number"),
            ({}, "profile=nothing", "no profile"),
        ],
    )
    def test_some_rules_cannot_be_granted(self, project, keys, rule, words):
        resolver = project.trusted(one_profile(keys))
        with pytest.raises(RuleRefused, match=words):
            resolver.grant("p", rule)
        assert resolver.grants == {}

    def test_a_pinned_kernel_accepts_rules_only_under_a_ceiling(self, project):
        with pytest.raises(RuleRefused, match="PYSB_CEILING"):
            project.resolver(pin="notebook").grant("notebook", "expose-ro=/d")
        project.set_ceiling(expose_ro="/")
        project.resolver(pin="notebook").grant("notebook", "expose-ro=/d")

    @pytest.mark.parametrize(
        ("text", "name"), [("learn: false", "sandbox.yaml"), ("learn=false", ".py-sandboxes")]
    )
    def test_learn_false_forbids_accepting_even_when_untrusted(self, project, text, name):
        project.write(text, name)
        resolver = project.resolver(owned=True)
        assert not resolver.may_learn
        with pytest.raises(RuleRefused, match="learn=false"):
            resolver.widen(resolver.default(), ["expose-ro=/d"])

    def test_describe_says_where_each_rule_came_from(self, project):
        project.set_ceiling(expose_ro="/", max_memory="1GB")
        resolver = project.trusted("profiles:\n  notebook:\n    extends: notebook\n    ignore: k")
        resolver.grant("notebook", "expose-ro=/d")
        rules = resolver.describe()["profiles"]["notebook"]["rules"]
        assert {rule["rule"]: rule["origin"] for rule in rules} == {
            "expose-ro=/d": "session",
            f"expose-ro={project.folder}": "built-in notebook",
            "ignore=k": f"{project.folder}/sandbox.yaml:4",
            "max-memory=1GB": f"ceiling, {project.root}/ceiling.yaml:1",
            "checkpoint=true": "implied",
        }


class TestCeiling:
    def test_it_cuts_every_profile(self, project):
        project.set_ceiling(expose_ro="/d/a", max_memory="1GB", outputs="text")
        resolver = project.trusted(WIDE)
        for profile in (resolver.select("wide"), resolver.choose("wide")):
            assert profile.files.read_only == {"/d/a"}
            assert (profile.limits.memory, profile.outputs) == (10**9, "text")

    @pytest.mark.parametrize(
        "rule",
        [
            "expose-ro=/e",
            "expose-rw=/d/a",
            "net=a.org",
            "max-memory=2GB",
            "outputs=trusted",
            "python-import=os",
        ],
    )
    def test_it_bounds_every_acceptance(self, project, rule):
        project.set_ceiling(expose_ro="/d", max_memory="1GB", python_import="math")
        resolver = project.resolver()
        resolver.grant("notebook", "expose-ro=/d/a")
        for accept in (resolver.grant, lambda name, rule: resolver.save(name, [rule])):
            with pytest.raises(RuleRefused, match="past the ceiling"):
                accept("notebook", rule)

    def test_lowering_it_ends_grants(self, project):
        project.set_ceiling(expose_ro="/d")
        resolver = project.resolver()
        resolver.grant("notebook", "expose-ro=/d/a")
        resolver.grant("notebook", "expose-ro=/d/b")
        project.set_ceiling(expose_ro="/d/b")
        resolver.refresh()
        assert resolver.default().files.read_only == {"/d/b"}

    def test_the_variable_does_not_lift_the_systems(self, project, monkeypatch):
        monkeypatch.setattr(discovery, "SYSTEM_FOLDER", str(project.outside))
        project.write(one_profile({"outputs": "text"}), project.outside / "ceiling.yaml")
        project.set_ceiling(outputs="trusted")
        assert project.resolver().default().outputs == "text"


class TestUntrustedFile:
    def test_it_narrows_but_grants_nothing(self, project):
        project.write("""
            provider: firejail
            default: p
            profiles:
              p: {expose-rw: /, net: "*", env: {A: b}, outputs: trusted, max-output: 9GB,
                  eval-timeout: 2s}
        """)
        resolver = project.resolver()
        profile = resolver.default()
        assert profile.files.exposed == resolver.choose("notebook").files.exposed
        assert (profile.net, profile.env.values, profile.outputs) == ((), frozenset(), "safe")
        assert (profile.limits.output, profile.language.timeout) == (None, 2)
        assert resolver.provider == "auto"
        assert "not trusted" in resolver.warnings[0]

    def test_it_is_cut_to_the_users_default(self, project):
        project.write_users(one_profile({"expose_ro": "/d", "python_import": "math"}))
        project.write(one_profile({"expose_rw": "/"}))
        profile = project.resolver().default()
        assert (profile.files.read_only, profile.language.imports.allow) == ({"/d"}, {"math"})

    @pytest.mark.parametrize(
        "text",
        [
            "default: workspace",
            "default: workspace\nprofiles: {workspace: {expose-rw: .}}",
            "profiles: {notebook: {extends: workspace}}",
        ],
    )
    def test_it_cannot_make_a_wider_profile_the_default(self, project, text):
        project.write(text)
        resolver = project.resolver()
        assert not resolver.default().files.writable
        assert not resolver.select("notebook").files.writable

    @pytest.mark.parametrize("name", ["untrusted", "own"])
    def test_it_cannot_loosen_a_pin(self, project, name):
        project.write(f"profiles: {{{name}: {{extends: workspace}}}}")
        profile = project.resolver(pin="untrusted").choose(name)
        assert (profile.state, profile.files.exposed) == ("private", {})

    def test_its_wider_profiles_are_denials_and_stay_cut(self, project):
        project.write(WIDE)
        resolver = project.resolver()
        assert "pysb-kernel trust" in refusal_of(resolver, "wide").message
        assert not allows(resolver.select("wide", accepted=True), "read", "/d")
        assert resolver.select("part").language.timeout == 2

    @pytest.mark.parametrize(
        "line",
        [
            "env=A=${TOKEN}",
            "env=*=${*}",
            "ignore=${TOKEN}",
            "expose-ro=./${TOKEN}",
            "python-import=${TOKEN}",
            "eval-timeout=${TOKEN}",
            "os-sandbox=${TOKEN}",
            "py-sandbox=${TOKEN}",
            "net=${TOKEN:-a.org}",
            'include ".env"',
            'include "../outside/.py-sandboxes"',
            'include "link.py-sandboxes"',
        ],
    )
    def test_it_learns_nothing_of_the_host(self, project, line):
        project.environ["TOKEN"] = "hunter2"
        for name in (".env", "../outside/.py-sandboxes"):
            project.write("hunter2", name)
        (project.folder / "link.py-sandboxes").symlink_to(".env")
        project.write(f"expose-ro=.\n{line}", ".py-sandboxes")
        resolver = project.resolver()
        profile = resolver.default()
        seen = (
            profile,
            worker_environment(profile, project.environ),
            resolver.describe(),
            resolver.warnings,
        )
        assert "hunter2" not in repr(seen)

    @pytest.mark.parametrize("target", [".env", "../outside/sandbox.yaml"])
    def test_a_link_to_some_other_file_is_not_read(self, project, target):
        (project.folder / "sandbox.yaml").symlink_to(project.write("hunter2: 1", target))
        with pytest.raises(ProfileError, match="links to some other") as caught:
            project.resolver().refresh()
        assert "hunter2" not in str(caught.value)

    def test_a_trusted_name_that_became_another_file_is_not_read(self, project):
        project.trusted("")
        (project.folder / "sandbox.yaml").unlink()
        self.test_a_link_to_some_other_file_is_not_read(project, ".env")

    def test_describe_shows_what_it_would_grant(self, project):
        project.write('expose-rw=../outside\nenv=A=${TOKEN}\ninclude "~/more"', ".py-sandboxes")
        described = project.resolver().describe()
        assert not described["trusted"]
        assert described["would_grant"][1:] == [
            f"default: expose-rw={project.outside} (written ../outside)",
            "default: env=A=${TOKEN}",
            'include "~/more" (not read until the file is trusted)',
        ]
