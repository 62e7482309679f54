"""Makes `%connect_info` and `%qtconsole` denials. ipykernel would only warn of a missing app."""

from functools import partial
from typing import NoReturn

from ipykernel import zmqshell

from pysb_kernel.language.violation import Report, Violation

_REASON = "the worker never has the kernel's connection file"
_MAGICS = {"get_connection_file": "%connect_info", "connect_qtconsole": "%qtconsole"}


def refuse_connection_magics(report: Report) -> None:
    def refuse(magic: str, **_: object) -> NoReturn:
        report([Violation("api", "call", magic, None, detail=_REASON)])
        raise PermissionError(_REASON)

    for function, magic in _MAGICS.items():
        setattr(zmqshell, function, partial(refuse, magic))
