"""A small disk that can really fill up. Its tests run in a mount namespace of their own."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager


def run_in_namespaces(tests, tmp_path, *more):
    """Run a file of tests as root of a new user and mount namespace."""
    isolated = ["unshare", "--user", "--map-root-user", "--mount", *more]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    inner = ["--timeout=45", f"--basetemp={tmp_path}/inner", tests]
    run = subprocess.run([*isolated, *pytest, *inner], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8M,nr_inodes=1000", "", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk, *, names_too=False):
    """Leave no block free; with `names_too`, no room for an empty file or folder either."""
    made = [disk / "ballast"]
    with _until_full(), made[0].open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    with _until_full():
        while names_too:
            (name := disk / f"ballast{len(made)}").touch()
            made.append(name)
    try:
        yield
    finally:
        for path in made:
            os.unlink(path)


@contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        assert error.errno == errno.ENOSPC
