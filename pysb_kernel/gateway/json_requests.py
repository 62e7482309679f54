"""Reads a request that carries JSON, and refuses it if a server could read it otherwise."""

import json
import re
from collections.abc import Collection
from typing import Any, NoReturn

from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.policy.network_http import HttpRequest

MAX_BATCH = 1000

_JSON = re.compile(r'application/json(-rpc)?( *; *charset="?utf-?8"?)?', re.IGNORECASE)


def header(request: HttpRequest, name: str) -> str | None:
    """All its values as one. CGI and WSGI servers take `_` for `-`."""
    values = [value for key, value in request.headers if key.replace("_", "-") == name]
    return ", ".join(values) if values else None


def letters(key: str) -> str:
    """What is left of a key for a server that ignores case, `_`, or what follows `[` or NUL."""
    return re.sub("[^a-z0-9]", "", re.split(r"[\[\0]", key.lstrip("["))[0].casefold())


def check_head(request: HttpRequest, fields: Collection[str]) -> None:
    """`fields` are those that a server may take from the URL, in place of the body's."""
    if request.methods != {request.method}:
        raise BadMessage("it overrides its method")
    if "websocket" in (header(request, "upgrade") or "").lower():
        raise BadMessage("it opens a WebSocket, whose messages are not judged")
    for name, _ in request.query:
        if letters(name) in fields or letters(name) == "json":
            raise BadMessage(f"its URL has the field {name[:40]!r}, which a server may obey")


def read_batch(request: HttpRequest, body: bytes) -> list[dict[str, Any]]:
    """The objects of a POST: one, or a list."""
    if request.method != "POST":
        raise BadMessage("its method is not POST")
    if (header(request, "content-encoding") or "identity").lower() != "identity":
        raise BadMessage("it is compressed")
    # With only a `Content_Type`, Rack would read the body as a form.
    is_named = "content-type" in dict(request.headers)
    if not (is_named and _JSON.fullmatch(header(request, "content-type") or "")):
        raise BadMessage("its Content-Type is not application/json, in UTF-8")
    if "content-type" in (header(request, "connection") or "").lower():
        raise BadMessage("its Connection header would have a proxy drop its Content-Type")
    content = read_json(body)
    batch = content if isinstance(content, list) else [content]
    if not batch or not all(isinstance(each, dict) for each in batch):
        raise BadMessage("it is neither an object nor a list of objects")
    if len(batch) > MAX_BATCH:
        raise BadMessage(f"its batch has more than {MAX_BATCH:,} entries")
    return batch


def read_json(data: bytes) -> Any:
    try:
        return json.loads(data.decode(), object_pairs_hook=_unique, parse_constant=_no_number)
    except BadMessage:
        raise
    except RecursionError:
        raise BadMessage("its JSON is nested too deeply") from None
    except ValueError:
        raise BadMessage("it is not valid JSON in UTF-8") from None


def check_keys(entry: dict[str, Any], known: Collection[str]) -> None:
    """Go takes `Method` for `method`, and another protocol's keys would make it two requests."""
    for key in entry:
        if key not in known:
            raise BadMessage(f"it has the unknown key {key[:40]!r}")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entry := dict(pairs)) < len(pairs):
        raise BadMessage("its JSON has a key twice, and servers differ on which counts")
    return entry


def _no_number(name: str) -> NoReturn:
    raise ValueError(name)
