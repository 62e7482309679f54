"""The broker's process: it puts the parts together, and obeys the host between two calls."""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from pysb_kernel.broker import home_status
from pysb_kernel.broker.access import Access
from pysb_kernel.broker.cgroup import Cgroup
from pysb_kernel.broker.devices import Devices
from pysb_kernel.broker.disk import DiskUsage
from pysb_kernel.broker.execution import Execution
from pysb_kernel.broker.folders import SHARED_MEMORY, PrivateFolders
from pysb_kernel.broker.home import Home
from pysb_kernel.broker.inet import NAME_FILES, Inet
from pysb_kernel.broker.limits import LimitMonitor
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.mediator import Mediator
from pysb_kernel.broker.paths import Paths
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.repeats import Repeats
from pysb_kernel.broker.rules import Rules
from pysb_kernel.broker.usage import SharedUsage
from pysb_kernel.broker.visible_paths import VisiblePaths
from pysb_kernel.broker.waiting import ECHO_SECONDS, Waiting
from pysb_kernel.wire.file_state import WORK_FOLDER
from pysb_kernel.wire.frames import Frame, encode
from pysb_kernel.wire.link import Link
from pysb_providers.errors import ProviderError
from pysb_providers.floor import Floor
from pysb_providers.linux import libc, seccomp
from pysb_providers.linux.notify import Listener
from pysb_providers.provider import Program, Provider

if TYPE_CHECKING:
    from pysb_kernel.broker.journal.recorder import Recorder

#: Under root, a granted file opens whoever owns it: DAC_OVERRIDE and FOWNER. KILL and SYS_PTRACE
#: reach a worker that a provider has given another identity.
_CAPABILITIES = (1, 3, 5, 19)


def serve(
    settings: dict[str, Any], provider: Provider, handoff: _socket.socket, reaper: int
) -> None:
    """Return when the host or the reaper has gone."""
    for fd in settings["lifelines"]:
        os.close(fd)
    control = _socket.socket(fileno=settings["broker_fds"]["control"])
    try:
        listener, worker = _receive_listener(handoff, provider)
        broker = Broker(settings, provider, control, listener, worker)
    except (ProviderError, OSError) as error:
        control.sendall(b"".join(encode({"event": "reply", "number": 0, "error": str(error)})))
        return
    libc.use_only_capabilities(_CAPABILITIES)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    broker.run(reaper)


def _receive_listener(handoff: _socket.socket, provider: Provider) -> tuple[Listener, int]:
    text, extras, _, _ = handoff.recvmsg(4096, 256)
    handoff.close()
    first_ints = {kind: struct.unpack_from("i", data)[0] for _, kind, data in extras}
    if _socket.SCM_RIGHTS not in first_ints:
        reason = provider.explain(text.decode(errors="replace") or "its launcher ended")
        raise ProviderError(f'The provider "{provider.name}" cannot confine the worker: {reason}')
    worker = first_ints[_socket.SCM_CREDENTIALS]
    try:
        os.close(os.open(f"/proc/{worker}/mem", os.O_RDONLY))
    except PermissionError:
        raise ProviderError(
            "The broker may not read the worker's memory, so it cannot see which files are asked "
            "for. Set the sysctl kernel.yama.ptrace_scope to 1 or 0."
        ) from None
    return Listener(first_ints[_socket.SCM_RIGHTS]), worker


