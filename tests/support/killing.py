"""Kills one of a kernel's own processes while it works, and checks what is left."""

import queue
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.support.kernels import PATIENCE, alive, wait_until

#: Each as often as it is to be chosen.
ROLES = (*("host", "broker", "gateway") * 3, "reaper", "worker", "worker", "copy", "launcher")


def family_of(host, below=None):
    """The host and its descendants, each with its role; or only some children and theirs."""
    roles, found = {host: "host"}, [*(below or ())]
    for top in [host] if below is None else below:
        with suppress(psutil.NoSuchProcess):
            found += top.children(recursive=True)
    for process in found:
        with suppress(psutil.Error):
            roles[process] = _role_of(process, host)
    return roles


def _role_of(process, host):
    words = " ".join(process.cmdline())
    if "pysb_kernel.gateway" in words:
        return "gateway"
    if "pysb_kernel.reaper" in words:
        return "reaper" if process.ppid() == host.pid else "broker"
    if process.name() in ("bwrap", "unshare", "cat"):
        return "launcher"
    if "pysb_kernel.worker" not in words:
        return "other"
    return "copy" if process.status() == psutil.STATUS_STOPPED else "worker"


class HostKilled(Exception):
    """No reply can come."""


class Killer:
    """It serves one kernel after another, and counts its kills by role."""

    def __init__(self, chooser):
        self.chooser, self.counts = chooser, Counter()
        self._seen = set()

    def watch(self, kernel):
        """From now on, a wait for a message ends when the host does."""
        self._host = host = kernel.process

        def watched(receive):
            def get(timeout):
                deadline = time.monotonic() + timeout
                while time.monotonic() < deadline:
                    with suppress(queue.Empty):
                        return receive(timeout=0.1)
                    if not alive([host]):
                        raise HostKilled
                raise AssertionError(f"No reply came. Kills so far: {self.counts}")

            return get

        def reply_to(msg_id):
            """A death answers a cell and a subshell at once, in either order."""
            while msg_id not in replies:
                reply = kernel.client.get_shell_msg(timeout=PATIENCE)
                replies[reply["parent_header"]["msg_id"]] = reply
            return replies.pop(msg_id)

        kernel.reply_to, replies = reply_to, {}
        for name in ("get_shell_msg", "get_iopub_msg", "get_control_msg"):
            setattr(kernel.client, name, watched(getattr(kernel.client, name)))

    def during(self, action, seconds):
        """Kill a process within that time of the action's start. Return whether the host lives."""
        delay, order = self.chooser.random() * seconds, self.chooser.sample(ROLES, len(ROLES))
        place, is_over = self.chooser.random(), threading.Event()
        # Listing takes longer than a short action does.
        early = family_of(self._host) if delay < 0.05 else None

        def kill():
            if is_over.wait(delay):
                self.counts["just after the action"] += 1
            self._kill(early or family_of(self._host), order, place)

        (thread := threading.Thread(target=kill)).start()
        try:
            with suppress(HostKilled):
                action()
        finally:
            is_over.set()
            thread.join()
        wait_until(lambda: not alive([self._victim]), "the killed process to end")
        wait_until(lambda: not self.strays(), "the processes that have lost their host to end")
        return bool(alive([self._host]))

    def _kill(self, family, order, place):
        role = next(role for role in order if role in family.values())
        fitting = [process for process in family if family[process] == role]
        self._victim = fitting[int(place * len(fitting))]
        self._seen.update(family)
        self.counts[role] += 1
        self.last = role
        with suppress(psutil.NoSuchProcess):
            if role == "host":  # So that it starts nothing which the list would lack.
                self._host.suspend()
                self._seen.update(self._host.children(recursive=True))
            self._victim.kill()

    def strays(self):
        """Those that it has seen, which still run and belong to no host."""
        self._seen = set(alive(self._seen))
        with suppress(psutil.NoSuchProcess):
            if alive([self._host]):
                self._seen.update(own := {self._host, *self._host.children(recursive=True)})
                return self._seen - own
        return self._seen
