"""The supervisor's loop, with socket pairs in the place of a machine."""

import asyncio
import socket
import struct
import time
from contextlib import ExitStack
from types import SimpleNamespace

from pysb_kernel.vm.supervisor.guest import Guest


def test_a_flood_of_slow_file_requests_is_answered_in_turns():
    answered = []

    def answer(request):
        time.sleep(0.02)
        answered.append(request.unique)
        return b"."

    async def scenario():
        machine = SimpleNamespace(**{name: pair[0] for name, pair in ports.items()})
        Guest(machine, SimpleNamespace(answer=answer), print)
        ports["files"][1].sendall(b"".join(struct.pack("<IIQ24x", 40, 1, n) for n in range(20)))
        seen = {0}
        while len(answered) < 20:
            await asyncio.sleep(0)
            seen.add(len(answered))
        return seen

    with ExitStack() as stack:
        ports = {
            name: [stack.enter_context(end) for end in socket.socketpair()]
            for name in ("files", "agent", "clock")
        }
        assert len(asyncio.run(asyncio.wait_for(scenario(), 60))) > 5
    assert answered == list(range(20))
