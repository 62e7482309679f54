"""Tells the host when the user's own code looks for what the sandbox withholds without failing:
a variable, or a host's real address. Libraries do so all the time, and are not reported.
"""

import functools
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

#: These only look on their caller's behalf.
_AGENTS = frozenset({"os", "posixpath", "collections.abc", "_collections_abc", "string"})
_IN_SHELL_TEXT = re.compile(r"\$\{?([A-Za-z_]\w*)|(?:%env|printenv)[ \t]+(\w+)[ \t]*$", re.M)
_STAND_IN = re.compile(r"'198\.1[89]\.\d+\.\d+'")
_ALL = "*"


class WithheldVariables:
    def __init__(self, shell: Any) -> None:
        self.names: frozenset[str] = frozenset()
        self._shell = shell
        self._asked: set[str] = set()
        self._lent: dict[str, str] = {}
        shell.events.register("post_execute", self._after_cell)
        shell.events.register("pre_run_cell", self._before_cell)
        withheld = self

        class _Environ(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, key: Any) -> Any:
                if withheld.names and self.encodekey(key) not in self._data:
                    withheld.note_look(os.fsdecode(key))
                return super().__getitem__(key)

            def __iter__(self) -> Iterator[Any]:
                withheld.note_look(_ALL)
                return super().__iter__()  # type: ignore[no-any-return]

        _Environ.__module__, _Environ.__qualname__ = "os", "_Environ"
        os.environ.__class__ = os.environb.__class__ = os._Environ = _Environ  # type: ignore[misc]

        for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
            setattr(socket, name, self._watch_lookups(getattr(socket, name)))

    def _watch_lookups(self, look_up: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(look_up)
        def watched(host: Any, *args: Any, **kwargs: Any) -> Any:
            found = look_up(host, *args, **kwargs)
            if _STAND_IN.search(repr(found)) and not _STAND_IN.search(repr(host)):
                self._ask_for_user("address", os.fsdecode(host))
            return found

        watched.__module__ = "socket"
        return watched

    def note_look(self, name: str) -> None:
        if name not in self._asked and (name in self.names or (name == _ALL and self.names)):
            self._ask_for_user("variable", name)

    def _ask_for_user(self, op: str, name: str) -> None:
        from pysb_kernel.language.origins import USERS, author, outward

        namespace = self._shell.user_global_ns
        caller = author(sys._getframe(3 if op == "variable" else 2), namespace, _AGENTS)
        if caller in USERS:
            cells = (f for f in outward(sys._getframe()) if f.f_globals is namespace)
            lines = (f.f_lineno for f in cells if f.f_code.co_name == "<module>")
            self._ask(op, name, max(lines, default=0))

    def _before_cell(self, cell: Any) -> None:
        """A shell reads its variables where no hook of ours sees it."""
        self._asked &= {_ALL}
        for match in _IN_SHELL_TEXT.finditer(cell.raw_cell):
            name = match[1] or match[2]
            is_own = name in os.environ or name in self._shell.user_ns
            if name in self.names and name not in self._asked and not is_own:
                self._ask("variable", name, cell.raw_cell.count("\n", 0, match.start()) + 1)

    def _ask(self, op: str, name: str, line: int) -> None:
        self._asked.add(name)
        outbox = self._shell.kernel.outbox
        if outbox.channel is not None:
            with suppress(OSError):
                outbox.drain()
            answer = outbox.channel.ask({"op": op, "name": name, "line": line}).message
            if answer["value"] is not None:
                os.environ[name] = self._lent[name] = answer["value"]

    def _after_cell(self) -> None:
        """What was allowed once is for that cell."""
        for name in self._lent.keys() & self.names:
            os.environ.pop(name, None)
        self._lent.clear()
