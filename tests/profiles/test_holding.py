"""Only a person's word widens a running kernel's rules: no lost file, edit or move does."""

import shutil
from functools import partial

import pytest

from pysb_kernel.policy.errors import ProfileError, RuleRefused, SelectionRefused
from pysb_kernel.profiles import discovery
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.store.log import DecisionLog
from tests.support.policy import allows, judge_file, one_profile

STRICT = one_profile({"extends": "notebook", "eval_timeout": "1s"})
USERS = "../home/.config/pysb-kernel/"
INCLUDING = 'include "more.py-sandboxes"'


def started(project, **options):
    resolver = project.resolver(**options)
    resolver.refresh()
    return resolver


def timeout_of(resolver):
    resolver.refresh()
    return resolver.default().language.timeout


def said(resolver):
    resolver.refresh()
    return " ".join(resolver.warnings)


def is_trusted(resolver):
    resolver.refresh()
    return resolver.describe()["trusted"]


def move(project, name="renamed"):
    old, new = project.folder, project.root / name
    new.parent.mkdir(exist_ok=True)
    project.folder = old.rename(new)
    return old


class TestVanishing:
    #: The files, of which the first vanishes, and whether the folder's is trusted.
    CASES = {  # noqa: RUF012
        "trusted": ({"sandbox.yaml": STRICT}, True),
        "never trusted": ({"sandbox.yaml": STRICT}, False),
        "above another": ({"sandbox.yaml": STRICT, ".py-sandboxes": ""}, True),
        "above the user's": ({"sandbox.yaml": STRICT, f"{USERS}sandbox.yaml": ""}, True),
        "include": ({"more.py-sandboxes": "eval-timeout=1s", ".py-sandboxes": INCLUDING}, True),
        "untrusted include": (
            {"more.py-sandboxes": "eval-timeout=1s", ".py-sandboxes": INCLUDING},
            False,
        ),
        "the user's": ({f"{USERS}sandbox.yaml": STRICT}, False),
        "the user's, below an untrusted one": (
            {f"{USERS}sandbox.yaml": STRICT, "sandbox.yaml": ""},
            False,
        ),
        "the user's include": (
            {f"{USERS}more.py-sandboxes": "eval-timeout=1s", f"{USERS}.py-sandboxes": INCLUDING},
            False,
        ),
    }

    @pytest.mark.parametrize("case", CASES)
    def test_its_restrictions_hold_until_it_is_back(self, project, case):
        files, trust = self.CASES[case]
        first, *_ = [project.write(text, name) for name, text in files.items()]
        if trust:
            project.resolver().trust()
        running = started(project)
        before = running.default()
        first.rename(project.outside / "away")
        assert timeout_of(running) == 1
        assert f"{first.resolve()} is gone" in said(running)
        (project.outside / "away").rename(first)
        assert "gone" not in said(running)
        assert running.default() == before

    def test_what_it_granted_goes_and_its_names_and_settings_stay(self, project):
        project.trusted("""
            provider: qemu
            learn: false
            default: p
            profiles:
              p: {extends: workspace, expose-ro: /d}
              q: {eval-timeout: 2s}
        """)
        running = started(project)
        (project.folder / "sandbox.yaml").unlink()
        running.refresh()
        default = running.default()
        assert (default.name, running.provider, running.may_learn) == ("p", "qemu", False)
        assert (default.files.read_only, default.files.writable) == ({str(project.folder)}, set())
        assert running.select("q").language.timeout == 2

    def test_what_it_shadowed_does_not_come_into_force(self, project):
        project.write_users("profiles: {workspace: {extends: workspace}}")
        project.trusted("expose-ro=/d", ".py-sandboxes")
        project.trusted(STRICT)
        running = started(project)
        for name in ("sandbox.yaml", ".py-sandboxes"):
            (project.folder / name).unlink()
            assert timeout_of(running) == 1
            assert not allows(running.default(), "read", "/d")
            with pytest.raises(SelectionRefused):
                running.select("workspace")

    def test_a_rule_can_be_granted_but_saving_one_does_not_end_the_hold(self, project):
        project.trusted(STRICT)
        running = started(project)
        (project.folder / "sandbox.yaml").unlink()
        with pytest.raises(RuleRefused, match="is gone"):
            running.save("p", ["expose-ro=/d"])
        running.grant("p", "expose-ro=/d")
        assert allows(running.default(), "read", "/d")
        assert timeout_of(running) == 1

    def test_a_new_kernel_is_told_until_the_trust_is_revoked(self, project, capsys):
        project.trusted(STRICT)
        (project.folder / "sandbox.yaml").unlink()
        assert "pysb-kernel trust --revoke sandbox.yaml" in said(project.resolver())
        assert project.command(capsys, "trust", "--revoke", "sandbox.yaml")[0] == 0
        assert said(project.resolver()) == ""

    @pytest.mark.parametrize("name", ["ceiling.yaml", "named.py-sandboxes", "more.py-sandboxes"])
    def test_no_cell_runs_while_a_file_of_the_ceiling_is_gone(self, project, monkeypatch, name):
        monkeypatch.setattr(discovery, "SYSTEM_FOLDER", str(project.outside))
        project.write(STRICT, project.outside / "ceiling.yaml")
        project.write("eval-timeout=1s", project.outside / "more.py-sandboxes")
        named = project.write(INCLUDING, project.outside / "named.py-sandboxes")
        project.environ["PYSB_CEILING"] = str(named)
        running = started(project)
        (project.outside / name).rename(project.home / "away")
        for _ in range(2):
            with pytest.raises(ProfileError, match=name):
                running.refresh()
        (project.home / "away").rename(project.outside / name)
        assert timeout_of(running) == 1


