import os
import site
import stat
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest

import pysb_kernel
from pysb_kernel.broker.file_access import FileAccess
from pysb_kernel.broker.paths import Place, pin
from pysb_kernel.broker.rules import Refused
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.files import FilePolicy, decide, originals_named
from pysb_kernel.policy.operations import MAX_MOVED_ENTRIES, Areas, File, FolderEntry, Operation
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.profiles.protected_paths import find_protected
from tests.support.policy import FOLDER, one_profile, profile_of


class Judge(FileAccess):
    """Gathers the facts for `decide` as the broker and the file service do."""

    policy = None

    def __init__(self, profile, protected, created, private=()):
        super().__init__(Areas((), (), private, ()))
        self.policy = FilePolicy(profile.name, profile.files, protected)
        self.created = set(created)

    def judge_move(self, source, destination):
        with Place(source, pin(source, follow=False)) as old, Place(destination, None) as new:
            try:
                self.permit(Operation("rename"), old, new)
            except Refused as refused:
                return refused.refusal
        return None


def allows(profile, action, path, created=()):
    return Judge(profile, Protected(), created).judge(action, str(path)) is None


@pytest.mark.parametrize(
    ("keys", "action", "path", "allowed"),
    [
        ({}, "read", "/d/a", False),
        ({"expose_ro": "/d"}, "read", "/d/a/b", True),
        ({"expose_ro": "/d"}, "list", "/d", True),
        ({"expose_ro": "/d"}, "read", "/data", False),
        ({"expose_ro": "/d"}, "list", "/", False),
        ({"expose_ro": "/d"}, "metadata", "/d/a", False),
        ({"expose_ro": "/"}, "read", "/d/a", True),
        ({"expose_ro": "/d/a.csv"}, "read", "/d/a.csv", True),
        ({"expose_ro": "/d/*"}, "read", "/d/a", False),
        ({"expose_rw": "/d", "expose_ro": "/d/raw"}, "write", "/d/raw/a", False),
        ({"expose_ro": "/d", "expose_rw": "/d/out"}, "create", "/d/out/a", True),
        ({"expose_ro": "/d", "expose_rw": "/d"}, "delete", "/d/a", True),
        ({"expose_ro": "/d", "ignore": "*.pem"}, "read", "/d/x/a.b.pem", False),
        ({"expose_ro": "/d", "ignore": "*.pem"}, "read", "/d/a.pem.txt", True),
        ({"expose_ro": "/d", "ignore": "k?y"}, "read", "/d/key/a", False),
        ({"expose_ro": "/d", "ignore": "keys/"}, "read", "/d/x/keys/a", False),
        ({"expose_ro": "/usr", "ignore": "usr"}, "read", "/usr/a", True),
        ({"expose_ro": ["/d", "/d/k/a"], "ignore": "k"}, "read", "/d/k/a", False),
        ({"expose_ro": "/d/a.pem", "ignore": "*.pem"}, "read", "/d/a.pem", False),
        ({"expose_ro": "/d", "ignore": "raw/*.csv"}, "read", "/d/x/raw/a.csv", False),
        ({"expose_ro": "/d", "ignore": "raw/*.csv"}, "read", "/d/x/a.csv", True),
        ({"expose_ro": "/d", "ignore": "/d/**/k"}, "read", "/d/k/a", False),
        ({"expose_ro": "/d", "ignore": "/d/*.key"}, "read", "/d/x/a.key", False),
        ({"expose_ro": "/d/k/x", "ignore": "/d/k"}, "read", "/d/k/x/a", False),
        ({"expose_ro": ".", "ignore": "./k"}, "read", f"{FOLDER}/k/a", False),
        ({"expose_ro": ".", "ignore": "./k"}, "read", f"{FOLDER}/x/k", True),
        ({"expose_ro": "~", "ignore": "~/.ssh"}, "read", "/nowhere/home/.ssh/id", False),
        ({"expose_ro": "."}, "read", f"{FOLDER}/.env", True),
        ({"extends": "notebook"}, "read", f"{FOLDER}/x/.env", False),
        ({"extends": "notebook", "expose_rw": "."}, "read", f"{FOLDER}/.env", False),
        ({"extends": "notebook", "expose_ro": ".env"}, "read", f"{FOLDER}/.env", True),
        ({"extends": "notebook", "expose_ro": "/.d"}, "read", "/.d/a", True),
    ],
)
def test_rules_decide_an_access(keys, action, path, allowed):
    assert allows(profile_of(**keys), action, path) == allowed


