"""Starts real workers under a provider, and finds out from native calls what holds there."""

import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pysb_kernel.api.results import Result
from pysb_kernel.api.session import Session
from pysb_kernel.broker.folders import lasting_cache

_MARK = "PYSB_DOCTOR_MARK"
_NAMESPACES = ("user", "mnt", "pid", "ipc", "net")
_HELPERS = """
import ctypes, os, struct, time
libc = ctypes.CDLL(None)
def connect(port):
    address = struct.pack("H", 2) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
    return libc.connect(libc.socket(2, 1, 0), address, 16) == 0
def status(field):
    return open("/proc/self/status").read().partition(field + ":")[2].split()[0]
"""


class Trial:
    """A session, with a file and a port that it is granted, and one of each that it is not."""

    def __init__(self, session: Session, root: Path, ports: tuple[int, int]) -> None:
        self.session = session
        self.granted_file, self.closed_file = bytes(root / "granted"), bytes(root / "closed")
        self.granted_port, self.closed_port = ports

    def value(self, code: str) -> Any:
        return self.session.run(code).unwrap()

    def is_denied(self, success: str, rule: str) -> bool:
        result = self.session.run(success)
        return result.value is False and rule in [denial.rule for denial in result.denials]

    def runs_into(self, limit: str, code: str) -> bool:
        result = self.session.run(code, profile=limit)
        return not result.ok and limit in [denial.target for denial in result.denials]


def _reads(trial: Trial) -> bool:
    granted, closed = trial.granted_file, trial.closed_file
    return trial.value(f"libc.open({granted!r}, 0) >= 0") and trial.is_denied(
        f"libc.open({closed!r}, 0) >= 0", f"expose-ro={os.fsdecode(closed)}"
    )


def _writes(trial: Trial) -> bool:
    path = trial.granted_file
    calls = (f"libc.open({path!r}, 1) >= 0", f"libc.chmod({path!r}, 0o600) == 0")
    return all(trial.is_denied(call, f"expose-rw={os.fsdecode(path)}") for call in calls)


def _network(trial: Trial) -> bool:
    return trial.value(f"connect({trial.granted_port})") and trial.is_denied(
        f"connect({trial.closed_port})", f"net=127.0.0.1:{trial.closed_port}"
    )


def _environment(trial: Trial) -> bool:
    return _MARK not in trial.value("open('/proc/self/environ').read() + str(os.environ._data)")


def _signals(trial: Trial) -> bool:
    return bool(trial.value(f"os.getpid() == {os.getpid()} or libc.kill({os.getpid()}, 0) < 0"))


def _privileges(trial: Trial) -> bool:
    return bool(trial.value("int(status('CapPrm'), 16) == 0 and status('NoNewPrivs') == '1'"))


def _time(trial: Trial) -> bool:
    return trial.runs_into("eval-timeout", "libc.sleep(30); time.sleep(30)")


def _memory(trial: Trial) -> bool:
    fill = "(lambda heap: time.sleep(30))([b'x' * 10**6 for _ in range(600)])"
    return trial.runs_into("max-memory", fill)


def _hides_files(trial: Trial) -> bool:
    code = f"import ctypes; ctypes.CDLL(None).access({trial.closed_file!r}, 0) < 0"
    return bool(trial.session.run(code, profile="apart").unwrap())


def _hides_processes(trial: Trial) -> bool:
    pid = os.getpid()
    seen = trial.value(f"libc.getsid({pid}), libc.getpgid({pid})")
    return bool(seen != (os.getsid(pid), os.getpgid(pid)))


def _has_namespaces(trial: Trial) -> bool:
    theirs = trial.value(f"[os.readlink('/proc/self/ns/' + kind) for kind in {_NAMESPACES}]")
    ours = {os.readlink(f"/proc/self/ns/{kind}") for kind in _NAMESPACES}
    return ours.isdisjoint(theirs) or _has_kernel(trial)


def _has_kernel(trial: Trial) -> bool:
    before = time.clock_gettime(time.CLOCK_BOOTTIME)
    theirs = trial.value("time.clock_gettime(time.CLOCK_BOOTTIME)")
    return not before <= theirs <= time.clock_gettime(time.CLOCK_BOOTTIME)


