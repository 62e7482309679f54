"""python-api: refuses sensitive calls, whoever makes them for the cell.

An audit hook sees most such calls however the function was reached. Gates on the refused
functions cover those that CPython does not audit, and name the call as the cell wrote it.
"""

import functools
import importlib
import sys
import threading
from types import FrameType, FunctionType
from typing import Any

from pysb_kernel.language import origins
from pysb_kernel.language.enforcer import ENFORCER
from pysb_kernel.language.gates import Function, Gate, Patches
from pysb_kernel.language.origins import Author
from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language.registry import CATEGORY_OF, SPELLINGS
from pysb_kernel.policy.language.rules import api_set

_DYNAMIC_CODE = ("builtins.eval", "builtins.exec", "builtins.compile")
_SELF_NAMED_EVENTS = """
    os.system os.fork os.forkpty subprocess.Popen pty.spawn os.kill os.killpg signal.pthread_kill
    resource.setrlimit resource.prlimit _thread.start_new_thread _thread.start_joinable_thread
    ctypes.string_at ctypes.wstring_at ctypes.memoryview_at sys.addaudithook sys._current_frames
    sys.monitoring.register_callback gc.get_objects gc.get_referrers gc.get_referents
    marshal.load marshal.loads sys.remote_exec
"""
_EVENTS: dict[str, tuple[str, ...]] = {
    **{event: (event,) for event in _SELF_NAMED_EVENTS.split()},
    "os.exec": ("os.execv", "os.execve"),
    "os.posix_spawn": ("os.posix_spawn", "os.posix_spawnp"),
    "cpython.PyInterpreterState_New": ("_interpreters.create",),
    "ctypes.dlopen": ("_ctypes.dlopen",),
    "ctypes.dlsym": ("_ctypes.dlsym",),
    "ctypes.dlsym/handle": ("_ctypes.dlsym",),
    # From Python 3.14, calling any function of a loaded library raises it.
    "ctypes.call_function": ("_ctypes.call_function", "ctypes.CDLL"),
    "ctypes.PyObj_FromPtr": ("_ctypes.PyObj_FromPtr",),
    "sqlite3.load_extension": ("sqlite3.Connection.load_extension",),
    "sys.settrace": ("sys.settrace", "sys._settraceallthreads"),
    "sys.setprofile": ("sys.setprofile", "sys._setprofileallthreads"),
    "pickle.find_class": ("pickle.Unpickler", "pickle.loads", "pickle.load"),
    "compile": _DYNAMIC_CODE,
    "exec": _DYNAMIC_CODE[:2],
}
"""Each audit event, with the functions that raise it. It is refused if they all are."""

_USUAL_NAME = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}
_MACHINERY = ("importlib._bootstrap", "_frozen_importlib", "zipimport")
# Loading these has side effects, or they belong to other platforms. The audit hook covers them.
_NOT_LOADED = ("_interpreters", "_xxsubinterpreters", "_test", "nt", "_winapi", "sqlite3")


class _Approved(threading.local):
    """Categories in which a person has just allowed the call that is now in progress."""

    categories: tuple[str, ...] = ()


_approved = _Approved()


def install(patches: Patches) -> None:
    rules = ENFORCER.rules.api
    refused = SPELLINGS.keys() - api_set(rules).allowed if rules is not None else set()
    if refused:
        _add_audit_hook()
    for name in sorted(refused.difference(_DYNAMIC_CODE)):
        for spelling in SPELLINGS[name]:
            if place := _find(spelling):
                patches.gate(*place, functools.partial(_route, name), spelling)


def _find(spelling: str) -> tuple[Any, str] | None:
    """Where to put a function's gate, if this interpreter has the function."""
    module, *path, attribute = spelling.split(".")
    try:
        is_skipped = module.startswith(_NOT_LOADED)
        owner: Any = sys.modules[module] if is_skipped else importlib.import_module(module)
        owner = functools.reduce(getattr, path, owner)
        function = getattr(owner, attribute)
    except (KeyError, ImportError, AttributeError):
        return None
    if isinstance(function, type):  # It must stay a class.
        owner, attribute = function, "__init__"
    if isinstance(owner, type) and not isinstance(vars(owner).get(attribute), FunctionType | Gate):
        return None
    return owner, attribute