class TestEditing:
    @pytest.mark.parametrize("text", ["", "default: notebook", one_profile({"eval_timeout": "9s"})])
    def test_a_trusted_files_restrictions_hold_until_it_is_trusted_again(self, project, text):
        project.trusted(STRICT)
        running = started(project)
        project.write(text)
        assert timeout_of(running) == 1
        assert "still hold" in said(running)
        running.trust()
        assert timeout_of(running) != 1
        assert said(running) == ""

    def test_an_edit_narrows_at_once_and_that_outlasts_the_file(self, project):
        project.trusted(one_profile({"eval_timeout": "9s"}))
        running = started(project)
        file = project.write(STRICT)
        assert timeout_of(running) == 1
        file.unlink()
        assert timeout_of(running) == 1
        project.write("")
        assert timeout_of(running) == 9

    def test_a_rule_saved_meanwhile_applies_and_the_rest_holds(self, project):
        project.trusted(STRICT)
        running = started(project)
        project.write(one_profile({"extends": "notebook"}))
        running.save("p", ["expose-ro=/d"])
        assert allows(running.default(), "read", "/d")
        assert timeout_of(running) == 1

    def test_loosening_a_file_that_was_never_trusted_is_told(self, project):
        project.write(STRICT)
        running = started(project)
        project.write("")
        assert timeout_of(running) is None
        assert "eval-timeout" in said(running)


