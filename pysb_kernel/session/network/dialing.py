"""Connects to the addresses that were checked, directly or through the host's proxy."""

import asyncio
import base64
import errno
import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.policy.network_routes import Route
from pysb_kernel.session.network.jupyter_ports import is_local
from pysb_kernel.session.network.resolver import resolve
from pysb_providers.linux.libc import AT_FDCWD
from pysb_providers.linux.mounts import NO_SYMLINKS, open_below

# The head start of each address over the next, as RFC 8305 recommends.
_STAGGER_SECONDS = 0.25
_MAX_REPLY_BYTES = 64 * 1024


class BadProxy(ValueError):
    """The host's proxy variable cannot be used. The text does not quote it."""


class _NoTunnel(ConnectionRefusedError):
    """The proxy answers, but refuses `CONNECT`."""


class Proxy(NamedTuple):
    host: str
    port: int
    authorization: str | None


def proxy_for(destination: Destination, environ: Mapping[str, str]) -> Proxy | None:
    variable = "http_proxy" if destination.port == 80 else "https_proxy"
    url = environ.get(variable, environ.get(variable.upper()))
    if not url or _bypasses(destination, environ.get("no_proxy", environ.get("NO_PROXY", ""))):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = hosts.parse_host(parts.hostname or ""), parts.port or 80
    except ValueError:
        host = None
    if host is None or parts.scheme != "http":
        raise BadProxy(f"The host's {variable.upper()} must have the form http://host:port.")
    if _is_loopback(destination) and not _is_loopback(Destination(host, port)):
        return None  # That would be the loopback of the proxy's machine.
    if parts.username is None:
        return Proxy(host, port, None)
    credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
    return Proxy(host, port, "Basic " + base64.b64encode(credentials).decode())


def local_proxy_ports(environ: Mapping[str, str]) -> list[int]:
    """A cell that listened there would be told the proxy's password, and secrets for loopback."""
    ports, machine = [], socket.gethostname().lower().partition(".")[0]
    for port in (80, 0):  # Port 80 has a proxy of its own.
        with suppress(BadProxy):
            if proxy := proxy_for(Destination("*", port), environ):
                address = Destination(proxy.host, proxy.port).address
                if is_local(address) if address else proxy.host.partition(".")[0] == machine:
                    ports.append(proxy.port)
    return ports


def _is_loopback(destination: Destination) -> bool:
    return destination.address is not None and destination.address.is_loopback


def _bypasses(destination: Destination, no_proxy: str) -> bool:
    address = destination.address
    for entry in no_proxy.lower().replace(",", " ").split():
        pattern = entry.removesuffix(f":{destination.port}").removeprefix("*.").strip(".[]")
        pattern = hosts.parse_host(pattern) or pattern
        if pattern in ("*", destination.host) or destination.host.endswith(f".{pattern}"):
            return True
        if address is not None and hosts.holds(pattern, address):
            return True
    return hosts.is_folder(destination.host)


async def dial(routes: Sequence[Route], proxy: Proxy | None) -> tuple[socket.socket, Route]:
    destination = routes[0].destination
    if hosts.is_folder(destination.host):
        return _connect_in_folder(destination), routes[0]
    direct = {route.address: route for route in routes if route.address is not None}
    # The proxy would resolve the name anew, and what is meant for loopback may be in the clear.
    named_loopback = destination.address is None and any(each.is_loopback for each in direct)
    if proxy and not named_loopback:
        try:
            return await _tunnel(proxy, destination), routes[0]
        except OSError as error:
            if destination.port == 80 and isinstance(error, _NoTunnel):
                # As Squid does by default. The gateway then asks it for each URL.
                return await _reach(proxy), routes[0]._replace(proxy=proxy.authorization or "")
            # A database or SSH client would not have used the proxy, which often refuses them.
            if destination.port in (80, 443) or not direct:
                raise
    server, address = await _first_to_answer(list(direct), destination.port)
    return server, direct[address]


async def _first_to_answer(
    addresses: Sequence[hosts.Address], port: int
) -> tuple[socket.socket, hosts.Address]:
    untried = list(addresses)
    attempts: dict[asyncio.Task[socket.socket], hosts.Address] = {}
    error: BaseException = OSError(errno.EHOSTUNREACH, "there is no address")
    try:
        while untried or attempts:
            if untried:
                address = untried.pop(0)
                attempts[asyncio.create_task(_connect(address, port))] = address
            done, _ = await asyncio.wait(
                attempts,
                timeout=_STAGGER_SECONDS if untried else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            for attempt in done:
                address = attempts.pop(attempt)
                if (failure := attempt.exception()) is None:
                    return attempt.result(), address
                error = failure
        raise error
    finally:
        for attempt in attempts:
            if not attempt.cancel() and attempt.exception() is None:
                attempt.result().close()


async def _connect(address: hosts.Address, port: int) -> socket.socket:
    server = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    try:
        server.setblocking(False)
        await asyncio.get_running_loop().sock_connect(server, (str(address), port))
    except BaseException:
        server.close()
        raise
    return server


async def _reach(proxy: Proxy) -> socket.socket:
    return (await _first_to_answer(await resolve(proxy.host), proxy.port))[0]


def _connect_in_folder(to: Destination) -> socket.socket:
    """It follows no link, which a cell could have aimed at another socket, or at its own."""
    pinned = open_below(AT_FDCWD, f"{to.host}/.s.PGSQL.{to.port}", os.O_PATH, NO_SYMLINKS)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as server:
            server.connect(f"/proc/self/fd/{pinned}")
            return server.dup()
    finally:
        os.close(pinned)


async def _tunnel(proxy: Proxy, destination: Destination) -> socket.socket:
    loop = asyncio.get_running_loop()
    server = await _reach(proxy)
    lines = [f"CONNECT {destination} HTTP/1.1", f"Host: {destination}"]
    if proxy.authorization:
        lines.append(f"Proxy-Authorization: {proxy.authorization}")
    try:
        await loop.sock_sendall(server, "\r\n".join([*lines, "", ""]).encode())
        while (status := await _read_status(server)) // 100 == 1:
            pass
        if status // 100 != 2:
            raise _NoTunnel(errno.ECONNREFUSED, "the proxy refuses the tunnel")
    except BaseException:
        server.close()
        raise
    return server


async def _read_status(server: socket.socket) -> int:
    """Read the head of a reply. Its status is 0 if it is no reply."""
    head = bytearray()
    while not head.endswith((b"\n\r\n", b"\n\n")):
        # Byte by byte, since what follows the reply is the server's.
        byte = await asyncio.get_running_loop().sock_recv(server, 1)
        if not byte or len(head) >= _MAX_REPLY_BYTES:
            return 0
        head += byte
    status = re.match(rb"HTTP/1\.[01] ([0-9]{3})\s", head)
    return int(status[1]) if status else 0
