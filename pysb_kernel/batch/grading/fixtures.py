"""What a teacher's tests see of a submission. Only data comes back from it."""

from collections.abc import Callable
from typing import Any

import pytest

from pysb_kernel.batch.grading.sandbox import Sandbox
from pysb_kernel.policy.denial import Denial
from pysb_kernel.session.requests import Cell, EncodedVariables, FunctionCall
from pysb_kernel.wire import values


class _Function:
    def __init__(self, sandbox: Sandbox, name: str) -> None:
        self._sandbox = sandbox
        self.__name__ = name

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        call = FunctionCall(self.__name__, *values.encode((args, kwargs)))
        return _value(self._sandbox, Cell("", call=call, want_value=True))

    def __repr__(self) -> str:
        return self.__name__


class Submission:
    """`submission.name(...)` calls one of its functions; `submission["name"]` reads a variable."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.__sandbox = sandbox

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Function(self.__sandbox, name)

    def __getitem__(self, name: str) -> Any:
        if not name.isidentifier():
            raise KeyError(f"{name!r} is not a variable's name. Use the fixture `evaluate`.")
        return _value(self.__sandbox, Cell(name, store_history=False, want_value=True))

    def __repr__(self) -> str:
        return "submission"


class Fixtures:
    def __init__(self, sandbox: Sandbox | None) -> None:
        """With no sandbox, the fixtures can be planned but not used."""
        self._sandbox = sandbox

    @pytest.fixture
    def submission(self) -> Submission:
        assert self._sandbox
        return Submission(self._sandbox)

    @pytest.fixture
    def evaluate(self) -> Callable[..., Any]:
        """`evaluate(code, **names)` runs code beside the submission's, and gives its last value."""
        sandbox = self._sandbox
        assert sandbox

        def evaluate(code: str, /, **names: object) -> Any:
            given = EncodedVariables("data", list(names), *values.encode(names)) if names else None
            return _value(sandbox, Cell(code, store_history=False, given=given, want_value=True))

        return evaluate

    @pytest.fixture
    def denials(self) -> list[Denial]:
        """What the submission has been refused in this test, caught or not. The list grows."""
        assert self._sandbox
        return self._sandbox.denials


def _value(sandbox: Sandbox, cell: Cell) -> Any:
    """Only an exception that the submission raised can satisfy `pytest.raises`."""
    result = sandbox.perform(cell)
    spent = [denial.message for denial in result.denials if denial.kind == "budget"]
    name = cell.call.name if cell.call else cell.source
    is_missing = str(result.error) == f"NameError: name {name!r} is not defined"
    if result.error and (spent or is_missing or "Exception" not in result.error.bases):
        pytest.fail(str(result.error), pytrace=False)
    if spent or result.value_problem:
        pytest.fail(spent[0] if spent else f"The result is not data: {result.value_problem}")
    return result.unwrap()
