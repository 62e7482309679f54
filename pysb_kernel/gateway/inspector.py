"""Holds what is said on one connection to its terms: the server's name, and each request."""

import re
from collections.abc import Callable
from urllib.parse import parse_qsl

import h11

from pysb_kernel.gateway.http_messages import Headers
from pysb_kernel.gateway.terms import Route, Terms
from pysb_kernel.gateway.vault import Vault
from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network_decisions import Objection, judge_request
from pysb_kernel.policy.network_http import Request, normal_path

_AUTHORITY = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::[0-9]*)?")
_ABSOLUTE = re.compile(r"https?://([^/?#]*)(.*)", re.IGNORECASE)
_COMPRESSION = (b"accept-encoding", b"sec-websocket-extensions")


class Refused(Exception):
    """The denial has been shown. The text is its message."""


#: Shows a denial, and blocks meanwhile. Returns None if it was allowed after all.
Report = Callable[[Objection], Refused | None]


class Inspector:
    def __init__(self, route: Route, terms: Terms, vault: Vault, report: Report) -> None:
        #: Replaced when the profile changes.
        self.terms = terms
        #: Whether the way to the server is fit for a secret.
        self.confidential = route.address is not None and route.address.is_loopback
        self._destination = route.destination
        self._vault = vault
        self._report = report
        self._had_secrets = False

    def refuse(self, detail: str) -> Refused:
        """Show a denial that no rule can lift."""
        objection = Objection("connect", str(self._destination), None, detail)
        return self._report(objection) or Refused(detail)

    def check_name(self, claimed: str | None, where: str) -> None:
        names = self.terms.names
        if claimed is not None and names is not None and hosts.parse_host(claimed) not in names:
            raise self.refuse(f"Its {where} is {claimed[:253]!r}, which is another host.")

    def masked(self) -> tuple[bytes, ...]:
        """What must not be in the reply to the request that was just passed."""
        return self._vault.spellings if self._had_secrets else ()

    def pass_request(self, request: h11.Request, host: bytes | None) -> tuple[bytes, Headers]:
        """Return the target and the headers that the server gets, or raise Refused."""
        terms, target = self.terms, request.target
        if request.method.upper() == b"CONNECT":
            raise self.refuse("It asks for a tunnel, which would lead to another host.")
        if host is not None:
            self._check_authority(host.decode("latin-1"), "Host header")
        local = target.decode("latin-1")
        if absolute := _ABSOLUTE.fullmatch(local):
            self._check_authority(absolute[1], "URL")
            local = "/" + absolute[2].removeprefix("/")
        elif not local.startswith("/") and local != "*":
            raise self.refuse("The target of a request is neither a path nor a URL.")
        if terms.judges_requests:
            target = self._judge(terms, request, local)
        headers = request.headers.raw_items()
        self._had_secrets |= bool(terms.secrets) and self.confidential
        return target, self._with_secrets(terms, headers) if self._had_secrets else headers

    def _check_authority(self, authority: str, where: str) -> None:
        match = _AUTHORITY.fullmatch(authority)
        self.check_name((match[1] or match[2] or "") if match else authority, where)

    def _judge(self, terms: Terms, request: h11.Request, target: str) -> bytes:
        """Return the normal form that was judged: the server must get no other."""
        path, mark, query = target.partition("?")
        try:
            path = normal_path(path)
        except ValueError as error:
            raise self.refuse(f"A request cannot be checked: {error}.") from None
        raw = request.headers.raw_items()
        fields = tuple([(name.decode().lower(), value.decode("latin-1")) for name, value in raw])
        pairs = parse_qsl(query, keep_blank_values=True) if query else []
        if ";" in query:  # Some servers split there too, so both readings must pass.
            pairs += parse_qsl(query.replace(";", "&"), keep_blank_values=True)
        if "#" in query:
            raise self.refuse("A request cannot be checked: its query has a fragment.")
        normal = Request(request.method.decode(), path, fields, tuple(pairs))
        for destination, rules in terms.admitted_by:
            objection = judge_request(rules, destination, normal)
            if objection and (refused := self._report(objection)):
                raise refused
        return (path + mark + query).encode("latin-1")

    def _with_secrets(self, terms: Terms, headers: Headers) -> Headers:
        swapped = [
            (name, self._vault.swap(value, terms.secrets))
            for name, value in headers
            if name.lower() not in _COMPRESSION
        ]
        # A compressed reply could not be searched for the secret.
        return [*swapped, (b"Accept-Encoding", b"identity")]
