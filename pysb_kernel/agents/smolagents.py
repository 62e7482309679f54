"""An executor for smolagents' `CodeAgent`. Needs the `smolagents` extra."""

import functools
from collections.abc import Callable
from typing import Any

from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor

from pysb_kernel.agents.report import value_text
from pysb_kernel.api.results import failure_text
from pysb_kernel.api.session import Session
from pysb_kernel.api.text import plain
from pysb_kernel.policy.denial import Denial


class _Answered(Exception):
    """Stops the agent's code at `final_answer`."""


class SandboxExecutor(PythonExecutor):  # type: ignore[misc]
    """Runs the agent's code in `session`. Its tools run in this process, on data alone."""

    def __init__(self, session: Session) -> None:
        self.denials: list[Denial] = []  # of every step, for the owner to look through
        self.state: dict[str, str] = {}  # where CodeAgent looks for a failed step's output
        self._session = session
        self._variables: dict[str, Any] = {}
        self._answers: list[object] = []

    def send_tools(self, tools: dict[str, Callable[..., Any]]) -> None:
        for name, tool in tools.items():
            relay = self._answer if name == "final_answer" else _call
            self._session.expose(functools.partial(relay, tool), name)

    def send_variables(self, variables: dict[str, Any]) -> None:
        self._variables |= variables

    def __call__(self, code_action: str) -> CodeOutput:
        names, self._variables, self._answers = self._variables, {}, []
        result = self._session.within(lambda inner: inner.run_pinned(code_action, names))
        self.denials += result.denials
        logs = self.state["_print_outputs"] = plain(result.stdout + result.stderr)
        if self._answers:
            return CodeOutput(self._answers[0], logs, is_final_answer=True)
        if result.error:
            raise InterpreterError(failure_text(result))
        output = value_text(result) if result.value_problem else result.value
        return CodeOutput(output, logs + failure_text(result), is_final_answer=False)

    def _answer(self, tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._answers.append(tool(*args, **kwargs))
        raise _Answered


def _call(tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = tool(*args, **kwargs)
    # smolagents wraps text in a class of its own, which is not data.
    return str(result) if isinstance(result, str) else result
