"""What a snapshot holds: the variables, some settings, their submodules and the working folder."""

import contextvars
import functools
import operator
import re
import sys
from types import ModuleType
from typing import Any

from pysb_kernel.wire.frames import Buffer, Message
from pysb_kernel.worker import variables, work_folder
from pysb_kernel.worker.snapshot_reader import FILES, MODULES
from pysb_kernel.worker.variables import Call

_SHELLS_OWN = re.compile(r"_|__.*|_i{1,3}|_i?\d+")


def save(shell: Any) -> tuple[Message, list[Buffer]]:
    """Pickle the user's variables together, so that shared objects stay shared."""
    hidden = shell.user_ns_hidden
    chosen = {
        name: value
        for name, value in shell.user_ns.items()
        if not (name in hidden and hidden[name] is value) and not _SHELLS_OWN.fullmatch(name)
    }
    settings = _settings(chosen)
    beside = {MODULES: _submodules(chosen), FILES: work_folder.contents()}
    skipped: dict[str, str] = {}

    def encode_the_rest() -> tuple[Any, list[Buffer]]:
        parts = [{k: v for k, v in part.items() if k not in skipped} for part in (chosen, settings)]
        parts[0] |= beside
        # This unpickles as the variables alone, and makes the settings on the way.
        return variables.encode(Call(operator.getitem, parts, 0), "snapshot")

    try:
        value, buffers = encode_the_rest()
    except Exception:
        skipped = variables.problems(settings, "snapshot") | variables.problems(chosen, "snapshot")
        value, buffers = encode_the_rest()
    names = [name for name in chosen if name not in skipped]
    return {"value": value, "names": names, "skipped": skipped}, buffers


def _submodules(chosen: dict[str, Any]) -> list[str]:
    """After `import xml.etree.ElementTree`, the variable is only `xml`."""
    packages = tuple(f"{one.__name__}." for one in chosen.values() if isinstance(one, ModuleType))
    return [name for name in list(sys.modules) if name.startswith(packages)]


def _settings(chosen: dict[str, Any]) -> dict[str, Call]:
    """Calls that set context variables as they are now. Only some can be found by name."""
    context = contextvars.copy_context()
    settings = {
        name: Call(contextvars.ContextVar.set, variable, context[variable])
        for name, variable in chosen.items()
        if type(variable) is contextvars.ContextVar and variable in context
    }
    if decimal := sys.modules.get("decimal"):
        settings["decimal's context"] = Call(decimal.setcontext, decimal.getcontext())
    if numpy := sys.modules.get("numpy"):
        for name, setter, options in (
            ("numpy's print options", numpy.set_printoptions, numpy.get_printoptions()),
            ("numpy's error handling", numpy.seterr, numpy.geterr()),
        ):
            settings[name] = Call(functools.partial(setter, **options))
    return settings
