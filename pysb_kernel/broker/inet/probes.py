"""What network tools try by themselves and do well without. Refusing it shows no denial."""

import os

from pysb_kernel.broker import procfs
from pysb_providers.linux.notify import Call
from pysb_providers.linux.numbers import native

# pip describes the machine to its index: the distribution, and the version of Rust.
_PIP_PROBES = ("/etc", "/etc/xdg/pip/pip.conf")
_PIP = (b"pip", b"__pip-runner__.py")
_ENSUREPIP = b'runpy.run_module("pip"'
_RUST = ("rustc", "rustup")


def is_pip(tid: int) -> bool:
    command = procfs.read(f"{tid}/cmdline")
    names = (os.path.basename(word).rstrip(b"0123456789.") for word in command.split(b"\0")[:4])
    return _ENSUREPIP in command or any(name in _PIP for name in names)


def is_client_probe(call: Call, target: str) -> bool:
    # The c-ares resolver watches /etc for a new resolv.conf.
    if target == "/etc" and call.number == native().numbers["inotify_add_watch"]:
        return True
    return (target in _PIP_PROBES or os.path.basename(target) in _RUST) and is_pip(call.tid)