def test_a_refusal_names_the_narrowest_rule_or_none():
    judge = Judge(profile_of(expose_ro="/d", ignore="*.pem"), Protected(), ())
    assert judge.judge("read", "/e/a").rule == "expose-ro=/e/a"
    assert judge.judge("create", "/d/a").rule == "expose-rw=/d/a"
    assert judge.judge("read", "/d/a.pem").rule is None
    assert judge.judge("read", "/e/a.pem").rule is None


def test_only_dotfiles_that_the_sandbox_created_are_usable(project):
    profile = project.resolver().choose("workspace")
    theirs, ours = project.write("KEY=1", ".env"), project.folder / ".cache"
    assert allows(profile, "create", ours)
    assert not allows(profile, "create", theirs)
    assert not allows(profile, "create", ours / "a")
    assert allows(profile, "create", ours / "a", created={str(ours)})
    assert not allows(project.resolver().default(), "create", ours)


def everything(project):
    resolver = project.trusted(one_profile({"expose_rw": "/"}), hidden=[project.root / "key.json"])
    return Judge(resolver.default(), resolver.protected, {f"{project.folder}/mine.ipynb"})


@pytest.mark.parametrize(
    ("action", "path"),
    [
        ("write", "{folder}/sandbox.yaml"),
        ("create", "{folder}/sub/sandbox.yaml"),
        ("create", "{folder}/.py-sandboxes"),
        ("create", "{folder}/sub/.git"),
        ("write", "{folder}/.git/hooks/pre-commit"),
        ("metadata", "{folder}/old.ipynb"),
        ("delete", "{folder}/old.ipynb"),
        ("rename", "{folder}"),
        ("rename", "{home}"),
        ("symlink", "{home}/.local"),
        ("create", "{home}/.config/pysb-kernel/anything"),
        ("create", "{home}/.cache/pysb-kernel/anything"),
        ("create", "{home}/.jupyter/jupyter_server_config.py"),
        ("create", "{home}/.ipython/profile_default/startup/a.py"),
        ("create", "{home}/.local/share/jupyter/kernels/a"),
        ("read", "{home}/.local/state/pysb-kernel/trust/a.json"),
        ("read", "{home}/.local/share/jupyter/runtime/kernel-1.json"),
        ("read", "{root}/key.json"),
        ("read", "/proc/1/environ"),
        ("create", os.path.realpath(sys.prefix) + "/lib/a.pth"),
        ("write", os.path.realpath(pysb_kernel.__file__)),
    ],
)
def test_no_rule_opens_what_the_host_depends_on(project, action, path):
    project.write("{}", "old.ipynb")
    refused = everything(project).judge(action, path.format(**vars(project)))
    assert (refused.rule, refused.risk) == (None, "high")


def test_ordinary_files_beside_protected_ones_are_writable(project):
    project.write("{}", "mine.ipynb")
    judge = everything(project)
    for name in ("mine.ipynb", "new.ipynb", ".gitignore", "helper.py"):
        assert judge.judge("write", f"{project.folder}/{name}") is None


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("yaml.py", False),
        ("yaml/__init__.py", False),
        ("a.dist-info/entry_points.txt", False),
        ("org/python/core.py", False),  # `copy` and `pickle` try this one in Python 3.11.
        ("a.csv", True),
        ("a.EGG-INFO/entry_points.txt", False),
        ("out/a.py", False),
        ("out/__pycache__/a.pyc", False),
        ("out/a.csv", True),
        ("my-scripts/a.py", True),
        (".venv/lib/a.py", True),
    ],
)
def test_a_folder_on_the_hosts_path_takes_data_but_no_module(project, monkeypatch, name, allowed):
    monkeypatch.syspath_prepend(project.folder)
    assert (everything(project).judge("create", f"{project.folder}/{name}") is None) == allowed


