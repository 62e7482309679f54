"""Notes for the rewriter. They are kept on the nodes, which IPython regroups before compiling."""

import ast

VARIABLE = "variable"
"""The name may turn out to hold a builtin or a notebook variable that is closed."""
IMPORTED = "imported"
"""The name may turn out to hold a callable from a module."""


def watch(node: ast.Name, reason: str) -> None:
    vars(node)["_watch"] = reason


def watch_of(node: ast.Name) -> str | None:
    return vars(node).get("_watch")


def set_free(node: ast.stmt) -> None:
    """Spend no budget on this loop or function itself: it is not the cell's own code."""
    vars(node)["_free"] = True


def is_free(node: ast.stmt) -> bool:
    return "_free" in vars(node)
