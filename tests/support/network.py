"""Servers for the network tests and benchmarks. Each listens on an address of this machine."""

import gzip
import json
import os
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any

import trustme

from pysb_kernel import Session

SECRET = "sk-real-7f3a/9c+e1d2b4a6f8e0c1d3"
_BLOCK = bytes(range(256)) * 4096


def open_session(
    folder: Path,
    profiles: dict[str, Any],
    environ: dict[str, str] | None = None,
    default: str = "closed",
    **options: Any,
) -> Session:
    """A session with these profiles, and `closed`, which has no net rule."""
    config = folder / "profiles.yaml"
    listed = {name: {"extends": "notebook", **keys} for name, keys in profiles.items()}
    listed["closed"] = {"extends": "notebook"}
    config.write_text(json.dumps({"version": 1, "default": default, "profiles": listed}))
    work = folder / "work"
    work.mkdir(exist_ok=True)
    # With the user's proxy, a test's requests would leave this machine.
    host = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    host["HOME"] = str(folder / "home")  # The user's settings for pip or git would add notices.
    return Session(config, cwd=work, environ=host | (environ or {}), **options)


def value_of(session: Session, code: str, profile: str | None = None) -> Any:
    """Run code that must succeed with no denial."""
    result = session.run(code, profile=profile)
    assert result.ok, f"{result.error}\n{result.stderr}\n{result.denials}"
    assert not result.denials, result.denials
    return result.value


def rules_offered(result: Any) -> list[tuple[str, str | None]]:
    return [(denial.target, denial.rule) for denial in result.denials if denial.kind == "net"]


class Authority:
    """A certificate authority that only a test's host trusts."""

    def __init__(self, folder: Path) -> None:
        self._ca = trustme.CA()
        self.path = folder / "test-ca.pem"
        self._ca.cert_pem.write_to_path(self.path)

    def context(self, *names: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._ca.issue_cert(*names or ("localhost", "127.0.0.1", "::1")).configure_cert(context)
        return context


@dataclass
class Site:
    port: int
    #: Method, target and headers of each request that arrived.
    requests: list[tuple[str, str, dict[str, str]]] = field(default_factory=list)
    #: One entry for each connection that arrived.
    callers: list[object] = field(default_factory=list)
    #: A streamed reply sends its last event only when this is set, as `/release` does.
    released: threading.Event = field(default_factory=threading.Event)


@contextmanager
def tcp_server(
    serve: Callable[[socket.socket, Site], object],
    host: str = "127.0.0.1",
    tls: ssl.SSLContext | None = None,
    port: int = 0,
) -> Iterator[Site]:
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        daemon_threads = allow_reuse_address = True
        request_queue_size = 256

        def finish_request(self, request: Any, client_address: Any) -> None:
            site.callers.append(client_address)
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(OSError):
                stream = tls.wrap_socket(request, server_side=True) if tls else request.dup()
                with stream:
                    serve(stream, site)

    with Server((host, port), socketserver.BaseRequestHandler) as server:
        site = Site(server.server_address[1])
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()


def echo(stream: socket.socket, site: Site) -> None:
    while data := stream.recv(65536):
        stream.sendall(data)


def web(folder: Path | None = None) -> Callable[[socket.socket, Site], object]:
    """Serve the routes of `_Web`, and other paths from a folder."""
    return lambda stream, site: _Web(stream, ("", 0), site, directory=str(folder or "/nonexistent"))


class _Web(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def log_message(self, *_: object) -> None:
        pass

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def answer(self) -> None:
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        body = b"".join(self._body())
        route, _, query = self.path.partition("?")
        if route == "/bytes":
            self._head(int(query))
            for start in range(0, int(query), len(_BLOCK)):
                self.wfile.write(memoryview(_BLOCK)[: int(query) - start])
        elif route == "/v1/chat/completions":
            self._stream()
        elif route == "/reflect":
            text = json.dumps(dict(self.headers)).encode()
            packed = query == "gzip" or "gzip" in self.headers.get("Accept-Encoding", "")
            extra = {"Content-Encoding": "gzip"} if packed else {}
            extra["X-Seen"] = self.headers.get("Authorization", "")
            self._reply(gzip.compress(text) if packed else text, extra)
        elif route == "/release":
            self.server.released.set()
            self._reply(b"")
        elif route.startswith(("/files/", "/simple/")):
            super().do_GET()
        else:
            self._reply(body or b"hello")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def _body(self) -> Iterator[bytes]:
        if self.headers.get("Transfer-Encoding") != "chunked":
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline() or b"0", 16):
            yield self.rfile.read(size + 2)[:-2]
        self.rfile.readline()

    def _head(self, length: int | None, extra: dict[str, str] | None = None) -> None:
        self.send_response(200)
        framing = {"Transfer-Encoding": "chunked"} if length is None else {"Content-Length": length}
        for name, value in (framing | (extra or {})).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _reply(self, body: bytes, extra: dict[str, str] | None = None) -> None:
        self._head(len(body), extra)
        if self.command != "HEAD":
            self.wfile.write(body)

    def _stream(self) -> None:
        self.server.released.clear()
        self._head(None, {"Content-Type": "text/event-stream"})
        for word in ("hel", "lo"):
            choice = {"index": 0, "delta": {"content": word}}
            event = f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            self.wfile.flush()
            if not self.server.released.wait(30):
                raise OSError("the first event did not reach the client")
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


@contextmanager
def websocket_server(tls: ssl.SSLContext | None) -> Iterator[int]:
    """Echo each message; answer "who" with the Authorization header, in two fragments."""
    from websockets.sync.server import serve

    def handle(connection: Any) -> None:
        for message in connection:
            seen = connection.request.headers.get("Authorization", "")
            connection.send([seen[:15], seen[15:]] if message == "who" else message)

    with serve(handle, "127.0.0.1", 0, ssl=tls, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]


def client_hello(name: str | None) -> bytes:
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(incoming, outgoing, server_hostname=name).do_handshake()
    return outgoing.read()
