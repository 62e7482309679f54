"""HTTP/1, in the clear or in TLS. The messages are taken apart in `http_exchange`."""

import socket
from contextlib import closing

from pysb_kernel.gateway.connection import Connection
from pysb_kernel.gateway.http_exchange import Exchange
from pysb_kernel.gateway.inspector import RequestRefused
from pysb_kernel.gateway.opening import ACCESS_DENIED
from pysb_kernel.gateway.relay import Lanes
from pysb_kernel.gateway.tls_hello import MAX_HELLO_BYTES

_ALPN = "http/1.1"


def serve(connection: Connection) -> None:
    to_proxy = connection.inspector.policy.proxy is not None
    try:
        if not to_proxy and connection.client.recv(1, socket.MSG_PEEK) == b"\x16":
            # On loopback the client's choice among the agreeing names is the one to verify.
            connection.secure_server(_ALPN, connection.peek_server_name())
            connection.secure_client(_ALPN)
    except RequestRefused:
        connection.client.recv(MAX_HELLO_BYTES)
        connection.client.sendall(ACCESS_DENIED)
        return
    lanes = Lanes()
    with closing(Exchange(lanes, connection.inspector).requests):
        connection.relay(lanes)
