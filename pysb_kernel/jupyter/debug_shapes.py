"""What a worker's debugger may say to a front end. Each message is built anew from these tables.

Whatever they do not name is left out. That includes the Debug Adapter Protocol's ways to have a
client open a link, connect to a port, run a program or signal a process.
"""

import re
from typing import Any

#: A type, a list of one shape, or an object's shapes by field. Any field may be missing.
Shape = type | list[Any] | dict[str, Any]

#: An editor would take it for a link or a network share. With `\s*`, spaces take quadratic time.
_NOT_A_FILE = re.compile(r"\s*+(?:[/\\]{2}|[^/<]*:)")


class _Path(str):
    """The shape of a file's path. Whatever else it names is left empty."""


_SOURCE = {"name": str, "path": _Path, "sourceReference": int}
_VALUE = {
    "type": str,
    "variablesReference": int,
    "namedVariables": int,
    "indexedVariables": int,
    "presentationHint": {"kind": str, "attributes": [str], "visibility": str},
}
_VARIABLES = {"variables": [{"name": str, "value": str, "evaluateName": str, **_VALUE}]}
_BREAKPOINT = {"id": int, "verified": bool, "line": int, "message": str, "source": _SOURCE}
_FRAME = {"id": int, "name": str, "line": int, "column": int, "endLine": int, "endColumn": int}
_TARGETS = {"targets": [{"id": int, "label": str, "line": int}]}
_CAPABILITIES = """
    ConfigurationDoneRequest ConditionalBreakpoints HitConditionalBreakpoints EvaluateForHovers
    SetVariable GotoTargetsRequest CompletionsRequest ModulesRequest ExceptionOptions LogPoints
    ValueFormattingOptions ExceptionInfoRequest DelayedStackTraceLoading SetExpression
    ClipboardContext FunctionBreakpoints StepInTargetsRequest
"""

RESPONSES: dict[str, Shape] = {
    "initialize": {
        **{f"supports{name}": bool for name in _CAPABILITIES.split()},
        "exceptionBreakpointFilters": [{"filter": str, "label": str, "default": bool}],
    },
    **{command: {} for command in ("attach", "disconnect", "setExceptionBreakpoints")},
    **{command: {} for command in ("next", "stepIn", "stepOut", "pause", "goto", "copyToGlobals")},
    "continue": {"allThreadsContinued": bool},
    "setBreakpoints": {"breakpoints": [_BREAKPOINT]},
    "setFunctionBreakpoints": {"breakpoints": [_BREAKPOINT]},
    "threads": {"threads": [{"id": int, "name": str}]},
    "stackTrace": {
        "stackFrames": [{**_FRAME, "source": _SOURCE, "presentationHint": str}],
        "totalFrames": int,
    },
    "scopes": {
        "scopes": [
            {"name": str, "variablesReference": int, "expensive": bool, "presentationHint": str}
        ]
    },
    "variables": _VARIABLES,
    "inspectVariables": _VARIABLES,
    "richInspectVariables": {"data": dict, "metadata": dict},  # The output filter has these next.
    "evaluate": {"result": str, **_VALUE},
    "setVariable": {"value": str, **_VALUE},
    "setExpression": {"value": str, **_VALUE},
    "completions": {
        "targets": [{"label": str, "text": str, "type": str, "start": int, "length": int}]
    },
    "gotoTargets": _TARGETS,
    "stepInTargets": _TARGETS,
    "exceptionInfo": {
        "exceptionId": str,
        "description": str,
        "breakMode": str,
        "details": {"message": str, "typeName": str, "stackTrace": str},
    },
    "source": {"content": str},
    "modules": {"modules": [{"id": int, "name": str, "path": _Path}], "totalModules": int},
}

EVENTS: dict[str, Shape] = {
    "stopped": {
        "reason": str,
        "description": str,
        "text": str,
        "threadId": int,
        "allThreadsStopped": bool,
        "preserveFocusHint": bool,
        "hitBreakpointIds": [int],
    },
    "continued": {"threadId": int, "allThreadsContinued": bool},
    "thread": {"reason": str, "threadId": int},
    "output": {"category": str, "output": str},
    "breakpoint": {"reason": str, "breakpoint": _BREAKPOINT},
}


def shaped(value: Any, shape: Shape) -> Any:
    """Copy what the shape names. Raises `ValueError` if that has another type."""
    if shape is _Path:
        return "" if _NOT_A_FILE.match(shaped(value, str)) else value
    wanted: Any = shape if isinstance(shape, type) else type(shape)
    if type(value) is not wanted:
        raise ValueError("a field has the wrong type")
    if isinstance(shape, list):
        return [shaped(item, shape[0]) for item in value]
    if isinstance(shape, dict):
        return {key: shaped(value[key], shape[key]) for key in shape if value.get(key) is not None}
    return value
