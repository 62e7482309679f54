"""Package layers on disk, and the command that lists and clears them."""

import os
import shutil
from pathlib import Path

import pytest

from pysb_kernel.cli import main
from pysb_kernel.store.packages import Layer

STORED = Path(__file__).parent / "stored/version-1/packages"


@pytest.fixture
def layer(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (project := tmp_path / "project").mkdir()
    (project / "pyproject.toml").touch()
    layer = Layer.of(project, os.environ)
    put(layer, project, "old")
    return layer


def put(layer, project, name):
    with layer.try_lock():
        prefix = f"{layer.new_draft()}/prefix"
        os.makedirs(f"{prefix}/lib/python3/site-packages/{name}-1.dist-info")
        layer.replace(prefix, str(project))


def test_a_layer_of_version_1_opens(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    shutil.copytree(STORED, tmp_path / "pysb-kernel/packages")
    (stored,) = Layer.all(os.environ)
    assert stored.serve(make=False) == stored.served
    assert main(["packages", "--all"]) == 0
    listing = "/home/ada/gone (gone), on /opt/env (cpython-311)\n  tiny==1.0\n"
    assert capsys.readouterr().out == listing
    assert main(["packages", "clear", "--folder", "/home/ada/gone"]) == 0
    assert not list(Layer.all(os.environ))


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_kernel_that_dies_as_it_replaces_a_layer_leaves_a_whole_one(layer, monkeypatch, renames):
    rename, left = os.rename, iter(range(renames))

    def dying(*paths):
        if next(left, None) is None:
            raise SystemExit
        rename(*paths)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "rename", dying)
        put(layer, "/project", "new")
    assert layer.serve(make=True) == layer.served
    assert layer.packages() == ["new==1" if renames == 2 else "old==1"]


def test_a_link_does_not_become_the_layer(layer, tmp_path):
    with layer.try_lock(), pytest.raises(OSError, match="no folder of packages"):
        os.symlink(tmp_path, prefix := f"{layer.new_draft()}/prefix")
        layer.replace(prefix, "/project")
    assert layer.packages() == ["old==1"]


def test_the_command_lists_and_clears_the_layer_of_one_project(layer, tmp_path, capsys):
    put(other := Layer.of(tmp_path / "other", os.environ), tmp_path / "other", "others")
    (inside := tmp_path / "project/notebooks").mkdir()
    inode = os.stat(layer.served).st_ino
    assert main(["packages", "list", "--folder", str(inside)]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == ["  old==1"]
    with layer.try_lock():
        assert main(["packages", "clear", "--folder", str(inside)]) == 1
    assert main(["packages", "clear", "--folder", str(inside)]) == 0
    assert (layer.packages(), layer.drafts(), other.packages()) == ([], [], ["others==1"])
    assert os.stat(layer.served).st_ino == inode  # A running worker's floor holds it.


def test_a_layer_of_a_later_release_is_not_loaded_and_can_be_cleared(layer, tmp_path):
    Path(layer.folder, "layer.json").write_text('{"version": 2}')
    assert layer.serve(make=True) is None
    assert main(["packages", "clear", "--folder", str(tmp_path / "project")]) == 0
    assert layer.serve(make=True) == layer.served
