"""Resolving a path agrees with Linux, and never raises, whatever symlinks a cell has made."""

import os
import random
from itertools import pairwise

import pytest

from pysb_kernel.broker.home import Home
from pysb_providers.links import links_of, real_path


def chain(folder, first, length, end):
    names = [first, *map(str, range(1, length)), end]
    for name, target in pairwise(names):
        os.symlink(target, f"{folder}/{name}")
    return f"{folder}/{first}"


@pytest.mark.parametrize("seed", range(20))
def test_a_path_leads_where_linux_says(tmp_path, monkeypatch, seed):
    pick = random.Random(seed)
    monkeypatch.chdir(tmp_path)

    def path():
        names = pick.choices(["a", "b", "x", "y", "z", ".", "..", ""], k=pick.randint(1, 4))
        return pick.choice(["./", f"{tmp_path}/"]) + "/".join(names)

    for folder in (".", "a", "b", "a/b"):
        os.makedirs(folder, exist_ok=True)
        for name in "xyz":
            os.symlink(path(), f"{folder}/{name}")
    compared = 0
    for spelled in (path() for _ in range(300)):
        real = real_path(spelled)
        if os.path.exists(spelled):
            fd = os.open(spelled, os.O_PATH)
            assert real == os.readlink(f"/proc/self/fd/{fd}")
            os.close(fd)
            compared += 1
    assert compared > 30


def test_what_is_missing_is_kept_as_it_is_spelled(tmp_path):
    (tmp_path / "link").symlink_to("gone/further")
    assert real_path(tmp_path / "link/name") == f"{tmp_path}/gone/further/name"


@pytest.mark.parametrize("length", [40, 41, 1100])
def test_a_chain_is_followed_as_far_as_linux_follows_it(tmp_path, length):
    (tmp_path / "end").touch()
    first = chain(tmp_path, "first", length, "end")
    assert real_path(first) == (f"{tmp_path}/end" if os.path.exists(first) else first)


def test_each_link_of_a_path_is_found_though_dots_leave_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("deep/inner")
    os.symlink("deep/inner", "first")
    os.symlink("gone", "deep/second")
    assert links_of("first/../second") == {f"{tmp_path}/first", f"{tmp_path}/deep/second"}


def test_links_after_a_loop_are_still_resolved(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "out").symlink_to("/usr")
    assert real_path(f"{tmp_path}/loop/../out") == "/usr"


def test_each_name_at_home_is_linked_to_where_it_leads(tmp_path):
    real, private = tmp_path / "real", tmp_path / "private"
    (real / "data").mkdir(parents=True)
    (real / "latest").symlink_to("data")
    private.mkdir()
    Home(str(private)).follow(str(real))
    links = {link.name: link.readlink() for link in private.iterdir()}
    assert links == {"data": real / "data", "latest": real / "data"}


def test_a_dotfile_that_cannot_be_followed_does_not_keep_the_others_from_the_cell(tmp_path):
    real, private = f"{tmp_path}/real", f"{tmp_path}/private"
    os.mkdir(real)
    os.mkdir(private)
    os.mknod(f"{real}/.pgpass")
    home = Home(private)
    home.follow(real)
    chain(real, ".netrc", 1100, "end")
    home.share({f"{real}/.pgpass"}, [])
    assert home.resolve(private, ".netrc") is None
    assert home.resolve(private, ".pgpass") == os.readlink(f"{private}/.pgpass")
