"""The gateway's main loop, and its line to the host.

The host says:

    start {seed} + certificates    answered by `authority` + its certificate
    client + socket                the worker's side of the connection that follows
    connection {id, ...} + socket  the server's side, the route, the policy and its secrets
    policy {id, ...}               the profile has changed; answered by `followed {id, holds}`
    verdict {id, refusal}          the words of the denial, or null if it was allowed after all

The gateway also says `objection {id, host, detail, request, calls}`, which awaits a verdict,
and `ended {id}`.
"""

import asyncio
import os
import socket
from functools import partial

from pysb_kernel.gateway import interface
from pysb_kernel.gateway.certificates import Certificates
from pysb_kernel.gateway.connection import Connection
from pysb_kernel.gateway.jail import confine
from pysb_kernel.gateway.secrets import Secrets
from pysb_kernel.policy.network_routes import ConnectionPolicy
from pysb_kernel.wire.frames import Frame, Message
from pysb_kernel.wire.link import Link


def main(line: int, host: int, extras: list[str]) -> None:
    """`host` is a pidfd: a forked copy of the host would keep the line open."""
    loop = asyncio.new_event_loop()
    loop.add_reader(host, os._exit, 0)
    Gateway(socket.socket(fileno=line), loop)
    # Its libraries load parts at first use. Root, without capabilities, may not reach those.
    Certificates(os.urandom(31), "").facing_client(frozenset({"localhost"}), "http/1.1")
    interface.load(extras)
    confine()
    os.dup2(0, 2)  # It may be a terminal. Only a failure to start is logged there.
    loop.run_forever()


class Gateway:
    _certificates: Certificates
    _client: socket.socket

    def __init__(self, line: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._secrets = Secrets()
        self._connections: dict[int, Connection] = {}
        self._link = Link(
            line, loop, self._on_frame, lambda fault: os._exit(bool(fault)), takes_descriptors=True
        )
        self._link.resume()

    def _on_frame(self, frame: Frame) -> None:
        message = frame.message
        key: int = message.get("id", 0)
        connection = self._connections.get(key)
        match message["op"]:
            case "start":
                trusted = b"".join(frame.buffers).decode("latin-1")
                self._certificates = Certificates(bytes.fromhex(message["seed"]), trusted)
                self._link.send({"op": "authority"}, [self._certificates.authority])
            case "client":
                self._client = socket.socket(fileno=self._link.take_descriptor())
            case "connection":
                say = partial(self._say_from_thread, key)
                self._connections[key] = Connection(
                    self._policy(message), message["local"], self._secrets, self._certificates, say
                )
                server = socket.socket(fileno=self._link.take_descriptor())
                self._connections[key].start(self._client, server)
            case "policy" if connection:
                holds = connection.follow(self._policy(message))
                self._say(key, {"op": "followed", "holds": holds})
            case "verdict" if connection:
                connection.verdicts.put(message["refusal"])

    def _policy(self, message: Message) -> ConnectionPolicy:
        for secret in message["secrets"]:
            self._secrets.add(*secret)
        return ConnectionPolicy.from_json(message["policy"])

    def _say_from_thread(self, key: int, message: Message) -> None:
        self._loop.call_soon_threadsafe(self._say, key, message)

    def _say(self, key: int, message: Message) -> None:
        if message["op"] == "ended":
            del self._connections[key]
        self._link.send({"id": key, **message})
