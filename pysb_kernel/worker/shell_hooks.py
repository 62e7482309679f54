"""The places where IPython parses, compiles and looks things up for a cell."""

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

from pysb_kernel.language import dynamic, marks, sources
from pysb_kernel.language.checker import MagicCall
from pysb_kernel.language.enforcer import ENFORCER
from pysb_kernel.language.gates import Patches
from pysb_kernel.language.linking import link
from pysb_kernel.language.rewriter import rewrite

_CODE_MAGICS = ("time", "timeit", "capture", "prun")
_OPTIONS = re.compile(r"^(?:\s*-(?:[nrplsTD]\s*\S+|[a-z]+\b))*\s*")


def install(shell: Any, patches: Patches) -> None:
    def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        patches.replace(owner, name, hooked)

    # On the class, because the shell makes a new compiler for each file of cells that it runs.
    wrap(type(shell.compile), "ast_parse", functools.partial(_parse, shell))
    wrap(type(shell.compile), "__call__", _compile)
    wrap(shell, "transform_cell", _transform)
    wrap(shell, "should_run_async", _awaits)
    wrap(shell, "_ofind", _find)
    wrap(shell.Completer, "_complete", _complete)
    if ENFORCER.rules.sublanguage:
        import IPython.core.completer
        import IPython.core.guarded_eval

        for module in (IPython.core.guarded_eval, IPython.core.completer):
            if hasattr(module, "guarded_eval"):
                wrap(module, "guarded_eval", _evaluate_for_completion)


def _is_governed() -> bool:
    return ENFORCER.rules.governs_source and not ENFORCER.exemption.active


def _transform(original: Callable[[str], str], raw_cell: str) -> str:
    if _is_governed():
        sources.check_length(raw_cell, "<cell>")
    return original(raw_cell)


def _awaits(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    try:
        return original(*args, **kwargs)
    except RecursionError:
        return False  # Parsing it comes next, and reports the depth.


def _parse(
    shell: Any,
    original: Callable[..., ast.AST],
    compiler: Any,
    source: str,
    filename: str = "<unknown>",
    symbol: str = "exec",
) -> ast.AST:
    if ENFORCER.cell_file is None and ENFORCER.cell_thread is not None:
        ENFORCER.cell_file = filename
    if not _is_governed():
        return original(compiler, source, filename, symbol)
    tree = sources.parse(lambda: original(compiler, source, filename, symbol), source, filename)
    sources.admit(tree, source, filename, nested=functools.partial(_code_of, shell))
    return tree


def _code_of(shell: Any, magic: MagicCall) -> tuple[ast.AST, int] | None:
    if magic.name not in _CODE_MAGICS or not magic.arguments:
        return None
    is_cell_magic = magic.method == "run_cell_magic"
    code = magic.arguments[-1] if is_cell_magic else _OPTIONS.sub("", magic.arguments[0])
    try:
        return ast.parse(shell.transform_cell(code)), int(is_cell_magic)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None  # The magic will say so when it runs.


def _compile(
    original: Callable[..., Any],
    compiler: Any,
    source: Any,
    filename: str,
    symbol: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not _is_governed():
        return original(compiler, source, filename, symbol, *args, **kwargs)
    if not isinstance(source, ast.AST):
        source = compiler.ast_parse(dynamic.text_of(source) or source, filename, symbol)
    if filename == "<magic-timeit>":
        _free_timing_loop(source)
    tree = rewrite(source, ENFORCER.rules, compiler.flags)
    return link(original(compiler, tree, filename, symbol, *args, **kwargs))


def _free_timing_loop(module: Any) -> None:
    """%timeit puts the statement in a function and a loop of its own."""
    function = module.body[0]
    marks.set_free(function)
    marks.set_free([node for node in function.body if isinstance(node, ast.For)][-1])


def _find(original: Callable[..., Any], oname: str, namespaces: Any = None) -> Any:
    """Inspection reads attributes, which can run code. What the cell may not name is not found."""
    head, *attributes = re.findall(r"\w+", oname) or [""]
    permissions = ENFORCER.permissions
    is_closed = ENFORCER.variables.is_hidden(head) or (
        permissions is not None
        and any(permissions.attribute(name) for name in attributes if not name.isdigit())
    )
    return original(oname, [] if is_closed else namespaces)


def _complete(original: Any, **request: Any) -> Any:
    completer = original.__self__
    uses_jedi = completer.use_jedi
    # Jedi reads attributes and imports modules by its own means.
    completer.use_jedi = uses_jedi and not ENFORCER.rules.sublanguage
    try:
        with ENFORCER.silence:
            return original(**request)
    finally:
        completer.use_jedi = uses_jedi


def _evaluate_for_completion(original: Callable[..., Any], code: str, context: Any) -> Any:
    if ENFORCER.permissions is not None and code:
        from IPython.core.guarded_eval import GuardRejection

        source = f"()[{code}]" if context.in_subscript else code
        try:
            sources.admit(ast.parse(source), source, "<completion>")
        except SyntaxError as error:
            if error.filename != "<completion>":
                raise
            raise GuardRejection(error.msg) from None
        if context.evaluation in ("unsafe", "dangerous"):
            context = context.replace(evaluation="limited")
    return original(code, context)