@pytest.mark.parametrize("is_package", [False, True])
def test_the_notebooks_folder_below_the_hosts_path_takes_modules_unless_it_is_a_package(
    project, monkeypatch, is_package
):
    if is_package:
        project.write("", "__init__.py")
    monkeypatch.syspath_prepend(project.folder.parent)
    judge = everything(project)
    assert bool(judge.judge("create", f"{project.folder}/src/a.py")) == is_package
    assert judge.judge("create", f"{project.folder}/__init__.py")
    assert judge.judge("create", f"{project.folder.parent}/beside/a.py")


def test_a_package_on_the_hosts_path_takes_data_but_no_module_or_link(project, monkeypatch):
    project.write("", "app/__init__.py")
    monkeypatch.syspath_prepend(project.folder)
    judge = everything(project)
    assert judge.judge("create", f"{project.folder}/app/inner/a.py")
    assert judge.judge("symlink", f"{project.folder}/app/inner")
    assert judge.judge("create", f"{project.folder}/app/a.csv") is None


@pytest.mark.parametrize(
    ("action", "name", "allowed"),
    [
        ("create", "app/inner/a.py", False),
        ("create", "app/__pycache__/a.pyc", False),
        ("create", "app.py", False),
        ("rename", "app", False),
        ("symlink", "app/inner", False),
        ("create", "single.so", False),
        ("create", "single/__init__.py", False),
        ("create", f"__pycache__/single.{sys.implementation.cache_tag}.pyc", False),
        ("create", "spread/a.py", False),
        ("create", "hooked/a.py", False),
        ("create", "loaded.py", False),
        ("create", "bytecode/a.pyc", False),
        ("create", "app/a.csv", True),
        ("create", "other.py", True),
    ],
)
def test_code_that_the_host_finds_off_its_path_is_not_writable(
    project, monkeypatch, action, name, allowed
):
    at = project.folder
    modules = {
        "__editable___app_1_0_finder": {
            "MAPPING": {"app": f"{at}/app", "single": f"{at}/single"},
            "NAMESPACES": {"spread": [f"{at}/spread"], "empty": []},
        },
        "hooked": {"__path__": [f"{at}/hooked"]},
        "loaded": {"__file__": f"{at}/loaded.py"},
    }
    for module, names in modules.items():
        monkeypatch.setitem(sys.modules, module, ModuleType(module))
        vars(sys.modules[module]).update(names)
    monkeypatch.setattr(sys, "pycache_prefix", f"{at}/bytecode")
    assert (everything(project).judge(action, f"{at}/{name}") is None) == allowed


@pytest.mark.parametrize("variable", ["PATH", "LD_LIBRARY_PATH"])
def test_no_program_or_library_is_planted_where_the_host_looks(project, variable):
    environ = {**project.environ, variable: f".:{project.folder}:{project.folder}/tools"}
    judge = Judge(profile_of(expose_rw="/"), find_protected(project.folder, environ), ())
    assert judge.judge("create", f"{project.folder}/tools/bwrap")
    assert judge.judge("create", f"{project.folder}/a.csv") is None


@pytest.mark.parametrize("variable", ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "JUPYTER_PATH"])
def test_no_link_redirects_the_dots_in_a_path_where_the_host_looks(project, monkeypatch, variable):
    at = project.folder
    for name in ("a/tools", "deep/inner", "deep/tools"):
        (at / name).mkdir(parents=True)
    (at / "link").symlink_to("deep/inner")
    monkeypatch.setenv(variable, f"{at}/a/scripts/../tools:{at}/link/../tools")
    protected = find_protected(at, {**project.environ, variable: os.environ[variable]})
    judge = Judge(profile_of(expose_rw="/"), protected, ())
    assert judge.judge("symlink", f"{at}/a/scripts")
    assert judge.judge("symlink", f"{at}/deep/inner")
    assert judge.judge("delete", f"{at}/link")
    assert judge.judge("create", f"{at}/a/scripts/run.sh") is None
    assert judge.judge("symlink", f"{at}/a/other") is None


