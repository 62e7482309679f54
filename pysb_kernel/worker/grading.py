"""Makes a worker run a submission as plain Python would: as a module, or as a program."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from IPython import get_ipython

from pysb_kernel.wire import frames, values
from pysb_kernel.worker import figures

MAX_PRINTED = 10 * 10**6

_root = Path()


def prepare(
    files: dict[str, bytes], data: list[str], main: str | None, is_module: bool, stdin: str
) -> None:
    """The files go into the private tmp, where no rule can show them to another submission."""
    global _root
    shell: Any = get_ipython()
    _root, sys.stdin = Path(tempfile.gettempdir(), "submission"), io.StringIO(stdin)
    for name, content in files.items():
        (_root / name).parent.mkdir(parents=True, exist_ok=True)
        if Path(name).name != ".empty":  # That only stands for its folder.
            (_root / name).write_bytes(content)
    os.chdir((_root / main).parent if main else _root)
    for path in map(Path, data):
        _link(path, Path(path.name))
    sys.dont_write_bytecode = True
    shell.kernel.raw_input = _read_line
    # The inline backend would close each figure before a test could look at it.
    os.environ["MPLBACKEND"] = figures.BACKEND
    shell.register_magic_function(lambda _: None, magic_name="matplotlib")
    if main is None:
        return
    file, module = _root / main, sys.modules["__main__"]
    sys.path.insert(0, str(file.parent))  # A helper may be called statistics.py.
    sys.path.append(str(_root))
    for helper in {*file.parent.glob("*.py")} - {file, file.with_name("__main__.py")}:
        sys.modules.pop(helper.stem, None)  # The worker has loaded Python's own queue.py already.
    sys.argv = [file.name]
    if is_module:  # As if it were imported, so that its main guard stays shut.
        module.__name__, module.__file__ = "submission", str(file)
        sys.modules["submission"] = module
        sys.modules.setdefault(file.stem, module)
        if file.with_name("__init__.py").exists() and file.parent != _root:
            sys.path.append(str(file.parent.parent))
            module.__package__ = file.parent.name


def _link(theirs: Path, own: Path) -> None:
    """The teacher's data takes the place of the student's copy of it."""
    if own.is_dir() and theirs.is_dir():
        for inner in theirs.iterdir():
            _link(inner, own / inner.name)
        return
    if own.is_dir():
        shutil.rmtree(own)
    own.unlink(missing_ok=True)
    own.symlink_to(theirs)


def _read_line(prompt: object = "") -> str:
    print(prompt, end="")
    if not (line := sys.stdin.readline()):
        raise EOFError("EOF when reading a line")
    return line.removesuffix("\n")


def run_program(name: str, source: str | None, stdin: str, args: list[str]) -> tuple[Any, ...]:
    """A notebook is run by its `source`."""
    script = _root / name
    if source is not None:
        shell: Any = get_ipython()
        lines = shell.transform_cell(source).splitlines()
        script = script.with_name(f".{script.stem}.py")
        plain = "\n".join(line for line in lines if not line.startswith("get_ipython()"))
        script.write_bytes(plain.encode())
    with (
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
        tempfile.NamedTemporaryFile() as drawn,
    ):
        ended = subprocess.run(
            [sys.executable, "-X", "utf8", "-B", os.path.relpath(script), *args],
            input=stdin.encode(),
            stdout=stdout,
            stderr=stderr,
            env=os.environ | {figures.FILE_VARIABLE: drawn.name},
        )
        described = values.decode(*frames.decode(data)) if (data := drawn.read()) else []
        return _printed(stdout), _printed(stderr), ended.returncode, described


def _printed(file: IO[bytes]) -> str:
    if file.tell() > MAX_PRINTED:
        raise SystemExit(f"The program printed more than {MAX_PRINTED:,} bytes.")
    file.seek(0)
    return file.read().decode(errors="replace")
