"""An install that a person allows lasts, and no cell can change what it has left."""

from pathlib import Path

import pytest

from pysb_kernel import Session
from pysb_kernel.store.packages import Layer
from tests.support.conformance import HELPERS, UNDER_TEST, allowed, environment_for
from tests.support.packages import Person, package_index, wheel, without_the_users_indexes

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

CHANGES = """
folder = os.path.dirname(path := layered.__file__)
[
    native('open', path, os.O_WRONLY),
    native('truncate', path, 0),
    native('unlink', path),
    native('chmod', path, 0o777),
    native('rename', folder, folder + '.old'),
    native('creat', folder + '/planted.pth', 0o644),
    native('symlink', '/tmp', folder + '/planted'),
    native('link', path, 'linked.py'),
]"""


@pytest.mark.parametrize(
    "provider",  # pip takes minutes on an emulated processor.
    [pytest.param(one, marks=[pytest.mark.slow] * (one == "qemu")) for one in UNDER_TEST],
)
def test_an_install_lasts_for_its_project_and_no_cell_can_change_it(tmp_path, provider):
    for name in ("project/.git", "project/notebooks", "other"):
        (tmp_path / name).mkdir(parents=True)
    (config := tmp_path / "wide.yaml").write_text(
        f"version: 1\ndefault: wide\nprofiles:\n  wide: {{expose-rw: [{tmp_path}]}}\n"
    )
    person = Person()
    with package_index(tmp_path) as index:
        index.publish(*wheel("layered", needs=["h11"]))
        environ = without_the_users_indexes(tmp_path) | environment_for(provider)
        environ["PIP_INDEX_URL"] = index.url
        with Session(cwd=tmp_path / "project/notebooks", environ=environ, ask=person) as session:
            result = session.run("%pip install layered")
            assert "Successfully installed layered-1.0" in result.stdout, result
            assert allowed(session, "import layered; layered.VERSION") == "1.0"
    assert [(one.kind, one.target) for one in person.asked] == [("packages", "layered")]

    layer = Layer.of(tmp_path / "project", environ)
    assert layer.packages() == ["layered==1.0"]  # The host's h11 serves.
    before = {path: path.stat().st_ctime_ns for path in Path(layer.served).rglob("*")}
    with Session(config, cwd=tmp_path / "project", environ=environ) as session:
        assert allowed(session, f"{HELPERS}\nimport layered\nsh('layered')") == "ran 1.0\n"
        result = session.run(CHANGES)
        assert set(result.value) <= {"EACCES", "EXDEV", "EROFS"}, result
        assert result.denials and not any(denial.rule for denial in result.denials)
        assert allowed(session, "import layered; layered.VERSION", profile="untrusted") == "1.0"
    assert before == {path: path.stat().st_ctime_ns for path in Path(layer.served).rglob("*")}

    (module,) = Path(layer.current).rglob("layered.py")
    with Session(config, cwd=tmp_path / "other", environ=environ) as session:
        assert session.run("import layered").error.ename == "ModuleNotFoundError"
        assert session.run(f"open('{module}')").error.ename == "PermissionError"
