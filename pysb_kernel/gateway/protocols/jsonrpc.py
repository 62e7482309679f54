"""JSON-RPC 1.0 and 2.0 in HTTP POST. Each method is a call."""

from typing import Any

from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.gateway.interface import Answer
from pysb_kernel.gateway.json_requests import (
    MAX_BATCH,
    check_head,
    check_keys,
    read_batch,
    read_json,
)
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.network_protocols import Call

KEYS = ("jsonrpc", "id", "method", "params")
URL_FIELDS = ("jsonrpc", "method", "params", "request", "payload")
MAX_NAME_LENGTH = 256
#: In the range that the specification leaves to servers.
REFUSED = -32050


def read(request: HttpRequest, body: bytes) -> list[Call]:
    check_head(request, URL_FIELDS)
    return [Call("jsonrpc", method_of(message)) for message in read_batch(request, body)]


def method_of(message: dict[str, Any]) -> str:
    check_keys(message, KEYS)
    return checked_name(message.get("method"), "method")


def checked_name(name: object, kind: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
        raise BadMessage(f"its {kind} is no name of at most {MAX_NAME_LENGTH} printable characters")
    return name


def refuse(request: HttpRequest, body: bytes, words: str) -> Answer:
    """Each call that has an id gets the error. Many clients read it only under status 200."""
    try:
        content = read_json(body)
    except BadMessage:
        content = None
    batch = content[:MAX_BATCH] if isinstance(content, list) else [content]
    ids = [each.get("id") for each in batch if isinstance(each, dict)]
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": REFUSED, "message": words}}
    errors = [error | {"id": each} for each in ids if type(each) in (int, str)]
    if not errors:
        return Answer(403, error)
    return Answer(200, errors if isinstance(content, list) else errors[0])
