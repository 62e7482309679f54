"""What a teacher's tests see of a submission. Only data comes back from it."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, NamedTuple

import pytest

from pysb_kernel.batch.grading import layout
from pysb_kernel.batch.grading.handles import Handle, Objects, call_in_worker, value_of
from pysb_kernel.batch.grading.sandbox import Sandbox
from pysb_kernel.policy.denial import Denial
from pysb_kernel.session.requests import Cell, EncodedVariables, FunctionCall
from pysb_kernel.wire import values

StrPath = str | PathLike[str]


class Submission:
    """`submission.name(...)` calls a function or a class; `submission["name"]` reads a variable."""

    def __init__(self, objects: Objects) -> None:
        self.__objects = objects

    def __getattr__(self, name: str) -> Handle:
        if name.startswith("__"):
            raise AttributeError(name)
        return Handle(self.__objects, name)

    def __getitem__(self, name: str) -> Any:
        if not name.isidentifier():
            raise KeyError(f"{name!r} is not a variable's name. Use the fixture `evaluate`.")
        return self.__objects.perform("get", Handle(self.__objects, name))

    def __repr__(self) -> str:
        return "submission"


class Run(NamedTuple):
    stdout: str
    stderr: str
    status: int
    figures: list[Any]


class Files:
    """The submission's working folder. Its worker opens each file, so a link leads nowhere new."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def _call(self, function: str, *args: object) -> Any:
        call = FunctionCall(f"files:{function}", *values.encode((args, {"in_tmp": False})))
        return value_of(self._sandbox, Cell("", call=call, want_value=True))

    def read_bytes(self, path: StrPath) -> bytes:
        if not isinstance(content := self._call("get", fspath(path)), bytes):
            pytest.fail(f"{path} did not come back as bytes.")
        return content

    def read_text(self, path: StrPath, encoding: str = "utf-8") -> str:
        return self.read_bytes(path).decode(encoding).replace("\r\n", "\n")

    def write(self, path: StrPath, content: bytes | str) -> None:
        self._call("put", fspath(path), content.encode() if isinstance(content, str) else content)

    def names(self, folder: StrPath = ".") -> list[str]:
        return [str(name) for name, *_ in self._call("listing", fspath(folder))]


class Fixtures:
    def __init__(self, sandbox: Sandbox | None, handed_in: Mapping[str, bytes]) -> None:
        """With no sandbox, the fixtures can be planned but not used."""
        self._maybe_sandbox = sandbox
        self._handed_in = dict(handed_in)

    def _sandbox(self) -> Sandbox:
        assert self._maybe_sandbox
        return self._maybe_sandbox

    @pytest.fixture
    def _pysb_objects(self) -> Objects:
        return Objects(self._sandbox())

    @pytest.fixture
    def submission(self, _pysb_objects: Objects) -> Submission:
        return Submission(_pysb_objects)

    @pytest.fixture
    def evaluate(self, _pysb_objects: Objects) -> Callable[..., Any]:
        """`evaluate(code, **names)` runs code beside the submission's, and gives its last value."""

        def evaluate(code: str, /, **names: object) -> Any:
            if held := {name: one for name, one in names.items() if isinstance(one, Handle)}:
                _pysb_objects.perform("bind", held)
            data = {name: names[name] for name in names.keys() - held.keys()}
            given = EncodedVariables("data", list(data), *values.encode(data)) if data else None
            cell = Cell(code, store_history=False, given=given, want_value=True)
            return value_of(self._sandbox(), cell, code)

        return evaluate

    @pytest.fixture
    def program(self) -> Callable[..., Run]:
        """`program(file, stdin=, args=)` runs one of the submission's files as a script."""

        def program(file: StrPath, stdin: str = "", args: Sequence[object] = ()) -> Run:
            if isinstance(args, str | bytes):
                raise TypeError(f"args must be a list, such as [{args!r}]")
            path = layout.find_file(self._handed_in, fspath(file))
            if path is None:
                pytest.fail(f"The submission has no file {file}.")
            code = layout.read_code(path, self._handed_in[path], True)
            source = "\n".join(cell for _, cell in code.cells) if code.is_notebook else None
            arguments = path, source, stdin, [str(one) for one in args]
            match call_in_worker(self._sandbox(), "grading:run_program", *arguments):
                case (str(stdout), str(stderr), int(status), list(figures)):
                    return Run(stdout, stderr, status, figures)
            pytest.fail("The program's result is not text and a status.")

        return program

    @pytest.fixture
    def files(self) -> Files:
        return Files(self._sandbox())

    @pytest.fixture
    def figures(self) -> Callable[[], Any]:
        """`figures()` describes what matplotlib has drawn, in loading and in this test."""
        return lambda: call_in_worker(self._sandbox(), "figures:describe_all")

    @pytest.fixture
    def denials(self) -> list[Denial]:
        """What the submission has been refused in this test, caught or not. The list grows."""
        return self._sandbox().denials
