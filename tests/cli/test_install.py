import pytest

from pysb_kernel.cli import main


@pytest.mark.parametrize("name", ["..", ".", "a/b", "a b", ""])
def test_a_name_that_is_no_kernels_is_refused_and_removes_nothing(tmp_path, name, capsys):
    (other := tmp_path / "share/jupyter/kernels/other/kernel.json").parent.mkdir(parents=True)
    other.touch()
    assert main(["install", "--prefix", str(tmp_path), "--name", name]) == 2
    assert "--name" in capsys.readouterr().err
    assert list(tmp_path.rglob("*.json")) == [other]
