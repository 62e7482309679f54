"""Counting a repeated refusal must not raise: nothing would catch it, and the broker would end."""

import errno
import os
from types import SimpleNamespace

import pytest

from pysb_kernel.broker.repeats import Repeats
from pysb_kernel.policy.denial import refusal
from pysb_providers.linux.libc import AT_FDCWD
from pysb_providers.linux.numbers import native


@pytest.mark.parametrize("change", ["none", "removed", "lengthened"])
def test_a_refusal_is_counted_though_a_link_in_its_path_has_changed(tmp_path, monkeypatch, change):
    folder, links = os.path.realpath(tmp_path), 1100 if change == "lengthened" else 1
    for number in range(links):
        os.symlink(str(number + 1) if number + 1 < links else ".", f"{folder}/{number}")
    if change == "removed":
        read_link = os.readlink
        monkeypatch.setattr(os, "readlink", lambda path: os.unlink(path) or read_link(path))
    repeats = Repeats(SimpleNamespace(absolute=lambda call, fd, text: text), None)
    repeats.mute(1, "read", f"{folder}/")
    call = SimpleNamespace(
        number=native().numbers["openat"],
        args=(AT_FDCWD, 0, os.O_RDONLY),
        read_text=lambda address: f"{folder}/0/a",
    )
    refused = refusal("p", "file", "read", f"{folder}/a", f"expose-ro={folder}/a", layer="os")
    assert repeats.count(call, refused, errno.EACCES)
    if change == "none":
        assert list(repeats.recent) == [(os.O_RDONLY, f"{folder}/0/")]
    assert repeats.collect(1) == 1