def _route(name: str, real: Function, caller: FrameType | None) -> Function:
    return guarded(name, real) if _violation(name, caller) else real


def guarded(name: str, function: Function) -> Function:
    """Return `function` if `name` is allowed, else one that asks first."""
    rules = ENFORCER.rules.api
    if rules is None or name in api_set(rules).allowed:
        return function

    def ask_first(*args: Any, **kwargs: Any) -> Any:
        ENFORCER.demand(_refusal(name))
        before = _approved.categories
        _approved.categories += (CATEGORY_OF[name],)
        try:
            return function(*args, **kwargs)
        finally:
            _approved.categories = before

    return ask_first


@functools.cache
def _add_audit_hook() -> None:
    """Once only: CPython cannot remove a hook, so it stays and does nothing without rules."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or ENFORCER.rules.api is None or ENFORCER.exemption.active:
        return
    names, caller = _EVENTS[event], sys._getframe().f_back
    if names[0] in _DYNAMIC_CODE and not _is_users(caller):
        return
    if all(_violation(name, caller) for name in names):
        ENFORCER.demand(_refusal(names[0]))


def _is_users(frame: FrameType | None) -> bool:
    return frame is not None and origins.of(frame, ENFORCER.variables.namespace) in origins.USERS


def _refusal(name: str) -> Violation:
    rules = ENFORCER.rules.api
    if rules is not None and name in api_set(rules).banned:
        return Violation("api", "call", name, None, None, "python-api has a DENY: entry for it")
    return Violation("api", "call", name, f"python-api=ALLOW:{name}")


def _violation(name: str, caller: FrameType | None) -> bool:
    rules = ENFORCER.rules.api
    if rules is None or ENFORCER.exemption.active or name in api_set(rules).allowed:
        return False
    if name not in api_set(rules).banned and _serves_allowed_call(name, caller):
        return False
    return _is_for_the_cell(caller)


def _serves_allowed_call(name: str, caller: FrameType | None) -> bool:
    """Whether an allowed function of the same category makes this call to do its job."""
    category, rules = CATEGORY_OF[name], ENFORCER.rules.api
    if category in _approved.categories or rules is None:
        return True
    for frame in origins.outward(caller):
        if _is_users(frame):
            break
        module, function = origins.module_of(frame), frame.f_code.co_qualname
        for spelling in (f"{module}.{function}", f"{module}.{function.partition('.')[0]}"):
            outer = _USUAL_NAME.get(spelling)
            if outer in api_set(rules).allowed and CATEGORY_OF[spelling] == category:
                return True
    return False


def _is_for_the_cell(caller: FrameType | None) -> bool:
    """False for a library's import-time code and for the work of the kernel and its shell."""
    if caller is not None and origins.module_of(caller).startswith(_MACHINERY):
        return False
    through_kernel = False
    started_by: str | None = None
    for frame in origins.outward(caller):
        author = origins.of(frame, ENFORCER.variables.namespace)
        if author is not Author.CELL and origins.module_of(frame) == "__main__":
            continue  # The program that started this process, which is not being imported.
        if author in origins.USERS:
            return not through_kernel
        if author is Author.LIBRARY and frame.f_code.co_name == "<module>":
            return False
        through_kernel |= author is Author.KERNEL
        package = origins.module_of(frame).partition(".")[0]
        if started_by is None and not through_kernel and package in ("asyncio", "IPython"):
            started_by = package
    # No frame is the cell's, yet the cell may have handed the function to a thread or a loop.
    if started_by is not None:
        return started_by == "asyncio"
    return not through_kernel or threading.get_ident() == ENFORCER.cell_thread
