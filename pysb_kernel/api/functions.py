"""`@sandbox` and `guarded_eval`: one call each, on sessions that are kept warm."""

import asyncio
import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast, overload

from pysb_kernel.api import shipping
from pysb_kernel.api.async_session import AsyncSession, StrPath
from pysb_kernel.api.results import Result
from pysb_kernel.api.session import Session
from pysb_kernel.session.plan import NeedsSource, needs_source
from pysb_kernel.session.requests import Cell, EncodedVariables, FunctionCall
from pysb_kernel.wire import values

F = TypeVar("F", bound=Callable[..., Any])

MAX_WARM_SESSIONS = 8
_SETTINGS = ("PYSB_CONFIG", "PYSB_CEILING", "PYSB_PROVIDER", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_starting = threading.Lock()


@overload
def sandbox(function: F, /) -> F: ...
@overload
def sandbox(
    *,
    profile: str = ...,
    config: StrPath | None = ...,
    cwd: StrPath | None = ...,
    fork: bool = ...,
) -> Callable[[F], F]: ...
def sandbox(
    function: F | None = None,
    /,
    *,
    profile: str = "untrusted",
    config: StrPath | None = None,
    cwd: StrPath | None = None,
    fork: bool = False,
) -> Any:
    """Make each call of a function, sync or async, run in a worker under `profile`.

    Arguments and results are data. A failure raises `SandboxError`. Calls under one profile
    share a worker; with `fork`, each gets a throw-away copy of it.
    """

    def decorate(function: F) -> F:
        _check(function)

        def start(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            call = FunctionCall(function.__name__, *values.encode((args, kwargs)))
            session = _warm_session(profile, config, cwd, fork)
            return session.begin(lambda inner: _call(inner, function, call, fork))

        def call(*args: Any, **kwargs: Any) -> Any:
            return _relay(Session.finish(start(args, kwargs)))

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return _relay(await asyncio.wrap_future(start(args, kwargs)))

        is_async = inspect.iscoroutinefunction(function)
        wrapper = functools.wraps(function)(call_async if is_async else call)
        setattr(wrapper, shipping.ORIGINAL, function)
        return cast(F, wrapper)

    return decorate if function is None else decorate(function)


def guarded_eval(
    source: str,
    profile: str = "calculator",
    names: Mapping[str, object] | None = None,
    *,
    config: StrPath | None = None,
    cwd: StrPath | None = None,
) -> Any:
    """Return the value of `source` under `profile`, or raise `SandboxError`.

    Each call runs in a throw-away copy of a worker, so none can see or affect another.
    """
    session = _warm_session(profile, config, cwd, fork=True)
    return _relay(session.run(source, names=names, fork=True))


def _check(function: object) -> None:
    if not callable(function) or not hasattr(function, "__name__"):
        raise TypeError('@sandbox decorates a function. Name a profile as @sandbox(profile="...").')
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("@sandbox cannot run a generator, which is not data. Return a list.")


async def _call(
    session: AsyncSession, function: Callable[..., Any], call: FunctionCall, fork: bool
) -> Result:
    resolver = session.engine.resolver
    if needs_source(resolver.default().language):
        resolver.refresh()  # The rules may have gone. If they have come, the engine says so.
    if not needs_source(resolver.default().language):
        body = shipping.pickled(function, function.__module__)
        carried = FunctionCall(call.name, call.arguments, [*call.buffers, body], is_carried=True)
        with suppress(NeedsSource):
            return await session.submit(Cell("", call=carried, fork=fork, want_value=True))
    source, variables = shipping.as_source(function)
    given = EncodedVariables(
        "pickle", [*variables], None, [shipping.pickled(variables, function.__module__)]
    )
    cell = Cell(source, store_history=False, given=given, call=call, fork=fork, want_value=True)
    return await session.submit(cell)


def _relay(result: Result) -> Any:
    # What untrusted code prints must not drive the caller's terminal.
    for text, stream in ((result.stdout, sys.stdout), (result.stderr, sys.stderr)):
        if text:
            stream.write(_CONTROL_CHARACTERS.sub("", text))
    return result.unwrap()


def _warm_session(
    profile: str, config: StrPath | None, cwd: StrPath | None, fork: bool = False
) -> Session:
    # Copies are made of a worker that runs no call itself, or they would see what those left.
    settings = (fork, os.getpid(), *map(os.environ.get, _SETTINGS))
    with _starting:
        file = None if config is None else os.path.abspath(config)
        return _session(profile, file, os.path.abspath(cwd or "."), settings)


@functools.lru_cache(MAX_WARM_SESSIONS)
def _session(profile: str, config: str | None, cwd: str, settings: object) -> Session:
    """A session closes when nothing refers to it any more, or as the program ends."""
    return Session(config, profile, cwd)
