"""A notebook finds the profile file at its project's root, and saved paths move with a project."""

import shutil
from pathlib import Path

import pytest

from pysb_kernel.profiles.resolver import ProfileResolver
from tests.support.policy import allows, one_profile

DATA = one_profile({"extends": "notebook", "expose_ro": "data", "eval_timeout": "9s"})


def resolver_in(project, name="notebooks"):
    folder = project.folder / name
    folder.mkdir(parents=True, exist_ok=True)
    resolver = ProfileResolver(folder, project.environ)
    resolver.refresh()
    return resolver


def reads(resolver, path):
    resolver.refresh()
    return allows(resolver.default(), "read", path)


@pytest.mark.parametrize("name", ["notebooks", "notebooks/2024/march"])
def test_paths_start_from_the_file_and_built_in_profiles_from_the_notebook(project, name):
    project.trusted(DATA)
    resolver = resolver_in(project, name)
    assert resolver.project == project.folder and not resolver.warnings
    assert reads(resolver, project.folder / "data/a.csv")
    assert reads(resolver, project.folder / name / "a.csv")
    assert not reads(resolver, project.folder / "other.csv")


def test_it_only_narrows_until_it_is_trusted_from_any_of_its_notebooks(project):
    project.write(DATA)
    first, second = resolver_in(project), resolver_in(project, "reports")
    assert "is not trusted" in first.warnings[0] and first.default().language.timeout == 9
    assert not reads(first, project.folder / "data/a.csv")
    first.trust()
    assert reads(second, project.folder / "data/a.csv")


def test_the_command_trusts_and_checks_it_from_a_subfolder(project, capsys):
    file, resolver = project.write(DATA), resolver_in(project)
    (project.folder / "data").mkdir()
    project.folder = resolver.folder
    status, shown, errors = project.command(capsys, "check")
    assert (status, errors) == (0, "") and "does not exist" not in shown
    assert str(file) in project.command(capsys, "trust")[1]
    assert reads(resolver, file.parent / "data/a.csv")


@pytest.mark.parametrize("obstacle", ["repository", "home", "above home", "anyone can write"])
def test_the_search_stops(project, obstacle, monkeypatch):
    project.trusted(DATA)
    (project.folder / "inner/notebooks").mkdir(parents=True)
    assert reads(resolver_in(project, "inner/notebooks"), project.folder / "data/a.csv")
    project.environ["XDG_STATE_HOME"] = str(project.home / ".local/state")
    if obstacle == "repository":
        (project.folder / "inner/.git").mkdir()
    elif obstacle == "anyone can write":
        project.folder.chmod(0o1777)
        monkeypatch.setattr("os.geteuid", lambda: project.folder.stat().st_uid + 1)
    else:
        project.environ["HOME"] = str(project.folder / ("" if obstacle == "home" else "someone"))
    resolver = resolver_in(project, "inner/notebooks")
    assert resolver.default().name == "notebook" and resolver.project == project.folder / "inner"


@pytest.mark.parametrize("deed", ["notebooks/.hg", "notebooks/setup.py", "chmod"])
def test_a_cell_that_may_write_cannot_hide_the_projects_file_from_the_next_kernel(project, deed):
    project.trusted(one_profile({"extends": "notebook", "expose_rw": ".", "ignore": "*.key"}))
    first = resolver_in(project)
    assert not allows(first.default(), "create", first.folder / ".git")
    project.folder.chmod(0o1777) if deed == "chmod" else (project.folder / deed).touch()
    assert not reads(resolver_in(project), first.folder / "a.key")


def test_a_folder_with_a_bit_of_everything_is_no_project(project):
    project.folder = project.home / "Downloads"
    project.folder.mkdir()
    project.trusted(DATA)
    resolver = resolver_in(project)
    assert resolver.project == resolver.folder and not reads(resolver, project.folder / "data/a")


@pytest.mark.parametrize(
    ("files", "notebook", "root"),
    [
        ([], "analysis", "analysis"),
        ([], "Notebooks/old", "."),
        (["analysis/sandbox.yaml", "pyproject.toml"], "analysis", "."),
        (["a/setup.py", ".git/HEAD"], "a/b", "a"),
        (["notebooks/.git"], "notebooks", "notebooks"),
    ],
)
def test_the_root(project, files, notebook, root):
    for name in files:
        project.write("version: 1", name)
    assert resolver_in(project, notebook).project == project.folder / root


def test_a_nearer_file_that_is_not_trusted_cannot_lift_the_projects_rules(project):
    project.trusted(DATA)
    project.write(one_profile({"extends": "workspace"}), "notebooks/sandbox.yaml")
    resolver = resolver_in(project)
    assert resolver.default().language.timeout == 9
    resolver.trust()
    assert resolver.default().language.timeout is None


