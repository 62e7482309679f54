"""Holds what is said on one connection to its policy: the server's name, and each request."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from urllib.parse import parse_qsl, unquote

import h11

from pysb_kernel.gateway import bodies
from pysb_kernel.gateway.http_messages import BadMessage, Headers, Outgoing, by_name, without
from pysb_kernel.gateway.interface import Answer
from pysb_kernel.gateway.secrets import Secrets, spellings_of
from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network import NetRule, Secret
from pysb_kernel.policy.network_decisions import (
    Destination,
    admitting,
    judge_request,
    refused_calls,
)
from pysb_kernel.policy.network_http import HttpRequest, normal_path
from pysb_kernel.policy.network_protocols import Call
from pysb_kernel.policy.network_routes import ConnectionPolicy

_AUTHORITY = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::[0-9]*)?")
_ABSOLUTE = re.compile(r"https?://([^/?#]*)(.*)", re.IGNORECASE)
_COMPRESSION = (b"accept-encoding", b"sec-websocket-extensions")
# So that the rule on offer stays short enough to read.
_MAX_CALLS_SHOWN = 8


class RequestRefused(Exception):
    """The denial has been shown. The text is its message."""

    #: The reply, if its protocol has a form of its own for errors.
    answer: Answer | None = None


#: Shows a denial with this detail, of any request and calls to that host, and blocks meanwhile.
#: None: allowed after all.
Report = Callable[[str, str, HttpRequest | None, Sequence[Call]], RequestRefused | None]


class Inspector:
    def __init__(
        self, policy: ConnectionPolicy, confidential: bool, secrets: Secrets, report: Report
    ) -> None:
        self.policy = policy
        #: Whether the way to the server is fit for a secret.
        self.confidential = confidential
        #: Such a connection outlasts a profile that has no secret, and may then regain one.
        self.is_intercepted = policy.intercepts
        self._destination = policy.destination
        self.secrets = secrets
        self._report = report
        self._had_secrets = False
        #: Those of each policy so far. Masking another host's would only damage the replies.
        self._to_mask = {each.identity: each for each in policy.secrets}
        #: Whether a secret may have gone in any header, and not only where a signer puts it.
        self.has_swapped = False
        #: Whether the server has closed the connection while a person was asked.
        self.server_has_left = False
        self._unfinished = 0
        self._latest: tuple[h11.Request, ConnectionPolicy, bodies.Readings] | None = None
        # `follow` runs in another thread, and must miss no request that the old policy judges.
        self._lock = threading.Lock()

    def follow(self, policy: ConnectionPolicy) -> bool:
        """Take a new policy. Return whether it gives what is under way, such as a WebSocket."""
        with self._lock:
            self._to_mask = self._to_mask | {each.identity: each for each in policy.secrets}
            self.policy, latest, unfinished = policy, self._latest, self._unfinished
        if not unfinished or latest is None:
            return True
        request, before, readings = latest
        if unfinished > 1:  # Pipelined ones are not kept, since that would take much memory.
            return not (policy.judges_requests or self._had_secrets or before.secrets)
        normal = None
        try:
            if policy.judges_requests or before.judges_requests:
                normal = _normal_form(request)[0]
        except ValueError:
            return False
        for to, rules in policy.admitted_by:
            if (
                normal
                and judge_request(rules, to, normal)
                and not _one_passes(rules, readings, normal)
            ):
                return False
        kept = {each.identity for each in self._secrets_for(policy, normal)}
        lost = [s for s in self._secrets_for(before, normal) if s.identity not in kept]
        if any(secret.sign for secret in lost):
            return False
        return not any(self.secrets.is_in(value, lost) for _, value in request.headers)

    def finish_request(self) -> None:
        """A request and its reply have both gone by."""
        with self._lock:
            self._unfinished -= 1

    def refuse(self, detail: str) -> RequestRefused:
        """Show a denial that no rule can lift."""
        return self._report(detail, self._destination.host, None, ()) or RequestRefused(detail)

    def allows(self, call: Call) -> bool:
        """For a protocol that HTTP does not carry."""
        return not any(refused_calls(rules, [call], None) for _, rules in self.policy.admitted_by)

    def insist(self, calls: Sequence[Call], detail: str = "") -> None:
        """Raise RequestRefused unless the rules allow the calls, or a person does."""
        for destination, rules in self.policy.admitted_by:
            missing = refused_calls(rules, calls, None)
            if missing and (refused := self._report(detail, destination.host, None, missing)):
                raise refused

    def check_name(self, claimed: str | None, where: str) -> None:
        names = self.policy.names
        if claimed is None or names is None:
            return
        # A server may take a name that is not ASCII for another than we would.
        if not claimed.isascii() or hosts.parse_host(claimed) not in names:
            raise self.refuse(f"Its {where} is {claimed[:253]!r}, which is another host.")

    def masked(self) -> tuple[bytes, ...]:
        """What must not be in the reply to the request that was just passed."""
        return self.secrets.spellings(self._to_mask.values()) if self._had_secrets else ()

    def needs_body(self, request: h11.Request, length: int) -> bool:
        """Whether the rules cannot judge it by its head."""
        policy = self.policy
        if not (policy.judges_requests and policy.protocols):
            return False
        try:
            normal = _normal_form(request)[0]
        except ValueError:
            return False
        return any(
            judge_request(rules, to, normal) and bodies.is_to_be_read(rules, normal, length)
            for to, rules in policy.admitted_by
        )

    def pass_request(
        self, request: h11.Request, host: bytes | None, body: bytes | None
    ) -> tuple[bytes, Headers, bytes | None]:
        """Return the target, headers and body that the server gets, or raise RequestRefused."""
        readings: bodies.Readings = {}
        with self._lock:
            policy, target = self.policy, request.target
            self._latest = request, policy, readings
            self._unfinished += 1
        if request.method.upper() == b"CONNECT":
            raise self.refuse("It asks for a tunnel, which would lead to another host.")
        if host is not None:
            self._check_authority(host.decode("latin-1"), "Host header")
        local = target.decode("latin-1")
        if absolute := _ABSOLUTE.fullmatch(local):
            self._check_authority(absolute[1], "URL")
        elif not local.startswith("/") and local != "*":
            raise self.refuse("The target of a request is neither a path nor a URL.")
        normal = stand_in = None
        if policy.judges_requests:
            try:
                normal, target = _normal_form(request)
            except ValueError as error:
                raise self.refuse(f"A request cannot be checked: {error}.") from None
            for to, rules in policy.admitted_by:
                if judge_request(rules, to, normal):
                    stand_in = self._judge_body(to, rules, normal, body, readings) or stand_in
        headers, body = request.headers.raw_items(), stand_in or body
        self._had_secrets |= bool(policy.secrets) and self.confidential
        if not self._had_secrets:
            return target, headers, body
        self.has_swapped |= not all(secret.sign for secret in policy.secrets)
        return target, self._with_secrets(self._secrets_for(policy, normal), headers), body

    def may_sign(self) -> bool:
        """The policy may have gained a key since `pass_request` settled what is masked."""
        return self._had_secrets and any(secret.sign for secret in self.policy.secrets)

    def insist_on_signing(
        self, secrets: Sequence[Secret], request: h11.Request, accesses: Sequence[tuple[str, str]]
    ) -> None:
        """Raise unless rules and secrets allow each method and target, with the request's headers.

        A signed path is a name that cannot be normalised, so it must also pass as it is written.
        """
        policy, here = self.policy, self._destination
        if not policy.judges_requests:
            return
        for method, target in accesses:
            path = target.partition("?")[0]
            try:
                normal = _judged_as(method, target, request)[0]
            except ValueError as error:
                raise BadMessage(str(error)) from None
            if {".", ".."} & {segment.strip() for segment in unquote(path).split("/")}:
                raise BadMessage("a key has a . or .. segment, which stores read in different ways")
            written = "/".join(normal_path(f"/{segment}")[1:] for segment in path.split("/"))
            forms = {normal, normal._replace(path=written)}
            what = f"It needs {method} {written[:1024]}"
            for secret in secrets:
                if any(judge_request(admitting(secret.hosts, here), here, f) for f in forms):
                    raise self.refuse(f"{what}, which is not among the hosts of {secret.name}.")
            for to, rules in self.policy.admitted_by:
                if not any(judge_request(rules, to, form) for form in forms):
                    continue
                if len(forms) > 1:
                    raise self.refuse(f"{what}, which no rule allows both with and without //.")
                # The request itself has been judged, and a person may have allowed it once.
                is_judged = (method, target) == accesses[0]
                if not is_judged and (refused := self._report("", to.host, normal, ())):
                    raise refused

    def address_to_proxy(self, request: Outgoing) -> None:
        """A proxy goes where the URL says, so that is never the client's to write."""
        if (authorization := self.policy.proxy) is None:
            return
        path = local_part(request.target.decode("latin-1"))
        # The reply to TRACE would show the proxy's password.
        if not path.startswith("/") or request.original.method.upper() == b"TRACE":
            raise BadMessage("TRACE and OPTIONS * are not sent to a proxy")
        # A proxy may relay the 101 and yet read on, and would take frames for requests.
        if b"upgrade" in by_name(request.headers):
            raise BadMessage("a WebSocket needs a tunnel, which the proxy refuses for this port")
        request.target = f"http://{str(self._destination).removesuffix(':80')}{path}".encode()
        request.headers = without(request.headers, b"proxy-authorization")
        if authorization:
            request.headers.append((b"Proxy-Authorization", authorization.encode()))
            # Its error pages may quote the request.
            request.masked_in_errors += spellings_of(authorization.split()[-1].rstrip("="))

    def _check_authority(self, authority: str, where: str) -> None:
        match = _AUTHORITY.fullmatch(authority)
        self.check_name((match[1] or match[2] or "") if match else authority, where)

    def _judge_body(
        self,
        to: Destination,
        rules: Sequence[NetRule],
        request: HttpRequest,
        body: bytes | None,
        readings: bodies.Readings,
    ) -> bytes | None:
        """For a request that no rule allows by its head alone. Returns any body to send instead."""
        expected = bodies.spoken_at(rules, request.path)
        names = expected or bodies.spoken_at(rules, None)
        found, problem = ({}, "") if body is None else bodies.read(names, request, body)
        readings |= found
        if _one_passes(rules, found, request):
            return None
        name = next(iter([*found, *expected]), None)
        if name is None:
            warning = f"{problem} The rule below would not judge its body.".lstrip() * bool(names)
            if refused := self._report(warning, to.host, request, ()):
                raise refused
            return None
        if found:
            refused = self._ask_about(refused_calls(rules, found[name], request), to, request)
        else:  # A rule that let it pass would let everything pass, so none is offered.
            refused = self.refuse(problem or "The profile changed while a request was read.")
        if refused is None:
            return None
        answer = bodies.answer(name, request, body or b"", str(refused))
        if answer.stand_in and found and not refused_calls(rules, [Call(name)], request):
            return json.dumps(answer.stand_in).encode()
        refused.answer = answer if found else answer._replace(status=400)
        raise refused

    def _ask_about(
        self, calls: Sequence[Call], to: Destination, request: HttpRequest
    ) -> RequestRefused | None:
        detail = "It has a mutation, or a stored query that could be one."
        for protocol in dict.fromkeys(call.protocol for call in calls):
            own = [call for call in calls if call.protocol == protocol]
            for start in range(0, len(own), _MAX_CALLS_SHOWN):
                shown = own[start : start + _MAX_CALLS_SHOWN]
                writes = any(call.writes for call in shown)
                if refused := self._report(detail * writes, to.host, request, shown):
                    return refused
        return None

    def _secrets_for(
        self, policy: ConnectionPolicy, request: HttpRequest | None
    ) -> Sequence[Secret]:
        """A secret's hosts may have HTTP conditions of their own."""
        if request is None:
            return policy.secrets
        to = self._destination
        return [s for s in policy.secrets if not judge_request(admitting(s.hosts, to), to, request)]

    def _with_secrets(self, secrets: Sequence[Secret], headers: Headers) -> Headers:
        swapped = [
            (name, self.secrets.swap(value, secrets))
            for name, value in headers
            if name.lower() not in _COMPRESSION
        ]
        # A compressed reply could not be searched for the secret.
        return [*swapped, (b"Accept-Encoding", b"identity")]


