"""The process that stands between the host and the guest. To the host it is the broker.

It owns QEMU, serves the guest's files, checks all that the guest says, and kills the guest if it
stops answering or when the host has gone.
"""

import asyncio
import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pysb_kernel.broker.folders import PrivateFolders, cache_root
from pysb_kernel.broker.journal import note_end
from pysb_kernel.broker.journal.recorder import Recorder, Surroundings
from pysb_kernel.broker.rules import Rules
from pysb_kernel.broker.usage import SharedUsage
from pysb_kernel.broker.waiting import ECHO_SECONDS
from pysb_kernel.vm import protocol
from pysb_kernel.vm.packets import Packets
from pysb_kernel.vm.supervisor import claims, preparation
from pysb_kernel.vm.supervisor.guest import Guest, GuestEnded
from pysb_kernel.vm.supervisor.questions import Questions
from pysb_kernel.vm.supervisor.view import Places, View
from pysb_kernel.wire.file_state import WORK_FOLDER
from pysb_kernel.wire.frames import Frame, FrameError, Message
from pysb_kernel.wire.link import Link
from pysb_providers.errors import ProviderError
from pysb_providers.floor import plan_floor
from pysb_providers.links import real_path
from pysb_providers.linux import libc
from pysb_providers.qemu.hardware import choose_hardware
from pysb_providers.qemu.machine import Machine

START_SECONDS = 120

#: Under root, a granted file opens whoever owns it, as for the broker: DAC_OVERRIDE and FOWNER.
_CAPABILITIES = (1, 3)
_GUEST_FOLDER = protocol.GUEST_SCRATCH + r"/[\w/-]{1,100}"


class _BadSnapshot(ProviderError):
    pass