@pytest.mark.parametrize(("outer", "nearer"), [("notebook",) * 2, ("notebook", "b"), ("a", "b")])
def test_nor_can_it_lift_those_of_a_project_that_is_not_trusted(project, outer, nearer):
    text = "default: {0}\nprofiles: {{{0}: {{extends: notebook, {1}}}}}".format
    project.write(text(outer, "eval-timeout: 9s, expose-ro: data"))
    project.write(text(nearer, "max-processes: 7"), "notebooks/sandbox.yaml")
    resolver = resolver_in(project)
    assert (resolver.default().language.timeout, resolver.default().limits.processes) == (9, 7)
    assert reads(resolver, project.folder / "notebooks/a.csv")
    assert not reads(resolver, project.folder / "data/a.csv")


@pytest.mark.parametrize("nearer", ["a", "b"])
def test_a_project_that_is_not_trusted_chooses_no_provider_through_a_nearer_file(project, nearer):
    project.write("default: a\nprofiles: {a: {state: private, provider: landlock}}")
    project.write(f"default: {nearer}\nprofiles: {{{nearer}: {{}}}}", "notebooks/sandbox.yaml")
    profile = resolver_in(project).default()
    assert (profile.state, profile.provider) == ("private", None)


@pytest.mark.parametrize("name", [".envrc", ".config/tool"])
def test_a_missing_dotfile_stays_unwritable_under_a_profile_that_closes_it(project, name):
    project.trusted(one_profile({"extends": "workspace", "expose_ro": f"notebooks/{name}"}))
    project.write(one_profile({"extends": "workspace"}), "notebooks/sandbox.yaml")
    folder, profile = project.folder / "notebooks", resolver_in(project).default()
    assert not allows(profile, "create", folder / name, {str(folder / ".config")})
    assert allows(profile, "create", folder / f"{name}-other", {str(folder / ".config")})


def test_losing_the_nearer_file_does_not_widen_to_the_projects(project):
    project.trusted(DATA)
    nearer = project.write(one_profile({"eval_timeout": "1s"}), "notebooks/sandbox.yaml")
    resolver = resolver_in(project)
    resolver.trust()
    nearer.unlink()
    assert not reads(resolver, project.folder / "data/a.csv")
    assert resolver.default().language.timeout == 1 and "is gone" in resolver.warnings[-1]
    assert "was trusted, but is gone" in resolver_in(project).warnings[0]


def test_losing_the_projects_file_keeps_its_restrictions(project):
    project.trusted(DATA)
    resolver = resolver_in(project)
    (project.folder / "sandbox.yaml").unlink()
    resolver.refresh()
    assert resolver.default().language.timeout == 9


@pytest.mark.parametrize("direction", ["into", "out of"])
def test_moving_into_or_out_of_a_project_widens_nothing(project, direction):
    project.trusted(DATA)
    places = [project.outside / "notebooks", project.folder / "notebooks"]
    old, new = places if direction == "into" else places[::-1]
    resolver = resolver_in(project, old)
    old.rename(new)
    assert not reads(resolver, project.folder / "data/a.csv") and reads(resolver, new / "a.csv")
    assert direction == "into" or resolver.default().language.timeout == 9
    assert "has moved" in resolver.warnings[-1]


@pytest.mark.parametrize("moved", [".", "notebooks"])
def test_a_running_kernel_follows_a_rename_within_or_of_the_project(project, moved):
    project.trusted(DATA)
    resolver, old = resolver_in(project), project.folder / moved
    new = old.rename(old.with_name("renamed"))
    root = new if moved == "." else project.folder
    assert reads(resolver, root / "data/a.csv") and not resolver.warnings


@pytest.mark.parametrize("file", [None, "sandbox.yaml", ".py-sandboxes"])
def test_saved_paths_in_the_project_hold_for_a_colleague(project, file):
    if file:
        project.trusted("version: 1" if file.endswith("yaml") else "expose-ro=out", file)
    resolver = resolver_in(project)
    inside = [project.folder / name for name in ("data", "~odd", "notebooks/~odd")]
    rules = [f"expose-ro={path}" for path in (*inside, project.outside)]
    saved = resolver.save(resolver.default().name, [*rules, f"expose-rw={project.folder}/out"])
    assert saved.parent == (project.folder if file else resolver.folder)
    assert str(project.folder) not in saved.read_text()

    original, project.folder = project.folder, project.root / "colleague"
    shutil.copytree(original, project.folder)
    theirs = resolver_in(project)
    theirs.trust()
    for path in inside:
        assert reads(theirs, project.folder / Path(path).relative_to(original) / "a")
    assert allows(theirs.default(), "write", project.folder / "out/a")
    assert reads(theirs, project.outside / "a") and not reads(theirs, original / "data/a")