def test_a_project_inside_the_hosts_prefix_stays_writable(project, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(project.folder))
    judge = everything(project)
    assert judge.judge("create", f"{project.folder}/a.csv") is None
    assert judge.judge("create", f"{project.folder}/lib/a.csv")


@pytest.mark.parametrize("name", ["fonts", "libexec", "ssl", "var", "gone", "/opt/rocm"])
def test_no_link_is_planted_where_the_next_floor_would_follow_it(project, monkeypatch, name):
    """The project is its own environment, in which a .pth file names a folder that is gone."""
    packages = project.write(f"{project.folder}/gone", "lib/site-packages/old.pth").parent
    monkeypatch.setattr(sys, "prefix", str(project.folder))
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(packages)])
    judge = everything(project)
    assert judge.judge("symlink", str(project.folder / name))
    assert judge.judge("symlink", f"{project.folder}/data") is None


@pytest.mark.parametrize("name", ["/etc/texmf", "/etc/pki", "/var/lib/texmf", "/nix"])
def test_a_systems_name_in_the_floor_takes_a_file_but_no_link(project, name):
    judge, name = everything(project), os.path.realpath(name)
    assert judge.judge("symlink", name).rule is None
    assert judge.judge("create", name) is None
    assert judge.judge("symlink", f"{name}/other") is None


def test_includes_cannot_be_written_or_created(project):
    project.write("", "more.rules")
    text = 'expose-rw=.\ninclude "more.rules"\ninclude "absent.rules"'
    profile = project.trusted(text, ".py-sandboxes").default()
    assert not allows(profile, "write", project.folder / "more.rules")
    assert not allows(profile, "create", project.folder / "absent.rules")


def test_no_link_on_the_way_to_an_include_or_an_exposed_path_can_be_replaced(project):
    project.write("", "rules")
    for link, target in {"a": "b", "b": "rules", "c": "d", "d": project.outside}.items():
        (project.folder / link).symlink_to(target)
    config = project.write('expose-rw=.\nexpose-ro=c\ninclude "a"', ".py-sandboxes")
    profile = project.resolver(config=config).default()
    assert not any(allows(profile, "delete", project.folder / name) for name in "ab")
    assert not any(allows(profile, "symlink", project.folder / name) for name in "cd")


def test_no_symlink_can_redirect_a_rule(project):
    profile = project.trusted(one_profile({"expose_rw": [".", "a/out"]})).default()
    assert allows(profile, "create", project.folder / "a")
    assert not allows(profile, "symlink", project.folder / "a")
    assert not allows(profile, "symlink", project.folder / "a/out")
    assert allows(profile, "symlink", project.folder / "b")
    (project.folder / "b").symlink_to(project.home)
    judge = Judge(profile, Protected(), ())
    for name in ("a", ".~notes.txt"):
        assert judge.judge_move(f"{project.folder}/b", f"{project.folder}/{name}")


@pytest.mark.parametrize(
    ("inside", "leaves", "arrives"),
    [
        ("x/a.csv", True, True),
        ("x/.env", False, True),
        ("x/a.ipynb", False, True),
        ("x/a.pem", False, False),
        ("x/.git/config", False, False),
        ("x/sandbox.yaml", False, False),
    ],
)
def test_a_moved_folder_is_judged_with_its_content(project, inside, leaves, arrives):
    profile = project.trusted(one_profile({"extends": "workspace", "ignore": "*.pem"})).default()
    judge = Judge(profile, Protected(), (), private=[str(project.outside)])
    for folder in (project.folder, project.outside):
        project.write("", folder / "moved" / inside)
    destination = f"{project.folder}/new"
    assert (judge.judge_move(f"{project.folder}/moved", destination) is None) == leaves
    assert (judge.judge_move(f"{project.outside}/moved", destination) is None) == arrives


WRITABLE = FilePolicy("p", FileRules(writable=frozenset({"/d"}), dotfiles_closed=True), Protected())
REGULAR, FOLDER_KIND = stat.S_IFREG, stat.S_IFDIR