class Supervisor:
    _guest: Guest
    _packets: Packets

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._fds = settings, settings["fds"]
        self._loop = asyncio.get_running_loop()
        self._life = asyncio.create_task(self._live())
        control = socket.socket(fileno=self._fds["control"])
        self._link = Link(control, self._loop, self._obey, lambda fault: self._stop())
        self._link.resume()
        self._loop.add_reader(self._fds["host"], self._stop)
        self._door = socket.socket(fileno=self._fds["door"])
        self._board = SharedUsage(self._fds["board"])
        self._folders: dict[str, str] = {}
        self._questions = Questions(self._link.send)
        closed = (cache_root() + "/", PrivateFolders(settings["scratch"]).family)
        floor = plan_floor(environ=settings["search_paths"])
        folder, cache, packages = (settings[key] for key in ("folder", "cache", "packages"))
        self._places = Places(floor, folder, cache, closed, packages)
        self._interrupted_at = 0.0
        self._recorder: Recorder | None = None
        self._loop.add_signal_handler(signal.SIGINT, self._interrupt)

    async def run(self) -> None:
        with suppress(asyncio.CancelledError):
            await self._life

    def _stop(self) -> None:
        self._loop.remove_reader(self._fds["host"])
        self._life.cancel()

    async def _live(self) -> None:
        try:
            await self._start()
            reason = await asyncio.shield(self._guest.ended)
            print(f"pysb-kernel: the virtual machine ended: {reason}", file=sys.stderr)
        except (ProviderError, OSError) as error:
            self._reply(0, {"error": _explained(error)})
        finally:
            if hasattr(self, "_guest"):
                self._guest.end()

    # Starting

    async def _start(self) -> None:
        try:
            await self._restore()
        except _BadSnapshot:
            self._say("The snapshot could not be restored, so it is made again.")
            await self._restore()
        os.umask(0)
        settings, streams = self._settings, self._guest.streams
        streams.join(protocol.STDOUT, self._fds["stdout"], reads=False)
        streams.join(protocol.STDERR, self._fds["stderr"], reads=False)
        streams.join(protocol.CHANNEL, self._fds["channel"], after=protocol.PRINTED, paused=True)
        streams.catch_up = self._link.poll
        operation, keys = "adopt", ["rules"]
        if tuple(settings["argv"]) != protocol.WARM_COMMAND:
            self._view.broker_pid = None
            operation, keys = "replace", [*keys, "folder", "argv", "environ"]
        self._guest.ask(
            operation, {key: settings[key] for key in keys}, START_SECONDS, self._started
        )

    def _started(self, outcome: Message) -> None:
        if outcome.get("value") and self._folders:
            self._reply(0, {"value": {"pid": outcome["value"], **self._folders}})
        else:
            self._reply(0, {"error": outcome.get("error", "The virtual machine named no worker.")})
            self._stop()

    async def _restore(self) -> None:
        settings, folder = self._settings, Path(cache_root(), "qemu")
        recipes = [
            preparation.Recipe.of(
                hardware, self._places.floor, settings["environ"], settings["search_paths"]
            )
            for hardware in choose_hardware(settings["options"], os.environ)
        ]
        recipe, snapshot = await preparation.obtain(recipes, folder, self._say)
        self._view = View(self._places, Rules(settings["rules"]), self._questions.show_own)
        self._view.shows_all = not settings["private"]
        try:
            with snapshot.state:
                service = preparation.restore_files(snapshot.notes, self._view)
                machine = Machine(recipe.hardware, snapshot.state, resume=True)
            self._guest = Guest(machine, service, self._hear)
            await self._guest.refresh(START_SECONDS)
        except (GuestEnded, OSError) as error:
            recipe.slot(folder).discard()
            raise _BadSnapshot(f"Provider qemu could not restore its machine: {error}") from None

    def _say(self, step: str) -> None:
        with suppress(OSError):
            os.write(self._fds["progress"], step.encode())

    # From the host

    def _obey(self, frame: Frame) -> None:
        request = frame.message
        operation, arguments = request["op"], request["arguments"]
        match operation:
            case "set_rules":
                self._view.set_rules(Rules(arguments["rules"]))
            case "update_view":
                self._view.shows_all = arguments["whole"] or not self._settings["private"]
                if home := arguments["user"].get("home"):
                    self._view.home = real_path(home)
            case "signal" if arguments["signum"] == signal.SIGINT:
                self._interrupt()
                return
            case "begin_cell":
                self._interrupted_at = 0.0
                self._view.begin_cell()
                self._guest.correct_clock()
            case "decide" if not self._questions.decide(self._view, **arguments):
                return
            case "cut_files":
                self._cut_files(request["number"], **arguments)
                return
            case "files_moved":
                created = self._view.created | set(arguments["gained"])
                self._view.created = created - set(arguments["lost"])
                if self._recorder:
                    self._recorder.follow_files(arguments["paths"])
            case "open_channel":
                _, (descriptor,), _, _ = socket.recv_fds(self._door, 1, 1)
                self._guest.streams.join(arguments["stream"], descriptor, after=protocol.PRINTED)
        if "number" in request:
            # A claim waits for the worker, and its caller has a deadline for that.
            seconds = None if operation == "claim" else self._settings["patience"]
            self._guest.ask(operation, arguments, seconds, partial(self._reply, request["number"]))
        else:
            self._guest.tell(operation, arguments)

    def _cut_files(self, number: int, source: str, **next_step: Any) -> None:
        """The journal is kept here, where the files are, so the guest has no say in it."""
        settings = self._settings
        if not self._recorder:
            work = f"{settings['cache']}/{WORK_FOLDER}" if settings["private"] else None
            touched = partial(self._link.send, {"event": "files"})
            self._recorder = Recorder(
                source,
                Surroundings(
                    self._view, self._loop.call_later, list, settings["scratch"], work, touched
                ),
            )
        cut = partial(
            self._recorder.cut, lambda value: self._reply(number, {"value": value}), **next_step
        )
        if self._recorder.may_hold_files:
            self._guest.ask("flush_files", {}, settings["patience"], lambda outcome: cut())
        else:
            cut()

    def _interrupt(self) -> None:
        """VS Code interrupts both the host and the supervisor. The cell must hear of it once."""
        if self._folders and self._loop.time() > self._interrupted_at + ECHO_SECONDS:
            self._interrupted_at = self._loop.time()
            self._guest.tell("signal", {"signum": int(signal.SIGINT), "pid": None})

    def _reply(self, number: int, outcome: Message) -> None:
        self._link.send({"event": "reply", "number": number, **outcome})

    # From the guest

    def _hear(self, frame: Frame) -> None:
        message = frame.message
        match message.get("event"):
            case None if "packet" in message and self._folders:
                self._packets.receive(frame)
            case "folders" if not self._folders:
                self._begin_serving(message)
            case "refusal":
                self._questions.show_claimed(self._view, message)
            case "withdrawn":
                self._questions.withdraw(claims.number(message, "hold"))
            case "usage":
                cell, peak = claims.number(message, "cell"), claims.number(message, "peak")
                self._board.publish(cell, claims.seconds(message, "cpu"), peak)
            case "breach":
                key = claims.text(message, "key", "|".join(claims.LIMIT_KEYS))
                self._link.send(
                    {"event": "breach", "key": key, "detail": claims.sentence(message, "detail")}
                )
            case "exit":
                pid, status = claims.number(message, "pid"), claims.number(message, "status", -64)
                self._link.send({"event": "exit", "pid": pid, "status": status})
            case _:
                raise FrameError("it sent a message of an unknown kind")

    def _begin_serving(self, message: Message) -> None:
        self._folders = {key: claims.text(message, key, _GUEST_FOLDER) for key in ("home", "tmp")}
        line = socket.socket(fileno=self._fds["network"])
        self._packets = Packets(line, self._guest.streams, in_guest=False)
        self._guest.streams.resume(protocol.CHANNEL)


def _explained(error: Exception) -> str:
    if isinstance(error, OSError):
        return (
            f"Provider qemu cannot start: {error}. It needs a folder that it can write, with 1 GB "
            f"free, at {cache_root()}; XDG_CACHE_HOME names another."
        )
    return str(error)


async def _run(settings: dict[str, Any]) -> None:
    await Supervisor(settings).run()


def main(settings_fd: int) -> None:
    with open(settings_fd, "rb") as file:
        settings = json.load(file)
    libc.use_only_capabilities(_CAPABILITIES)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        asyncio.run(_run(settings))
    finally:
        note_end(settings["scratch"])
        PrivateFolders(settings["scratch"]).remove()


if __name__ == "__main__":
    main(int(sys.argv[1]))