class Broker:
    def __init__(
        self,
        settings: dict[str, Any],
        provider: Provider,
        control: _socket.socket,
        listener: Listener,
        worker: int,
    ) -> None:
        self._provider, self._listener, self._worker = provider, listener, worker
        self._loop = loop = Loop()
        if not seccomp.waits_killably():
            from pysb_providers.linux.traced_calls import TracingListener

            self._listener = tracing = TracingListener(listener.fd, loop, self._take_call)
            tracing.on_delay = lambda: self._limits.sample_if_due()
        self._link = Link(control, loop, self._obey, lambda _: loop.stop())
        self._link.resume()
        self._waiting = waiting = Waiting(loop, self._link.send)
        self._processes = processes = Processes(loop, worker, self._report_exit)
        self._board = board = SharedUsage(settings["broker_fds"]["board"])
        folders, floor = PrivateFolders(settings["root"]), Floor(*settings["floor"])
        home, program = Home(folders.home), Program(*settings["program"])
        self._visible = visible = VisiblePaths(loop, provider, worker, home, program.wants_hiding)
        cache_root, in_machine = settings["cache_root"], not provider.has_devices
        access = Access(floor, folders, cache_root, processes, visible, in_machine=in_machine)
        access.rules = Rules(settings["rules"])
        access.devices = Devices(loop, access.rules, has_any=provider.has_devices)
        visible.grant(access.rules.exposed, access.rules.named)
        home.is_open = access.is_exposed
        home.is_writable = lambda path: access.allows("write", path)
        disk_usage = DiskUsage(access.is_private, lambda: board.cell().number)
        for folder in (*floor.private, SHARED_MEMORY):
            disk_usage.watch_volume(folder)
        cgroup = Cgroup.around(worker, os.path.basename(folders.root))
        self._limits = LimitMonitor(
            loop, access, processes, disk_usage, board, cgroup, self._report_breach
        )
        gateway_fd = settings["broker_fds"]["network"]
        inet = Inet(loop, access, waiting, processes, gateway_fd, folders.tmp)
        paths = Paths(processes, home)
        self._made_up = dict(NAME_FILES)
        self._interrupted_at = 0.0
        others = self._limits.handlers() | home_status.handlers(paths, home)
        others |= Execution(loop, paths, access, processes).handlers()
        self._mediator = Mediator(
            paths,
            access,
            processes,
            waiting,
            inet,
            folders.tmp,
            self._made_up,
            disk_usage.follow,
            others,
        )
        self._access, self._disk_usage, self._root = access, disk_usage, folders.root
        self._work_folder = f"{folders.home}/{WORK_FOLDER}" if program.wants_hiding else None
        self._recorder: Recorder | None = None
        self._repeats = repeats = Repeats(paths, access)
        self._mediator.is_repeat = repeats.count
        self._requests: dict[str, Callable[..., object]] = {
            "files_moved": self._files_moved,
            "set_rules": self._set_rules,
            "update_view": self._update_view,
            "decide": waiting.decide,
            "mute": repeats.mute,
            "collect_repeats": repeats.collect,
            "pause": self._limits.pause,
            "resume": self._limits.resume,
            "signal": self._signal,
            "track": processes.track,
            "park": self._then_recheck(processes.park),
            "unpark": self._then_recheck(processes.unpark),
            "discard": self._then_recheck(processes.discard),
            "kill_started": self._then_recheck(self._kill_started),
            "kill_running": self._then_recheck(self._kill_running),
        }

    def run(self, reaper: int) -> None:
        started = {"value": self._worker, "provider": self._provider.name}
        self._link.send({"event": "reply", "number": 0, **started})
        self._loop.add_reader(libc.signalfd(_signal.SIGINT), self._note_interrupt)
        self._loop.add_reader(reaper, self._loop.stop)
        self._loop.add_reader_until_hang_up(self._listener.fd, self._take_call)
        self._loop.run()

    def _take_call(self) -> None:
        if call := self._repeats.take(self._listener):
            self._mediator.handle(call)

    def _obey(self, frame: Frame) -> None:
        request = frame.message
        if request["op"] == "cut_files":  # Its reply may have to wait for copies.
            self._cut_files(partial(self._reply, request["number"]), **request["arguments"])
            return
        try:
            outcome = {"value": self._requests[request["op"]](**request["arguments"])}
        except (ProviderError, OSError) as error:
            outcome = {"error": str(error)}
        if "number" in request:
            self._link.send({"event": "reply", "number": request["number"], **outcome})

    def _reply(self, number: int, value: object) -> None:
        self._link.send({"event": "reply", "number": number, "value": value})

    def _cut_files(self, then: Callable[[object], None], source: str, **next_step: Any) -> None:
        if not self._recorder:
            from pysb_kernel.broker.journal.recorder import Recorder, Surroundings

            surroundings = Surroundings(
                self._access,
                self._loop.call_later,
                self._processes.everyone,
                self._root,
                self._work_folder,
                on_touch=lambda: self._link.send({"event": "files"}),
                on_writable=self._disk_usage.watch_file,
            )
            self._recorder = Recorder(source, surroundings)
        self._recorder.cut(then, **next_step)

    def _files_moved(self, paths: list[list[Any]], gained: list[str], lost: list[str]) -> None:
        self._access.created = (self._access.created | set(gained)) - set(lost)
        if self._recorder:
            self._recorder.follow_files(paths)

    def _set_rules(self, rules: dict[str, Any], revoke: bool) -> None:
        self._mediator.set_rules(rules, revoke)
        self._limits.changed()

    def _update_view(self, whole: bool, user: dict[str, str]) -> None:
        self._visible.update(whole, user.get("home", ""))
        for name in user.keys() & {"passwd", "group"}:
            # The worker asks no directory service, so it is given the user's own entries.
            with suppress(OSError), open(f"/etc/{name}", "rb") as file:
                known, entry = file.read(), os.fsencode(user[name])
                if b"\n" + entry.partition(b":")[0] + b":" not in b"\n" + known:
                    self._made_up[f"/etc/{name}"] = entry + b"\n" + known

    def _note_interrupt(self) -> None:
        """Whoever interrupts the broker has interrupted the worker too, as VS Code does."""
        _signal.sigtimedwait([_signal.SIGINT], 0)
        self._interrupted_at = time.monotonic()
        self._waiting.withdraw_interrupted()

    def _signal(self, signum: int, pid: int | None) -> None:
        if signum == _signal.SIGINT and _signal.SIGINT in _signal.sigpending():
            self._note_interrupt()
        # A second interrupt would hit the cell as it handles the first.
        if signum != _signal.SIGINT or time.monotonic() > self._interrupted_at + ECHO_SECONDS:
            self._processes.signal(signum, pid)
        self._waiting.withdraw_interrupted()

    def _kill_started(self) -> None:
        cell = self._board.cell()
        self._processes.kill_started(cell.start_tick, cell.last_pid)

    def _kill_running(self) -> None:
        self._processes.kill_running()
        self._limits.clear_breach()

    def _then_recheck(self, change: Callable[..., object]) -> Callable[..., object]:
        def request(**arguments: object) -> object:
            value = change(**arguments)
            self._limits.changed()
            self._waiting.withdraw_interrupted()
            return value

        return request

    def _report_exit(self, pid: int, status: int) -> None:
        self._waiting.withdraw_interrupted()
        self._link.send({"event": "exit", "pid": pid, "status": status})

    def _report_breach(self, key: str, detail: str) -> None:
        self._link.send({"event": "breach", "key": key, "detail": detail})
