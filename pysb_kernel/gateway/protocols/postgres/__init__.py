"""PostgreSQL's protocol, version 3: the gateway logs in, and holds a session to `read-only`.

`login` gets as far as the first prompt, `read_only` stands between client and server from there,
`statements` says whether SQL only reads, and `messages` knows the bytes.
"""

import sys

from pysb_kernel.gateway.connection import Connection
from pysb_kernel.gateway.inspector import RequestRefused
from pysb_kernel.gateway.protocols.postgres import messages
from pysb_kernel.gateway.protocols.postgres.login import Login
from pysb_kernel.gateway.protocols.postgres.read_only import WRITE, ReadOnlySession
from pysb_kernel.gateway.relay import Lanes
from pysb_kernel.policy.network_routes import ConnectionPolicy


def serve(connection: Connection) -> None:
    # A parse tree is read by recursion, and a long UNION is a deep tree.
    sys.setrecursionlimit(10_000)
    inspector, login, lanes = connection.inspector, Login(connection), Lanes()
    session = None

    def follow(policy: ConnectionPolicy) -> bool:
        could_write = inspector.allows(WRITE)
        inspector.follow(policy)
        if not login.is_given():
            return False
        if inspector.allows(WRITE):
            return True
        return session.can_narrow(could_write) if session else login.read_only is not False

    connection.follow = follow
    try:
        if not login.run():
            return
        if login.read_only:
            session = ReadOnlySession(lanes, inspector, connection.server, login.settings)
    except RequestRefused as refused:
        connection.client.sendall(messages.error("FATAL", messages.NOT_PERMITTED, str(refused)))
    except messages.BadMessage as fault:
        connection.client.sendall(messages.farewell(inspector.refuse(fault.detail)))
    else:
        connection.client.sendall(messages.pack(b"Z", b"I"))
        connection.relay(lanes)
