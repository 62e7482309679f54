"""Admits a source under the rules in force, or refuses it with one report."""

import ast
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from pysb_kernel.language import marks, report, scopes
from pysb_kernel.language.checker import Checker, MagicCall, is_read
from pysb_kernel.language.enforcer import ENFORCER
from pysb_kernel.language.report import Finding
from pysb_kernel.language.violation import Violation

_WORDS_WORTH_PARSING = 100_000
_WORDS_PER_NODE = 4
# Strings and comments are skipped. Every branch matches whatever follows, so this is linear.
_TOKEN = re.compile(
    r"""\#.*|(?P<quotes>'{3}|"{3})(?:(?!(?P=quotes))(?:\\[\s\S]|[\s\S]))*+(?P=quotes)?"""
    r"""|(?P<quote>['"])(?:(?!(?P=quote))(?:\\[\s\S]|.))*+(?P=quote)?|(?P<word>\w+|[,;(\[{])"""
)

Nested = Callable[[MagicCall], tuple[ast.AST, int] | None]
"""Gives the code that a magic will run, and how many lines below the magic it starts."""


def check_length(source: str, filename: str) -> None:
    """Refuse a source far past eval-max-nodes before it takes seconds to parse."""
    limit = ENFORCER.rules.max_nodes
    if limit is None or len(source) <= (most := max(_WORDS_PER_NODE * limit, _WORDS_WORTH_PARSING)):
        return
    words = (token for token in _TOKEN.finditer(source) if token.lastgroup == "word")
    if next(itertools.islice(words, most, None), None):
        detail = f"the source has over {most:_} tokens, and the limit is {limit:_} nodes"
        raise _too_big("eval-max-nodes", detail, filename)


def parse(parser: Callable[[], ast.AST], source: str, filename: str) -> ast.AST:
    check_length(source, filename)
    try:
        return parser()
    except (RecursionError, MemoryError):
        if ENFORCER.rules.max_depth is None:
            raise
    raise _too_big("eval-max-depth", "the source nests deeper than Python can parse", filename)


def _too_big(key: str, detail: str, filename: str) -> SyntaxError:
    violation = Violation("budget", "exceed", key, None, None, detail)
    ENFORCER.ask(violation)
    return report.error_for([Finding(violation)], 0, "", filename)


def admit(
    tree: ast.AST,
    source: str,
    filename: str,
    *,
    given: Collection[str] = (),
    nested: Nested = lambda magic: None,
) -> None:
    """Check `tree` and mark it for the rewriter. Raises SyntaxError with the whole report."""
    rules, variables = ENFORCER.rules, ENFORCER.variables
    if rules.max_depth is None and rules.max_nodes is None and rules.namespace != "closed":
        statements = tree.body if isinstance(tree, ast.Module | ast.Interactive) else []
        variables.will_bind((), (s.name for s in statements if isinstance(s, scopes.DEFINITIONS)))
        return  # Budgets that are spent at run time ask nothing of the source.
    visits = scopes.survey(tree)
    module = visits[0].scope
    variables.will_bind(module.bound, ())
    findings = list(_size(visits))
    own = module.defined
    if (permissions := ENFORCER.permissions) is not None:
        checker = Checker(visits, permissions, variables, given)
        findings += checker.findings()
        if findings:
            findings += _inside_magics(visits, nested)
        own = checker.own_names()
    for visit in visits if rules.namespace == "closed" else ():
        _watch_if_hidden(visit)
    if findings:
        _decide(findings, source, filename)
    variables.will_bind((), own)


def _watch_if_hidden(visit: scopes.Visit) -> None:
    node = visit.node
    if not isinstance(node, ast.Name) or not is_read(visit) or marks.watch_of(node):
        return
    if node.id == "get_ipython" and ENFORCER.permissions is not None:
        return  # Part of a magic, or else judged as a call.
    is_global = visit.scope.owner_of(node.id).kind in ("module", "class")
    if is_global and ENFORCER.variables.is_hidden(node.id):
        marks.watch(node, marks.VARIABLE)


def _size(visits: list[scopes.Visit]) -> Iterator[Finding]:
    rules = ENFORCER.rules
    deepest = max(visits, key=lambda visit: visit.depth)
    if rules.max_depth is not None and deepest.depth > rules.max_depth:
        detail = f"the source nests {deepest.depth} deep, and the limit is {rules.max_depth}"
        yield Finding.at(deepest.anchor, _over("eval-max-depth", deepest.depth, detail))
    if rules.max_nodes is not None and len(visits) > rules.max_nodes:
        detail = f"the source has {len(visits):_} nodes, and the limit is {rules.max_nodes:_}"
        first_over = visits[rules.max_nodes].anchor
        yield Finding.at(first_over, _over("eval-max-nodes", len(visits), detail))


def _over(key: str, needed: int, detail: str) -> Violation:
    return Violation("budget", "exceed", key, f"{key}={needed}", None, detail)


def _inside_magics(visits: list[scopes.Visit], nested: Nested) -> Iterator[Finding]:
    """A magic's code is checked when it runs. Reporting it now as well saves a round."""
    permissions = ENFORCER.permissions
    for visit in visits:
        magic = MagicCall.of(visit.node)
        if permissions and magic and (code := nested(magic)):
            tree, offset = code
            checker = Checker(
                scopes.survey(tree), permissions, ENFORCER.variables, visits[0].scope.bound
            )
            for finding in checker.findings():
                yield Finding(finding.violation, visit.anchor.lineno + offset + finding.line - 1)


def _decide(findings: list[Finding], source: str, filename: str) -> None:
    shown, omitted = report.select(findings)
    # The lines of a string mean nothing in the cell: its denials get the line that runs it.
    in_cell = filename == ENFORCER.cell_file
    violations = [replace(f.violation, line=f.line if in_cell else None) for f in shown]
    all_asked = {f.violation for f in findings} == {f.violation for f in shown}
    if not (ENFORCER.ask(*violations) and all_asked):
        raise report.error_for(shown, omitted, source, filename)
    ENFORCER.excuse(violations)
