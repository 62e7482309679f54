"""One live TCP connection, served by a thread of its own so that it can stall no other."""

import select
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from pysb_kernel.gateway import interface
from pysb_kernel.gateway.certificates import Certificates
from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.opening import Opening
from pysb_kernel.gateway.relay import Lanes, relay, reset_on_close, set_tcp_option
from pysb_kernel.gateway.secrets import Secrets
from pysb_kernel.gateway.tls_hello import MAX_HELLO_BYTES, BadHello, HelloReader
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.network_protocols import Call
from pysb_kernel.policy.network_routes import ConnectionPolicy
from pysb_kernel.wire.frames import Message

_HANDSHAKE_SECONDS = 120.0


class Connection:
    """`say` tells the host. The host has both sockets too, and cuts them when it must."""

    def __init__(
        self,
        policy: ConnectionPolicy,
        is_local: bool,
        secrets: Secrets,
        certificates: Certificates,
        say: Callable[[Message], object],
    ) -> None:
        self._set_up_for, self._certificates, self._say = policy, certificates, say
        self.inspector = Inspector(policy, is_local, secrets, self._report)
        #: The words of each denial, or None if it was allowed after all.
        self.verdicts: SimpleQueue[str | None] = SimpleQueue()
        #: Takes a new policy, in another thread, and says whether that gives what is under way.
        self.follow: Callable[[ConnectionPolicy], bool] = self.inspector.follow
        self._sockets: list[socket.socket] = []

    def start(self, client: socket.socket, server: socket.socket) -> None:
        self._sockets = [client, server]
        try:
            threading.Thread(target=self._run, daemon=True).start()
        except RuntimeError:  # The worker may have used up the user's share of threads.
            reset_on_close(client)
            self._close()

    def _run(self) -> None:
        try:
            self._serve()
        except OSError:
            pass
        except Exception as error:  # Its words may quote a secret.
            self.inspector.refuse(
                f"The gateway has failed on this connection ({type(error).__name__})."
            )
            reset_on_close(self.client)
        finally:
            self._close()

    def _close(self) -> None:
        for each in self._sockets:
            each.close()
        self._say({"op": "ended"})

    def _serve(self) -> None:
        for each in self._sockets:
            each.setblocking(True)
            set_tcp_option(each, socket.TCP_NODELAY, 1)
            # The client's own probes end here, and a closed socket is silent until probed.
            set_tcp_option(each, socket.TCP_KEEPIDLE, 60)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # This hop is loopback, where pacing as by BBR only costs time. Any user may choose Reno.
        set_tcp_option(self.client, socket.TCP_CONGESTION, b"reno")
        if name := self._set_up_for.served_as:
            protocol: interface.Served = interface.loaded(name)
            protocol.serve(self)
            return
        lanes = Lanes()
        if self._set_up_for.names is not None:
            lanes.outbound = Opening(lanes, self.inspector)
        self.relay(lanes)

    @property
    def client(self) -> socket.socket:
        return self._sockets[0]

    @property
    def server(self) -> socket.socket:
        return self._sockets[1]

    def relay(self, lanes: Lanes) -> None:
        relay(self.client, self.server, lanes)

    def secure_server(self, alpn: str, name: str | None = None, *, verify: bool = True) -> None:
        """Start TLS with the server and verify it, or raise RequestRefused."""
        context = self._certificates.facing_server(alpn, verify)
        try:
            self._handshake(1, context, name or self._set_up_for.destination.host)
        except ssl.SSLCertVerificationError as error:
            raise self.inspector.refuse(
                f"The host cannot verify its certificate: {error.verify_message.rstrip('.')}. "
                "For a private authority, set SSL_CERT_FILE where the kernel starts."
            ) from None
        self.inspector.confidential |= verify

    def secure_client(self, alpn: str) -> None:
        """Start TLS with the client, in the server's name."""
        assert self._set_up_for.names is not None
        self._handshake(0, self._certificates.facing_client(self._set_up_for.names, alpn), None)

    def peek_server_name(self) -> str | None:
        """Read the hello but leave it queued, for `ssl` to read again."""
        hello, client = HelloReader(), self._sockets[0]
        while True:
            known = len(hello.received)
            client.recv(known + 1, socket.MSG_PEEK | socket.MSG_WAITALL)
            fresh = client.recv(MAX_HELLO_BYTES, socket.MSG_PEEK)[known:]
            try:
                if not fresh:
                    raise BadHello("it is cut short")
                if hello.feed(fresh):
                    self.inspector.check_name(hello.server_name, "TLS server name")
                    return hello.server_name
            except BadHello as error:
                raise self.inspector.refuse(f"Its TLS hello is not valid: {error}.") from None

    def _handshake(self, index: int, context: ssl.SSLContext, name: str | None) -> None:
        secured = self._sockets[index] = context.wrap_socket(
            self._sockets[index],
            server_side=name is None,
            server_hostname=name and name.removesuffix("."),
            do_handshake_on_connect=False,
            suppress_ragged_eofs=False,
        )
        secured.settimeout(_HANDSHAKE_SECONDS)
        secured.do_handshake()

    def _report(
        self, detail: str, host: str, request: HttpRequest | None, calls: Sequence[Call]
    ) -> RequestRefused | None:
        asked = {"host": host, "request": request, "calls": calls}
        self._say({"op": "objection", "detail": detail, **asked})
        words = self.verdicts.get()
        if words is not None:
            return RequestRefused(words)
        poller = select.poll()
        poller.register(self.server, select.POLLRDHUP)
        self.inspector.server_has_left = bool(poller.poll(0))
        return None
