"""GraphQL over HTTP. A request writes unless all of its operations are seen to read."""

import hashlib
import re
from contextlib import suppress
from typing import Any

from graphql import GraphQLError, OperationType, parse
from graphql.language import ExecutableDefinitionNode, OperationDefinitionNode

from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.gateway.interface import Answer
from pysb_kernel.gateway.json_requests import (
    MAX_BATCH,
    check_head,
    check_keys,
    letters,
    read_batch,
    read_json,
)
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.network_protocols import Call

#: For all the documents of one request. Variables do not count.
MAX_DOCUMENT_LENGTH = 500_000

_KEYS = ("query", "operationName", "variables", "extensions")
#: Each names a document that the server has stored, and that the gateway cannot see.
_STORED = ("id", "documentId", "doc_id", "queryId", "operationId", "hash", "sha256Hash")
_URL_FIELDS = {*map(letters, (*_KEYS, *_STORED)), "mutation", "operations", "persistedquery"}
# Some servers end a comment or a line at these, and would find operations that we do not.
_UNCLEAR = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x85\u2028\u2029\ufffd\ud800-\udfff]")


def read(request: HttpRequest, body: bytes) -> list[Call]:
    if request.method == "GET" and not body:
        batch = [_from_url(request)]
    else:
        check_head(request, _URL_FIELDS)
        batch = read_batch(request, body)
    if sum(len(str(entry.get("query"))) for entry in batch) > MAX_DOCUMENT_LENGTH:
        raise BadMessage(f"its GraphQL is longer than {MAX_DOCUMENT_LENGTH:,} characters")
    return [Call("graphql", writes=_may_write(entry)) for entry in batch]


def _from_url(request: HttpRequest) -> dict[str, Any]:
    ours = {(name, value) for name, value in request.query if name in (*_KEYS, *_STORED)}
    others = tuple(field for field in request.query if field not in ours)
    check_head(request._replace(query=others), _URL_FIELDS)
    entry: dict[str, Any] = dict(ours)
    if len(entry) < len(ours):
        raise BadMessage("its URL has a field twice, and servers differ on which counts")
    if entry.get("extensions"):
        entry["extensions"] = read_json(entry["extensions"].encode())
    return entry


def _may_write(entry: dict[str, Any]) -> bool:
    check_keys(entry, (*_KEYS, *_STORED))
    text, extensions = entry.get("query"), entry.get("extensions") or {}
    if not isinstance(extensions, dict):
        raise BadMessage("its extensions are not an object")
    stored = {key: value for key, value in extensions.items() if letters(key) in _URL_FIELDS}
    stored |= {key: entry[key] for key in _STORED if entry.get(key) is not None}
    if stored and not text:
        return True
    if not isinstance(text, str):
        raise BadMessage("it has no query")
    operations = _operations(text)
    if entry.get("operationName") not in (
        None,
        "",
        *(op.name and op.name.value for op in operations),
    ):
        raise BadMessage("its operationName is not that of one of its operations")
    # Apollo's clients store a document under its own hash, and a server may run what has that.
    own = {"version": 1, "sha256Hash": hashlib.sha256(text.encode()).hexdigest()}
    if stored not in ({}, {"persistedQuery": own}):
        return True
    # Servers differ on where a block string starts and ends, and some do not know it.
    # graphql-ruby reads a comment on past a carriage return.
    if re.search('"""|\r(?!\n)', text) and "mutation" in text:
        return True
    return any(each.operation is OperationType.MUTATION for each in operations)


def _operations(text: str) -> list[OperationDefinitionNode]:
    if _UNCLEAR.search(text):
        raise BadMessage("its query has a character that servers read in different ways")
    try:
        definitions = parse(text, no_location=True).definitions
    except GraphQLError as error:
        raise BadMessage(f"its query is not valid ({error.message[:200].rstrip('.')})") from None
    except RecursionError:
        raise BadMessage("its query is nested too deeply") from None
    operations = [each for each in definitions if isinstance(each, OperationDefinitionNode)]
    if not operations or not all(
        isinstance(each, ExecutableDefinitionNode) for each in definitions
    ):
        raise BadMessage("its query has no operation, or defines types")
    return operations


def refuse(request: HttpRequest, body: bytes, words: str) -> Answer:
    error = {"errors": [{"message": words, "extensions": {"code": "FORBIDDEN"}}]}
    with suppress(BadMessage):
        if isinstance(batch := read_json(body), list):
            return Answer(200, [error] * min(len(batch), MAX_BATCH) or error)
    return Answer(200, error)