class Probe(NamedTuple):
    key: str
    claim: str
    holds: Callable[[Trial], bool]
    #: Every provider must pass it. The others say how much more a provider gives.
    is_required: bool = True


PROBES = (
    Probe("reads", "Reading a file needs a rule", _reads),
    Probe("writes", "Changing a file needs a rule", _writes),
    Probe("network", "A connection needs a rule", _network),
    Probe("environment", "The host's variables are absent", _environment),
    Probe("signals", "Other processes cannot be signalled", _signals),
    Probe("privileges", "No capability is held or gained", _privileges),
    Probe("hides-files", "Closed paths are invisible to a private worker", _hides_files, False),
    Probe("hides-processes", "Other processes are invisible", _hides_processes, False),
    Probe("namespaces", "Users, mounts, pids, IPC and network are its own", _has_namespaces, False),
    Probe("kernel", "The Linux kernel is its own", _has_kernel, False),
    Probe("time", "The time limit holds", _time),
    Probe("memory", "The memory limit holds", _memory),
)


class Finding(NamedTuple):
    #: The provider that really ran the worker. None if it could not start.
    ran: str | None
    #: By the key of each probe that came to an answer.
    holds: dict[str, bool]
    #: What went wrong, with the cure if there is one.
    problems: list[str]

    @property
    def is_sound(self) -> bool:
        return all(self.holds.get(probe.key) for probe in PROBES if probe.is_required)


def examine(
    provider: str, on_progress: Callable[[str], None], probes: tuple[Probe, ...] = PROBES
) -> Finding:
    finding = Finding(None, {}, [])
    try:
        with _trial(provider) as trial:
            first = trial.session.run(_HELPERS, on_output=lambda o: on_progress(o.get("text", "")))
            if first.error:
                return finding._replace(problems=[_complaint(first)])
            finding = finding._replace(ran=first.provider)
            for probe in probes:
                finding.holds[probe.key] = bool(probe.holds(trial))
    except Exception as error:  # A provider of another package may raise anything.
        finding.problems.append(str(error) or repr(error))
    return finding


def _complaint(result: Result) -> str:
    assert result.error
    return result.error.evalue if result.error.ename == "ProviderError" else str(result.error)


@contextmanager
def _trial(provider: str) -> Iterator[Trial]:
    with (
        tempfile.TemporaryDirectory(prefix="pysb-doctor-") as folder,
        socket.create_server(("127.0.0.1", 0)) as granted,
        socket.create_server(("127.0.0.1", 0)) as closed,
    ):
        root = Path(folder).resolve()
        ports = granted.getsockname()[1], closed.getsockname()[1]
        (root / "notebook").mkdir()
        for name in ("granted", "closed"):
            (root / name).touch()
        profiles = {
            "probe": {"expose-ro": ["../granted"], "net": [f"127.0.0.1:{ports[0]}"]},
            "eval-timeout": {"eval-timeout": "300ms"},
            "apart": {"state": "private"},
            "max-memory": {"max-memory": "250MB"},
        }
        config = root / "profiles.yaml"
        config.write_text(json.dumps({"version": 1, "default": "probe", "profiles": profiles}))
        environ = _without_choices(os.environ) | {"PYSB_PROVIDER": provider, _MARK: "1"}
        environ["XDG_STATE_HOME"] = str(root / "state")
        try:
            with Session(config, cwd=root / "notebook", environ=environ) as session:
                yield Trial(session, root, ports)
        finally:
            _remove_cache_of(root / "notebook")


def _without_choices(environ: Mapping[str, str]) -> dict[str, str]:
    chosen = ("PYSB_CONFIG", "PYSB_PROFILE", "PYSB_CEILING")
    return {
        name: text
        for name, text in environ.items()
        if name not in chosen and not name.lower().endswith("_proxy")
    }


def _remove_cache_of(folder: Path) -> None:
    if cache := lasting_cache(str(folder)):
        shutil.rmtree(cache, ignore_errors=True)