class TestMoving:
    def test_rules_grants_and_trust_follow_the_folder(self, project):
        project.trusted(
            one_profile({"expose_rw": "out", "ignore": "./out/key", "env": {"A": "${PWD}"}})
        )
        running = started(project)
        running.grant("p", f"expose-ro={project.folder}/a")
        old = move(project, "new [1]")
        assert said(running) == ""
        assert running.folder == project.folder
        assert running.grants == {"p": [f"expose-ro={project.folder}/a"]}
        for path, is_open in {"a": True, "out/b": True, "out/key": False, "b": False}.items():
            assert allows(running.default(), "read", project.folder / path) == is_open
            assert not allows(running.default(), "read", old / path)
        assert running.save("p", ["expose-ro=/d"]) == project.folder / "sandbox.yaml"
        assert is_trusted(project.resolver())

    def test_a_renamed_parent_takes_along_what_lies_beside_the_folder(self, project):
        move(project, "top/notebook")
        config = project.write(one_profile({"expose_ro": "../data"}), "../rules.yaml")
        running = started(project, config=config)
        running.grant("p", f"expose-ro={project.root}/top/more")
        top = (project.root / "top").rename(project.root / "new")
        assert said(running) == ""
        assert running.default().files.read_only == {f"{top}/data", f"{top}/more"}

    def test_a_rule_saved_into_an_untrusted_file_follows(self, project):
        project.write(one_profile({}))
        running = started(project)
        running.save("p", [f"expose-rw={project.folder}/out"])
        move(project)
        running.refresh()
        assert allows(running.default(), "write", project.folder / "out")

    @pytest.mark.parametrize("is_named", [False, True])
    @pytest.mark.parametrize(
        ("rules", "action", "closed"),
        [
            ({"expose_ro": "../data"}, "read", "../data"),
            ({"expose_ro": ".", "ignore": "OLD/key"}, "read", "key"),
            ({"expose_rw": ".", "expose_ro": "OLD/raw"}, "write", "raw"),
        ],
    )
    def test_rules_that_would_open_more_there_do_not(
        self, project, rules, action, closed, is_named
    ):
        file = project.write(one_profile(rules).replace("OLD", str(project.folder)))
        project.resolver().trust()
        running = started(project, config=file if is_named else None)
        move(project, "elsewhere/project")
        assert said(running)
        assert not allows(running.default(), action, (project.folder / closed).resolve())
        assert "is not trusted" in said(project.resolver())

    @pytest.mark.parametrize("change", ["edit", "revoke"])
    def test_a_move_gives_no_trust_that_was_lost(self, project, capsys, change):
        project.trusted(STRICT)
        running = started(project)
        if change == "edit":
            project.write(one_profile({"extends": "notebook"}))
        else:
            project.command(capsys, "trust", "--revoke")
        move(project)
        assert not is_trusted(running)
        assert timeout_of(running) == 1
        assert allows(running.default(), "read", project.folder / "a")

    def test_a_folder_renamed_with_no_kernel_narrows_and_says_so(self, project):
        project.trusted(STRICT)
        move(project)
        assert timeout_of(project.resolver()) == 1
        assert "is not trusted" in said(project.resolver())

    def test_what_the_host_depends_on_stays_protected(self, project):
        running = started(project, hidden=[project.folder / "key.json"])
        move(project)
        running.refresh()
        assert running.protected.why_unreadable(f"{project.folder}/key.json")

    def test_moved_into_a_package_of_the_hosts_it_takes_no_modules(self, project, monkeypatch):
        monkeypatch.syspath_prepend(project.root)
        project.write("", "../package/__init__.py")
        running = started(project)
        for name, takes_modules in {"renamed": True, "package/notebook": False}.items():
            old = move(project, name)
            running.refresh()
            assert running.protected.why_unwritable(f"{old}/a.py")
            assert (not running.protected.why_unwritable(f"{project.folder}/a.py")) == takes_modules

    def test_a_new_folder_at_the_old_path_is_not_the_notebooks(self, project):
        running = started(project)
        move(project).mkdir()
        running.refresh()
        assert running.default().files.read_only == {str(project.folder)}

    def test_a_folder_made_again_is_followed_in_its_turn(self, project):
        running = started(project)
        project.folder.rmdir()
        running.refresh()
        project.folder.mkdir()
        running.refresh()
        move(project)
        running.refresh()
        assert running.folder == project.folder

    def test_a_link_in_the_place_of_the_folder_opens_nothing(self, project):
        running = started(project)
        shutil.rmtree(project.folder)
        project.folder.symlink_to(project.outside)
        with pytest.raises(ProfileError, match="a link has taken its place"):
            running.refresh()
        assert not allows(running.choose("workspace"), "list", project.outside)

    def test_no_cell_may_move_or_replace_the_folder(self, project):
        move(project, "top/notebook")
        running = ProfileResolver(project.folder, project.environ)
        running.grant("notebook", f"expose-rw={project.root}")
        judge = partial(judge_file, running.default(), running.protected)
        for folder in (project.folder, project.folder.parent):
            for action in ("rename", "delete", "symlink"):
                assert judge(action, str(folder)).rule is None

    def test_the_log_follows_and_replaces_no_other(self, project):
        def events(folder):
            return [record["event"] for record in DecisionLog(folder, project.environ).read()]

        first, second = (DecisionLog(project.folder, project.environ) for _ in range(2))
        first.write("before")
        for log in (first, second):
            log.follow(project.outside)
            log.write("after")
        assert events(project.outside) == ["before", "after", "after"]
        DecisionLog(project.home, project.environ).write("other")
        first.follow(project.home)
        assert (events(project.home), len(events(project.outside))) == (["other"], 3)
