"""Says whether SQL only reads, by PostgreSQL's own parser.

The server's read-only transaction stops writes to tables, wherever they hide. This stops the rest:
statements and functions that such a transaction permits, and all that would switch it off.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from pglast.parser import ParseError, parse_sql_json

from pysb_kernel.gateway.bodies import parsing

Node = dict[str, Any]

#: As JSON. In memory a tree takes ten times that.
MAX_TREE_LENGTH = 32 * 2**20
# Such a statement does not wait for the long ones, which are parsed one at a time.
_SHORT_BYTES = 4096

#: What a session starts with. The second makes the server read a backslash as the parser does.
PINNED = {"default_transaction_read_only": "on", "standard_conforming_strings": "on"}

_READING = frozenset(
    f"{name}Stmt"
    for name in """Select Explain Copy Lock Transaction VariableSet VariableShow Discard
    ConstraintsSet Prepare Execute Deallocate DeclareCursor Fetch ClosePortal Listen
    Unlisten""".split()  # noqa: SIM905
)
# Those of PostgreSQL and the extensions that come with it.
_ACTING_FUNCTION = re.compile(
    r"""
    nextval | setval | pg_notify | pg_nextoid | set_config
    # Large objects
    | lo_(creat|create|import|export|unlink|put|from_bytea|truncate|truncate64) | lowrite
    # These run SQL that is given as text.
    | query_to_xml\w* | ts_stat | ts_rewrite | crosstab[234]? | connectby | xpath_table | dblink\w*
    # The server and its files
    | pg_(cancel|terminate)_backend | pg_reload_conf | pg_rotate_logfile\w* | pg_logfile_rotate
    | pg_log_(backend_memory_contexts|standby_snapshot) | pg_file_(write|rename|unlink|sync)
    | pg_import_system_collations | pg_extension_config_dump | pg_stop_making_pinned_objects
    | binary_upgrade_\w+ | autoprewarm_\w+ | pg_buffercache_(evict|mark)\w*
    # Backup and replication
    | pg_promote | pg_switch_wal | pg_wal_replay_(pause|resume) | pg_create_restore_point
    | pg_backup_(start|stop) | pg_(start|stop)_backup | pg_\w+_replication_slots?
    | pg_replication_slot_advance | pg_replication_origin_(create|drop|advance|\w+_(re)?set(up)?)
    | pg_logical_slot_get_\w+ | pg_logical_emit_message
    # Statistics and repairs
    | pg_stat_\w*reset\w* | pg_(restore|clear)_\w+_stats | pg_truncate_visibility_map
    | brin_(de)?summarize_\w+ | gin_clean_pending_list | heap_force_(kill|freeze)
    """,
    re.VERBOSE,
)
_ON = re.compile("on|true|yes|1")
# In the others a byte of a character can be a backslash, or two characters can become one.
_PLAIN_ENCODING = re.compile(
    r"utf-?8|unicode|sql_ascii|latin\d+|iso.?8859.?\d+|win(125\d|8..)|koi8."
)
_HARMLESS_VALUES = {
    "transaction_read_only": _ON,
    **dict.fromkeys(PINNED, _ON),
    "client_encoding": _PLAIN_ENCODING,
}
# pg_dump takes the name of this value's setting from a query. No setting above can have it.
_PG_DUMP_VALUE = "view, foreign-table"


class NotSql(ValueError):
    """The parser's own words."""


def why_not_reading(sql: bytes) -> str | None:
    """What the statements do besides reading, to follow "It"; None if nothing."""
    with parsing if len(sql) > _SHORT_BYTES else nullcontext():
        return _first_objection(sql)


def _first_objection(sql: bytes) -> str | None:
    try:
        # To the lexer all bytes over 127 are letters, so which characters they spell is no matter.
        text = parse_sql_json(sql.decode("latin-1"))
        if len(text) > MAX_TREE_LENGTH:
            return "has too many parts to be checked"
        tree = json.loads(text)
    except ParseError as error:
        raise NotSql(error.args[0].encode("latin-1", "replace").decode(errors="replace")) from None
    except RecursionError:
        return "is nested too deeply to be checked"
    except ValueError:
        return "has a text that cannot be checked"
    return next(filter(None, (_objection(key, node) for key, node in _fields(tree))), None)


def why_not_checkable(settings: Mapping[str, str]) -> str | None:
    """Whether a server with these settings could read SQL otherwise than the parser."""
    for name in ("client_encoding", "server_encoding", "standard_conforming_strings"):
        value = settings.get(name, "unknown")
        if not _HARMLESS_VALUES.get(name, _PLAIN_ENCODING).fullmatch(value.lower()):
            return f"cannot be checked while {name} is {value[:40]}"
    return None


def _fields(tree: Node) -> Iterator[tuple[str, Any]]:
    waiting: list[Any] = [tree]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            yield from value.items()
            waiting += value.values()


def _objection(key: str, node: Any) -> str | None:
    match key:
        case "intoClause":
            return "makes a table"
        case "lockingClause":
            return "locks rows"
        case "LockStmt" if node.get("mode") != 1:
            return "takes a stronger lock than ACCESS SHARE"
        case "CopyStmt" if node.get("is_from") or node.get("is_program") or "filename" in node:
            return "copies elsewhere than TO STDOUT"
        case "TransactionStmt" if "PREPARE" in node["kind"]:
            return "is part of a two-phase commit"
        case "DefElem" if node.get("defname") == "transaction_read_only":
            return _objection_to_setting(node["defname"], _constant(node.get("arg", {})))
        case "VariableSetStmt":
            name, values = _folded(node.get("name", "")), node.get("args", [])
            if not values and name != "transaction_read_only":
                return None  # The others go back to what the session started with.
            return _objection_to_setting(name, _constant(values[0]) if values else None)
        case "FuncCall":
            return _objection_to_call(_names(node["funcname"])[-1], node.get("args", []))
        case "ColumnRef" | "A_Indirection":
            # `value.name` is another way to write `name(value)`.
            names = _names(node.get("indirection") or node.get("fields", [])[1:])
            return next(filter(None, (_objection_to_call(name, []) for name in names)), None)
        case _ if key[0].isupper() and key.endswith("Stmt") and key not in _READING:
            return (
                "runs code that may write"
                if key in ("DoStmt", "CallStmt")
                else "does not only read"
            )
    return None


def _objection_to_call(name: str, arguments: list[Node]) -> str | None:
    if name == "set_config" and len(arguments) == 3:
        setting, value = map(_constant, arguments[:2])
        if setting is not None:
            return _objection_to_setting(setting, value)
        return None if value == _PG_DUMP_VALUE else "changes a setting that it does not name"
    return f"calls {name}" if _ACTING_FUNCTION.fullmatch(name) else None


def _objection_to_setting(name: str, value: str | None) -> str | None:
    harmless = _HARMLESS_VALUES.get(name)
    return f"changes {name}" if harmless and not harmless.fullmatch(value or "") else None


def _constant(node: Node) -> str | None:
    match node:
        case {"A_Const": {"sval": {"sval": value}} | {"ival": {"ival": value}}}:
            return _folded(str(value))
    return None


def _names(nodes: list[Node]) -> list[str]:
    return [_folded(node["String"].get("sval", "")) for node in nodes if "String" in node]


def _folded(name: str) -> str:
    """A Turkish server takes İ in a name for i. No other letter turns into ASCII."""
    return re.sub("[^\0-\x7f]+", "i", name).lower()