def folder_with(name, count=1):
    return File("/d/a", FOLDER_KIND, contents=(FolderEntry(name, REGULAR),) * count)


@pytest.mark.parametrize(
    ("verb", "files", "facts", "refused"),
    [
        ("create", [File("/d/.env")], {}, None),
        ("write", [File("/d/.env", REGULAR)], {}, ("write", "/d/.env")),
        ("write", [File("/d/.env", REGULAR)], {"created": {"/d/.env"}}, None),
        ("chmod", [File("/d/a.IPYNB", REGULAR)], {}, ("metadata", "/d/a.IPYNB")),
        ("unlink", [File("/e/a", REGULAR)], {"waived": {("delete", "/e/a")}}, None),
        ("mkdir", [File("/d/.git")], {"waived": {("create", "/d/.git")}}, ("create", "/d/.git")),
        ("create", [File("/d/.~a.ipynb")], {}, None),
        (
            "create",
            [File("/d/.~a.ipynb")],
            {"originals": {"/d/a.ipynb"}},
            ("create", "/d/.~a.ipynb"),
        ),
        ("read", [File("/d/a", REGULAR, "foreign")], {}, ("read", "/d/a")),
        ("rmdir", [File("/d/a", FOLDER_KIND, "fixed")], {}, ("delete", "/d/a")),
        ("rename", [File("/t/a", REGULAR, "private"), File("/d/a")], {}, None),
        ("rename", [File("/d/a", REGULAR), File("/e/a", REGULAR)], {}, ("delete", "/e/a")),
        ("link", [File("/e/a", REGULAR), File("/d/a")], {}, ("rename", "/e/a")),
        ("rename", [folder_with("/.env"), File("/d/b")], {}, ("rename", "/d/a/.env")),
        ("exchange", [File("/d/b", REGULAR), folder_with("/.env")], {}, ("rename", "/d/a/.env")),
        (
            "rename",
            [folder_with("/x", MAX_MOVED_ENTRIES + 1), File("/d/b")],
            {},
            ("rename", "/d/a"),
        ),
    ],
)
def test_the_decision_follows_from_the_operation_alone(verb, files, facts, refused):
    refusal = decide(WRITABLE, Operation(verb, files=tuple(files), **facts))
    assert (refusal and (refusal.action, refusal.target)) == refused


def test_the_originals_of_what_a_folder_brings_are_asked_for():
    files = (folder_with("/n-checkpoint.ipynb"), File("/d/.ipynb_checkpoints"))
    assert list(originals_named(Operation("rename", files=files))) == ["/d/n.ipynb"]


def test_a_decision_does_not_look_at_every_rule():
    def steps(count):
        paths = frozenset(f"/d/{n}" for n in range(count))
        ignore = frozenset(
            glob for n in range(count) for glob in (f"*.x{n}", f"k{n}", f"/d/k/{n}", f"/d/k{n}/*.x")
        )
        judge = Judge(Profile("p", FileRules(paths, ignore=ignore)), Protected(), ())
        assert judge.judge("read", "/d/7/a.csv") is None
        events, previous = [], sys.gettrace()

        def trace(frame, event, argument):
            events.append(event)
            return trace

        sys.settrace(trace)
        judge.judge("read", "/d/7/a.csv")
        sys.settrace(previous)
        return len(events)

    assert steps(10_000) < 3 * steps(10)


def test_what_the_broker_is_sent_reads_back_equal(project):
    profile = profile_of(
        extends="workspace",
        ignore="*.pem",
        env={"A": "b"},
        unenv="TZ",
        net=["a.org", {"host": "b.org", "methods": "GET"}],
        secrets={"K": {"hosts": "a.org"}},
        python_import="math",
        max_memory="1GB",
        eval_timeout="1s",
    )
    assert Profile.from_json(profile.to_json()) == profile
    assert hash(replace(profile)) == hash(profile)
    protected = find_protected(Path(project.folder), project.environ)
    assert Protected.from_json(protected.to_json()) == protected