def _one_passes(rules: Sequence[NetRule], readings: bodies.Readings, request: HttpRequest) -> bool:
    return any(not refused_calls(rules, calls, request) for calls in list(readings.values()))


def local_part(target: str) -> str:
    absolute = _ABSOLUTE.fullmatch(target)
    return "/" + absolute[2].removeprefix("/") if absolute else target


def _normal_form(request: h11.Request) -> tuple[HttpRequest, bytes]:
    """Return what is judged, and its target: the server must get no other. Raises ValueError."""
    target = local_part(request.target.decode("latin-1"))
    return _judged_as(request.method.decode(), target, request)


def _judged_as(method: str, target: str, request: h11.Request) -> tuple[HttpRequest, bytes]:
    path, mark, query = target.partition("?")
    path = normal_path(path)
    if "#" in query:
        raise ValueError("its query has a fragment")
    raw = request.headers.raw_items()
    fields = tuple([(name.decode().lower(), value.decode("latin-1")) for name, value in raw])
    pairs = parse_qsl(query, keep_blank_values=True) if query else []
    if ";" in query:  # Some servers split there too, so both readings must pass.
        # A name that only they would see keeps its mark, and so meets no rule that asks for it.
        names = {"_method", *dict(pairs)}
        split = parse_qsl(query.replace(";", "&"), keep_blank_values=True)
        pairs += [(name if name in names else f";{name}", value) for name, value in split]
    normal = HttpRequest(method, path, fields, tuple(pairs))
    return normal, (path + mark + query).encode("latin-1")
