"""The Model Context Protocol over HTTP. Each tool is a call."""

import base64
from typing import Any

from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.gateway.interface import Answer
from pysb_kernel.gateway.json_requests import (
    check_head,
    check_keys,
    header,
    letters,
    read_batch,
    read_json,
)
from pysb_kernel.gateway.protocols import jsonrpc
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.network_protocols import Call

#: The methods of the specification that run no tool. Any other needs a rule for JSON-RPC.
_WITHOUT_TOOL = """
initialize ping server/discover completion/complete logging/setLevel subscriptions/listen
tools/list prompts/list prompts/get
resources/list resources/templates/list resources/read resources/subscribe resources/unsubscribe
tasks/list tasks/get tasks/result tasks/update tasks/cancel
notifications/initialized notifications/cancelled notifications/progress
notifications/roots/list_changed notifications/tasks/status
"""
_METHODS = frozenset(_WITHOUT_TOOL.split())


def read(request: HttpRequest, body: bytes) -> list[Call]:
    check_head(request, jsonrpc.URL_FIELDS)
    listens = request.method == "GET" and "text/event-stream" in (header(request, "accept") or "")
    leaves = request.method == "DELETE" and header(request, "mcp-session-id")
    if (listens or leaves) and not body:
        return [_call_in(request, {"result": None})]
    return [_call_in(request, message) for message in read_batch(request, body)]


def _call_in(request: HttpRequest, message: dict[str, Any]) -> Call:
    # A front end may route by these two headers, and never read the body.
    if header(request, "mcp-method") not in (None, message.get("method")):
        raise BadMessage("its Mcp-Method header differs from its body")
    if "result" in message or "error" in message:  # The answer to a question of the server's.
        check_keys(message, ("jsonrpc", "id", "result", "error"))
        return Call("mcp")
    method = jsonrpc.method_of(message)
    if method != "tools/call":
        return Call("mcp") if method in _METHODS else Call("jsonrpc", method)
    params = message.get("params")
    if not isinstance(params, dict) or [k for k in params if letters(k) == "name"] != ["name"]:
        raise BadMessage("its params do not name exactly one tool")
    tool = jsonrpc.checked_name(params["name"], "tool")
    encoded = f"=?base64?{base64.b64encode(tool.encode()).decode()}?="
    if header(request, "mcp-name") not in (None, tool, encoded):
        raise BadMessage("its Mcp-Name header differs from its body")
    return Call("mcp", tool)


def refuse(request: HttpRequest, body: bytes, words: str) -> Answer:
    answer = jsonrpc.refuse(request, body, words)
    # A client of the older transport ignores the reply, and waits on its event stream.
    has_stream = any(letters(name) == "sessionid" for name, _ in request.query)
    if not has_stream or header(request, "mcp-method") or header(request, "mcp-name"):
        return answer  # Those headers would go on, and still name the refused call.
    if isinstance(answer.content, dict) and answer.content["id"] is not None:
        stand_in = {"jsonrpc": "2.0", "id": answer.content["id"], "method": "pysb-kernel/refused"}
        match read_json(body):
            case {"params": {"_meta": meta}}:  # It has the version, which is checked first.
                stand_in["params"] = {"_meta": meta}
        return answer._replace(stand_in=stand_in)
    return answer
