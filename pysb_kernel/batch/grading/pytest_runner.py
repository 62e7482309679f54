"""Runs the teacher's tests with pytest, outside the sandbox, and turns outcomes into marks."""

import faulthandler
import math
import os
import signal
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pysb_kernel.batch.grading.fixtures import Fixtures
from pysb_kernel.batch.grading.sandbox import Budget, Sandbox
from pysb_kernel.batch.job import Row
from pysb_kernel.batch.rows import excerpt

#: What a test may take beyond its budget. Comparing a hostile result can be very slow.
OWN_SECONDS = 60.0

_SETTINGS = """\
[pytest]
markers =
    points(number): what the test is worth
    budget(seconds, memory): what the submission may use in the test
    visible: students may see the test, and why it failed
"""
_OPTIONS = "--tb=no --capture=sys --strict-markers -p no:cacheprovider -p no:faulthandler"


class Question(NamedTuple):
    name: str
    points: float
    budget: Budget
    is_visible: bool


class PytestRunner:
    """A pytest plug-in. With no sandbox it only checks the tests, and lists the questions."""

    def __init__(self, sandbox: Sandbox | None, seconds: float, files: Mapping[str, bytes]) -> None:
        self.fixtures: set[str] = set()  # all that the tests use
        self.questions: dict[str, Question] = {}
        self.marks: dict[str, Row] = {}
        self.problems: list[str] = []
        self._sandbox = sandbox
        self._seconds = seconds
        self._provider = Fixtures(sandbox, files)

    def run(self, folder: Path, target: str) -> None:
        """`folder` is a copy of the tests. It changes this process for good."""
        for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "CI", "BUILD_NUMBER"):
            os.environ.pop(name, None)
        # Marks must not depend on what else is installed on the machine.
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        os.chdir(folder)
        (settings := folder / ".pysb.ini").write_text(_SETTINGS)
        arguments = [*_OPTIONS.split(), "-c", str(settings), f"--basetemp={folder / '.tmp'}"]
        arguments += [] if self._sandbox else ["--setup-plan"]
        status = pytest.main([*arguments, str(folder / target)], [self, self._provider])
        if status == pytest.ExitCode.NO_TESTS_COLLECTED:
            self.problems.append("There is no test in it. Name each function test_...")
        elif status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not self.problems:
            self.problems.append(f"pytest ended with status {int(status)}. Try it on the tests.")

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except Exception as error:
            self.problems.append(str(error))
            raise

    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any]) -> None:
        if call.when == "collect" and call.excinfo:
            error = call.excinfo.value
            text = str(error) if isinstance(error, node.CollectError) else _described(call.excinfo)
            self.problems.append(f"{node.nodeid}: {excerpt(text)}")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        has_one_file = len({item.path for item in session.items}) == 1
        for item in session.items:
            self.fixtures.update(getattr(item, "fixturenames", ()))
            name = item.nodeid.partition("::")[2] if has_one_file else item.nodeid
            try:
                self.questions[item.nodeid] = _question(item, name, self._seconds)
            except (TypeError, ValueError) as error:
                self.problems.append(f"{item.location[0]}:{_line(item)}: {error}")
        if self.problems:
            session.items.clear()
        # A submission could keep a hidden test's arguments in a file, and print them later.
        session.items.sort(key=lambda item: not self.questions[item.nodeid].is_visible)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if self._sandbox is None:
            return (yield)
        name, points, budget, is_visible = self.questions[item.nodeid]
        mark: Row = {"name": name, "outcome": "passed", "points": points, "possible": points}
        self.marks[name] = mark | {"visible": is_visible, "message": None, "output": ""}
        self._sandbox.begin_test(name, budget)
        try:
            with _watchdog(self._sandbox, budget.seconds + OWN_SECONDS):
                return (yield)
        finally:
            self.marks[name]["seconds"] = round(self._sandbox.end_test(), 4)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        message = _described(call.excinfo) if call.excinfo else str(report.longrepr)
        if self._sandbox is None:
            if report.failed:
                self.problems.append(f"{item.location[0]}:{_line(item)}: {message}")
            return report
        mark = self.marks[self.questions[item.nodeid].name]
        mark["output"] = excerpt(report.capstdout + report.capstderr)
        if not report.passed and mark["outcome"] == "passed":
            mark.update(outcome=report.outcome, points=0, message=excerpt(message))
        if report.when == "teardown":
            # pytest would keep what was printed until the last test has run.
            report.sections.clear()
            item._report_sections.clear()
        return report


def _described(raised: pytest.ExceptionInfo[BaseException]) -> str:
    error = raised.value
    if isinstance(error, pytest.FixtureLookupError):
        return f"There is no fixture {error.argname!r}. Did you mean 'submission'?"
    if isinstance(error, pytest.fail.Exception | pytest.skip.Exception):
        return str(error)
    return str(error) if type(error).__name__ == "SandboxError" else raised.exconly(tryshort=True)


def _line(item: pytest.Item) -> int:
    return (item.location[1] or 0) + 1


def _question(item: pytest.Item, name: str, default_seconds: float) -> Question:
    def points(number: float = 1) -> float:
        return _number(number, "points", may_be_zero=True)

    def budget(seconds: float = default_seconds, memory: int | None = None) -> Budget:
        size = None if memory is None else math.ceil(_number(memory, "memory, in bytes,"))
        return Budget(_number(seconds, "seconds"), size)

    def read(marker: Any) -> Any:
        found = item.get_closest_marker(marker.__name__)
        marker.__qualname__ = f"pytest.mark.{marker.__name__}"
        return marker(*found.args, **found.kwargs) if found else marker()

    is_visible = item.get_closest_marker("visible") is not None
    return Question(name, read(points), read(budget), is_visible)


def _number(value: float, what: str, *, may_be_zero: bool = False) -> float:
    if type(value) not in (int, float) or not 0 <= value < 2**53 or not (value or may_be_zero):
        least = "0 or more" if may_be_zero else "above 0"
        raise ValueError(f"{what} must be a number, {least}, not {value!r}")
    return value


@contextmanager
def _watchdog(sandbox: Sandbox, seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        if not sandbox.is_busy:
            signal.setitimer(signal.ITIMER_REAL, 0)
            pytest.fail(f"The test and its checks took over {seconds:g} s.")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
    # One long native call hears no signal. That ends this process, and the row says so.
    faulthandler.dump_traceback_later(seconds + OWN_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
