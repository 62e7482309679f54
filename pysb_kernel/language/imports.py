"""python-import, and eval-import for modules that are named only at run time."""

import builtins
import functools
import importlib
import importlib.util
import opcode
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from pysb_kernel.language import origins
from pysb_kernel.language.enforcer import ENFORCER
from pysb_kernel.language.gates import Function, Patches
from pysb_kernel.language.origins import Author
from pysb_kernel.language.permissions import is_nameable
from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language.rules import name_set

_IMPORT_NAME = opcode.opmap["IMPORT_NAME"]
_LOADERS = frozenset(
    {"importlib", "importlib._bootstrap", "_frozen_importlib", "importlib.util"}
    | {"pkgutil", "runpy", "pydoc", "IPython.core.extensions"}
    | {"IPython.core.interactiveshell", "IPython.core.magics.extension", "IPython.core.magic"}
    | {"IPython.core.magics.execution"}
)
"""Modules that stand between a cell and the import of a module that the cell names."""
_BY_NAME = {
    ("importlib", "import_module"),
    ("importlib._bootstrap", "__import__"),
    ("_frozen_importlib", "__import__"),
}


def install(patches: Patches) -> None:
    import runpy

    patches.gate(builtins, "__import__", _route_statement, "builtins:__import__")
    # Below `import_module`, so that references to it from earlier cells are covered.
    bootstrap = sys.modules["_frozen_importlib"]
    patches.gate(bootstrap, "_gcd_import", _route_by_name, "_frozen_importlib:_gcd_import")
    patches.gate(runpy, "_get_module_details", _route_by_caller, "runpy:_get_module_details")
    patches.gate(
        importlib.util, "module_from_spec", _route_by_caller, "importlib.util:module_from_spec"
    )


def _judge(module: str, members: Iterable[str] = ()) -> Violation | None:
    rules = ENFORCER.rules.imports
    if rules is None or module == "__future__":
        return None
    names = name_set("python-import", rules)
    wanted = [f"{module}.{member}" for member in members]
    denied = next((name for name in (module, *wanted) if name in names.deny), None)
    if denied is not None:
        detail = "python-import has a DENY: entry for it"
        return Violation("import", "import", denied[:200], None, None, detail)
    if module in names or (wanted and all(name in names for name in wanted)):
        return None
    rule = f"python-import={module.partition('.')[0]}" if is_nameable(module) else None
    return Violation("import", "import", module[:200], rule)


def check(module: Any, members: Iterable[str] = (), *, in_sublanguage: bool) -> None:
    if not isinstance(module, str) or not module:
        return  # The import will say what is wrong.
    module = str.__str__(module)
    permissions = ENFORCER.permissions
    if in_sublanguage and permissions is not None:
        ENFORCER.demand(permissions.module(module), ImportError)
    ENFORCER.demand(_judge(module, members), ImportError)


def _author(caller: FrameType | None, agents: frozenset[str] = frozenset()) -> Author | None:
    """Who makes the call, if the guards judge that author."""
    if ENFORCER.exemption.active:
        return None
    author = origins.author(caller, ENFORCER.variables.namespace, agents)
    return author if author in origins.USERS else None


def _route_statement(real: Function, caller: FrameType | None) -> Function:
    if caller is not None and origins.is_guard(caller.f_code):
        return real
    author = _author(caller, frozenset({"pydoc"}) if _is_in(caller, "safeimport") else frozenset())
    return real if author is None else functools.partial(_import, real, caller, author)


def _is_in(caller: FrameType | None, function: str) -> bool:
    return caller is not None and caller.f_code.co_name == function


def _import(
    real: Function,
    caller: FrameType | None,
    author: Author,
    /,
    name: Any,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    is_statement = caller is not None and caller.f_code.co_code[caller.f_lasti] == _IMPORT_NAME
    if not is_statement and _is_for_native_code(caller, globals, locals, fromlist):
        real(name, globals, locals, fromlist, level)
        return None  # Native code takes the module from sys.modules; an imitation gets nothing.
    members = [member for member in fromlist or () if isinstance(member, str)]
    in_sublanguage = author is Author.CELL and not is_statement
    check(_absolute(name, _package(globals), level), members, in_sublanguage=in_sublanguage)
    return real(name, globals, locals, fromlist, level)


# `warnings` looks past frames from such a file, so a module's deprecation warning is still put on
# the line that imports it.
_import.__code__ = _import.__code__.replace(co_filename=f"{__file__} (importlib._bootstrap)")


def _is_for_native_code(caller: FrameType | None, globals: Any, locals: Any, fromlist: Any) -> bool:
    """Native code imports in its Python caller's name, as `datetime.strptime` does."""
    if caller is None or "__import__" in caller.f_code.co_names:
        return False
    return globals is locals is caller.f_globals and fromlist in ([], ())


def _package(globals: Any) -> Any:
    if not isinstance(globals, dict):
        return None
    if globals.get("__package__") is not None:
        return globals["__package__"]
    if globals.get("__spec__") is not None:
        return globals["__spec__"].parent
    name = str(globals.get("__name__", ""))
    return name if "__path__" in globals else name.rpartition(".")[0]


def _absolute(name: Any, package: Any, level: int) -> Any:
    if not level or not isinstance(name, str):
        return name
    try:
        return importlib.util.resolve_name("." * level + name, package)
    except (ImportError, AttributeError):
        return None


def _route_by_name(real: Function, caller: FrameType | None) -> Function:
    if caller is None or (origins.module_of(caller), caller.f_code.co_name) not in _BY_NAME:
        return real  # The machinery, at work on an import that is already judged.
    outer = caller.f_back
    if outer is not None and origins.module_of(outer) == "IPython.core.completerlib":
        author = Author.CELL
    elif outer is not None and origins.module_of(outer) == "IPython.core.magic":
        return real  # IPython loads its own magics lazily.
    elif (judged := _author(caller, _LOADERS)) is None:
        return real
    else:
        author = judged

    def import_module(name: Any, package: Any = None, level: int = 0) -> Any:
        check(_absolute(name, package, level), in_sublanguage=author is Author.CELL)
        return real(name, package, level)

    return import_module


def _route_by_caller(real: Function, caller: FrameType | None) -> Function:
    author = _author(caller, _LOADERS)
    if author is None:
        return real

    def load(*args: Any, **kwargs: Any) -> Any:
        for subject in (*args, *kwargs.values())[:1]:
            check(getattr(subject, "name", subject), in_sublanguage=author is Author.CELL)
        return real(*args, **kwargs)

    return load
