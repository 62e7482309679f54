"""What the language layer refused, as the worker tells it to the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["import", "api", "language", "budget"]


@dataclass(frozen=True)
class Violation:
    """One refusal. `rule` is None where a `DENY:` entry or a sealed name stands in the way.

    kind      action  target             rule
    import    import  module             python-import=<its top-level package>
    api       call    function           python-api=ALLOW:<target>
    language  use     node or dunder     eval-syntax=<target>, eval-magic=<target>
    language  call    name or %magic     eval-call=<target>
    language  access  attribute          eval-attribute=<target>
    language  import  module             eval-import=<target>
    language  read    variable           eval-namespace=adaptive
    budget    exceed  key                <target>=<number>
    """

    kind: Kind
    action: str
    target: str
    rule: str | None
    line: int | None = None
    detail: str = ""


Report = Callable[[Sequence[Violation]], bool]
"""Tells the host. True means that a person, or learning, allowed them all."""
