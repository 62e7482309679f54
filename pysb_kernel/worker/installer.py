"""The program of the installer: a confined process that runs pip on a copy of the project's layer.

The copy is `prefix` in its `~/.cache`. The host says what to do in one line, on the channel.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from pysb_kernel.policy.packages import Order
from pysb_kernel.wire.messages import CHANNEL_FD
from pysb_kernel.worker import package_layer

#: The host gives these as variables, together with its own indexes.
_SOURCES = ("--index-url=", "--extra-index-url=", "--find-links=", "--constraint=")
_MAX_SHEBANG = 127
_OFF = b"#pysb-off "


def main() -> int:
    with open(CHANNEL_FD, "rb") as channel:
        told = json.loads(channel.readline())
    draft = Path("~/.cache").expanduser().resolve()
    prefix, scratch = draft / "prefix", draft / "tmp"  # A wheel may be too large for a tmpfs.
    scratch.mkdir()
    # An editable install puts a folder on the path, where a cell could plant a `pip.py`.
    _edit_path_files(prefix, rb"(?m)^(?=.)", _OFF)
    scaffold = package_layer.create_environment(str(prefix), package_layer.host_folders())
    python = scaffold[-1]
    environ = os.environ | told["environ"] | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
    for name in ("NO_INPUT", "NO_CACHE_DIR", "DISABLE_PIP_VERSION_CHECK"):
        environ[f"PIP_{name}"] = "1"
    environ |= {"PIP_CONFIG_FILE": os.devnull, "PIP_ROOT_USER_ACTION": "ignore"}
    command = [python, *package_layer.pip_arguments(), *_words(Order.parse(told["words"]), scratch)]
    if status := subprocess.call(command, env=environ, cwd=scratch, stderr=subprocess.STDOUT):
        return status
    for path in scaffold:
        os.unlink(path)
    _edit_path_files(prefix, rb"(?m)^" + _OFF, b"")
    for script in (prefix / "bin").iterdir():
        _point_at_our_python(script, python)
    return 0


def _edit_path_files(prefix: Path, pattern: bytes, replacement: bytes) -> None:
    for file in Path(package_layer.packages_in(str(prefix))).glob("*.pth"):
        if file.is_file():
            # Python also ends a line at a carriage return.
            lines = file.read_bytes().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            file.unlink()  # It may be read-only, or a link.
            file.write_bytes(re.sub(pattern, replacement, lines))


def _words(order: Order, scratch: Path) -> list[str]:
    if order.action == "uninstall":
        return [*order.words, "--yes"]
    paths = [line for line in order.requirements if line.startswith("/")]
    # Only a file can hold hashes.
    listed = {
        "--requirement": [line for line in order.requirements if line not in paths],
        "--constraint": order.values("--constraint"),
    }
    words = [word for word in order.options if not word.startswith(_SOURCES)]
    if order.values("--editable"):  # `setup.py develop` leaves only a path for pip to find it by.
        words.append("--use-pep517")
    for option, lines in listed.items():
        if option == "--requirement" and not any(" --hash=" in line for line in lines):
            paths += lines
        elif lines:
            (file := scratch / f"{option[2:]}s.txt").write_text("\n".join(lines))
            words.append(f"{option}={file}")
    return ["install", "--no-warn-script-location", *words, *paths]


def _point_at_our_python(script: Path, python: str) -> None:
    """The copy's path ends with the install. A cell's children have the layer on PYTHONPATH."""
    if script.is_symlink() or not script.is_file():
        return
    with script.open("rb") as file:
        lines = [file.readline(4096) for _ in range(3)]
    is_wrapped = lines[0] == b"#!/bin/sh\n"  # as pip writes a long path
    if lines[0].startswith(b"#!") and os.fsencode(python) in lines[is_wrapped]:
        start = f"#!{sys.executable}\n"
        if " " in start or len(start) > _MAX_SHEBANG:
            start = f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} \"$0\" \"$@\"\n' '''\n"
        body = script.read_bytes()[sum(map(len, lines[: 3 if is_wrapped else 1])) :]
        script.write_bytes(os.fsencode(start) + body)


if __name__ == "__main__":
    sys.exit(main())
