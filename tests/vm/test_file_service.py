"""The host's side alone, spoken to as a guest would whose kernel obeys nobody."""

import errno
import os
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pysb_kernel.broker.rules import Rules
from pysb_kernel.policy.compiled import compile_rules
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.profile import Limits, Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.vm.protocol import GUEST_CACHE
from pysb_kernel.vm.supervisor import fuse
from pysb_kernel.vm.supervisor.file_service import FileService
from pysb_kernel.vm.supervisor.fuse import Change, Op
from pysb_kernel.vm.supervisor.nodes import Nodes
from pysb_kernel.vm.supervisor.view import DISK_OVERSHOOT, Places, View
from pysb_providers.floor import Floor

BROKER, WORKER = 10, 11


class Guest:
    """Paths are relative to the test's folder. It claims to be the broker, which may ask most."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.pid = BROKER
        self.refusals: list[Refusal] = []
        self.nodes = Nodes()
        floor = Floor((str(root / "floor"),), (), (), ())
        protected = Protected(unreadable=frozenset({str(root / "floor/keys")}))
        places = Places(floor, str(root / "rw"), str(root / "home"), (f"{root}/rw/worker-",))
        self.protected = protected
        self.view = View(places, self.rules(), self.refusals.append)
        self.view.broker_pid = BROKER
        self.service = FileService(self.view, self.nodes)

    def rules(self, *args, **options) -> Rules:
        return Rules(compile_rules(self.profile(*args, **options), self.protected))

    def profile(self, writable: tuple[str, ...] = ("rw",), disk: int | None = None) -> Profile:
        files = FileRules(
            read_only=frozenset({str(self.root / "ro")}),
            writable=frozenset(str(self.root / path) for path in writable),
            ignore=frozenset({"*.pem"}),
            dotfiles_closed=True,
        )
        return Profile("test", files, limits=Limits(disk=disk))

    def ask(self, opcode: int, node: int, body: bytes = b"") -> bytes:
        answer = self.service.answer(fuse.FuseRequest(opcode, 1, node, 0, 0, self.pid, body))
        if error := struct.unpack_from("<4xi", answer)[0]:
            raise fuse.failure(-error)
        return answer[16:]

    def node(self, path: str) -> int:
        node = fuse.ROOT_ID
        for name in (self.root / path).parts[1:]:
            node = struct.unpack_from("<Q", self.ask(Op.LOOKUP, node, text(name)))[0]
        return node

    def at(self, opcode: int, path: str, before: bytes = b"", after: bytes = b"") -> bytes:
        folder, name = os.path.split(path)
        return self.ask(opcode, self.node(folder), before + text(name) + after)

    def open(self, path: str, flags: int = os.O_RDONLY) -> int:
        answer = self.ask(Op.OPEN, self.node(path), struct.pack("<I4x", flags))
        return struct.unpack_from("<Q", answer)[0]

    def read(self, path: str) -> bytes:
        return self.ask(Op.READ, 0, struct.pack("<QQI", self.open(path), 0, 4096))

    def write(self, handle: int, data: bytes, offset: int = 0) -> None:
        self.ask(Op.WRITE, 0, struct.pack("<QQI20x", handle, offset, len(data)) + data)

    def create(self, path: str, mode: int = 0o644) -> int:
        answer = self.at(Op.CREATE, path, struct.pack("<II8x", os.O_RDWR, mode))
        return struct.unpack_from("<Q", answer, len(answer) - 16)[0]

    def change(self, path: str, what: Change, mode: int = 0o600) -> None:
        self.ask(Op.SETATTR, self.node(path), struct.pack("<I64xI16x", what, mode))

    def move(self, source: str, destination: str) -> None:
        folder, name = os.path.split(destination)
        self.at(Op.RENAME, source, struct.pack("<Q", self.node(folder)), text(name))

    def link(self, source: str, destination: str) -> None:
        self.at(Op.LINK, destination, struct.pack("<Q", self.node(source)))


def text(name: str) -> bytes:
    return os.fsencode(name) + b"\0"


def state_of(root: Path) -> dict[Path, object]:
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in root.rglob("*")
    }


@pytest.fixture
def guest(tmp_path: Path) -> Iterator[Guest]:
    names = [
        "floor/a",
        "floor/keys/a",
        "ro/a",
        "rw/a",
        "rw/.env",
        "rw/keys/a.pem",
        "out/a",
        "home/a",
    ]
    for name in (*names, "rw/old.ipynb", "rw/worker-1/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "out/empty").mkdir()
    guest = Guest(tmp_path)
    yield guest
    guest.nodes.close()


OUTSIDE: dict[str, tuple[Callable[[Guest], object], str, str]] = {
    "read": (lambda g: g.read("out/a"), "read", "out/a"),
    "list": (lambda g: g.ask(Op.OPENDIR, g.node("out")), "list", "out"),
    "write": (lambda g: g.open("out/a", os.O_WRONLY), "write", "out/a"),
    "empty": (lambda g: g.open("out/a", os.O_RDONLY | os.O_TRUNC), "write", "out/a"),
    "truncate": (lambda g: g.change("out/a", Change.SIZE), "write", "out/a"),
    "chmod": (lambda g: g.change("out/a", Change.MODE), "metadata", "out/a"),
    "utime": (lambda g: g.change("out/a", Change.MTIME), "metadata", "out/a"),
    "create": (lambda g: g.create("out/b"), "create", "out/b"),
    "mkdir": (lambda g: g.at(Op.MKDIR, "out/b", struct.pack("<I4x", 0o700)), "create", "out/b"),
    "mknod": (
        lambda g: g.at(Op.MKNOD, "out/b", struct.pack("<I12x", stat.S_IFREG)),
        "create",
        "out/b",
    ),
    "symlink": (lambda g: g.at(Op.SYMLINK, "out/b", after=text("a")), "create", "out/b"),
    "unlink": (lambda g: g.at(Op.UNLINK, "out/a"), "delete", "out/a"),
    "rmdir": (lambda g: g.at(Op.RMDIR, "out/empty"), "delete", "out/empty"),
    "move in": (lambda g: g.move("out/a", "rw/b"), "rename", "out/a"),
    "move out": (lambda g: g.move("rw/a", "out/b"), "create", "out/b"),
    "link in": (lambda g: g.link("out/a", "rw/b"), "rename", "out/a"),
    "link out": (lambda g: g.link("rw/a", "out/b"), "create", "out/b"),
}


@pytest.mark.parametrize("case", OUTSIDE)
def test_an_access_outside_the_profile_is_refused_until_it_is_granted(
    guest: Guest, case: str
) -> None:
    attempt, action, target = OUTSIDE[case]
    before = state_of(guest.root)
    with pytest.raises(PermissionError):
        attempt(guest)
    assert [(r.action, r.target) for r in guest.refusals] == [(action, str(guest.root / target))]
    assert state_of(guest.root) == before
    guest.view.set_rules(guest.rules(("rw", "out")))
    attempt(guest)


CLOSED: dict[str, Callable[[Guest], object]] = {
    "writing the floor": lambda g: g.open("floor/a", os.O_RDWR),
    "keys inside the floor": lambda g: g.read("floor/keys/a"),
    "writing a read-only file": lambda g: g.open("ro/a", os.O_WRONLY),
    "a hard link to a read-only file": lambda g: g.link("ro/a", "rw/b"),
    "a dotfile": lambda g: g.read("rw/.env"),
    "replacing a dotfile": lambda g: g.move("rw/a", "rw/.env"),
    "an ignored file": lambda g: g.read("rw/keys/a.pem"),
    "moving an ignored file with its folder": lambda g: g.move("rw/keys", "rw/moved"),
    "another worker's file": lambda g: g.read("rw/worker-1/a"),
    "a notebook": lambda g: g.open("rw/old.ipynb", os.O_WRONLY),
    "a profile file": lambda g: g.create("rw/sandbox.yaml"),
    "a pipe": lambda g: g.at(Op.MKNOD, "rw/b", struct.pack("<I12x", stat.S_IFIFO)),
    "a device": lambda g: g.at(Op.MKNOD, "rw/b", struct.pack("<II8x", stat.S_IFCHR, 0x103)),
}


@pytest.mark.parametrize("case", CLOSED)
def test_what_is_closed_inside_a_grant_stays_closed(guest: Guest, case: str) -> None:
    before = state_of(guest.root)
    with pytest.raises(PermissionError):
        CLOSED[case](guest)
    assert state_of(guest.root) == before


def test_granted_files_are_read_and_written(guest: Guest) -> None:
    guest.write(guest.create("rw/.mine"), b"new")
    guest.write(guest.create(f"{GUEST_CACHE}/b"), b"cache")
    paths = ["floor/a", "ro/a", "rw/.mine", f"{GUEST_CACHE}/a"]
    assert [guest.read(path) for path in paths] == [b"floor/a", b"ro/a", b"new", b"home/a"]
    assert (guest.root / "home/b").read_bytes() == b"cache"


@pytest.mark.parametrize("name", ["new.IPYNB", "new.ipynb", ".new"])
def test_what_the_sandbox_made_stays_usable_when_it_is_saved_over_or_moved(
    guest: Guest, name: str
) -> None:
    guest.at(Op.MKDIR, "rw/made", struct.pack("<I4x", 0o700))
    guest.create(f"rw/made/{name}")
    guest.move("rw/a", f"rw/made/{name}")
    guest.move("rw/made", "rw/moved")
    guest.write(guest.open(f"rw/moved/{name}", os.O_WRONLY), b"mine")
    assert (guest.root / "rw/moved" / name).read_text() == "mine"


def test_a_request_that_is_bound_to_fail_shows_no_denial(guest: Guest) -> None:
    for attempt, expected in (
        (lambda: guest.at(Op.UNLINK, "out/missing"), FileNotFoundError),
        (lambda: guest.at(Op.UNLINK, "out/empty"), IsADirectoryError),
        (lambda: guest.at(Op.MKDIR, "out/empty", bytes(8)), FileExistsError),
    ):
        with pytest.raises(expected):
            attempt()
    assert guest.refusals == []


def test_one_time_is_set_and_the_other_is_kept(guest: Guest) -> None:
    os.utime(guest.root / "rw/a", (5, 7))
    guest.change("rw/a", Change.MTIME)
    status = (guest.root / "rw/a").stat()
    assert (status.st_atime, status.st_mtime) == (5, 0)


@pytest.mark.parametrize("name", ["..", ".", "", "../out/a", "keys/a.pem"])
def test_a_name_is_one_step_down(guest: Guest, name: str) -> None:
    with pytest.raises(OSError, match="Invalid argument"):
        guest.ask(Op.LOOKUP, guest.node("rw"), text(name))


def test_the_host_follows_no_symlink(guest: Guest) -> None:
    for name, target in (("file", "out/a"), ("folder", "out")):
        guest.at(Op.SYMLINK, f"rw/{name}", after=text(str(guest.root / target)))
    before = state_of(guest.root / "out")
    for attempt in (
        lambda: guest.read("rw/file"),
        lambda: guest.read("rw/folder/a"),
        lambda: guest.create("rw/file"),
        lambda: guest.create("rw/folder/b"),
        lambda: guest.change("rw/file", Change.SIZE),
        lambda: guest.ask(Op.OPENDIR, guest.node("rw/folder")),
        lambda: guest.at(Op.UNLINK, "rw/folder/a"),
    ):
        with pytest.raises(OSError):
            attempt()
    guest.change("rw/file", Change.MTIME)
    assert state_of(guest.root / "out") == before


def test_a_folder_that_became_a_symlink_leads_nowhere(guest: Guest) -> None:
    (guest.root / "rw/sub").mkdir()
    (guest.root / "rw/sub/a").write_text("inside")
    known = guest.node("rw/sub/a")
    (guest.root / "rw/sub").rename(guest.root / "rw/gone")
    (guest.root / "rw/sub").symlink_to(guest.root / "out")
    with pytest.raises(OSError) as raised:
        guest.ask(Op.OPEN, known, bytes(8))
    assert raised.value.errno == errno.ESTALE


@pytest.mark.parametrize("path", ["/proc/self", "/dev/null", "/sys/kernel", "/.pysb/other"])
def test_the_hosts_own_file_systems_are_never_served(guest: Guest, path: str) -> None:
    guest.view.set_rules(guest.rules(("/",)))
    with pytest.raises(FileNotFoundError):
        guest.node(path)


def test_a_hidden_file_is_missing_to_the_worker_and_bare_to_the_broker(guest: Guest) -> None:
    size, mtime = struct.unpack_from("<24xQ16xq", guest.ask(Op.GETATTR, guest.node("out/a")))
    assert (size, mtime) == (0, 0)
    guest.pid = WORKER
    with pytest.raises(FileNotFoundError):
        guest.node("out/a")


def test_while_learning_a_closed_file_is_seen_but_not_opened(guest: Guest) -> None:
    guest.pid, guest.view.shows_all = WORKER, True
    assert struct.unpack_from("<24xQ", guest.ask(Op.GETATTR, guest.node("out/a"))) == (5,)
    with pytest.raises(PermissionError):
        guest.read("out/a")


def test_a_number_from_a_wider_profile_opens_nothing_but_an_open_file_stays_open(
    guest: Guest,
) -> None:
    node, handle = guest.node("rw/a"), guest.open("rw/a", os.O_RDWR)
    guest.view.set_rules(guest.rules(()))
    with pytest.raises(PermissionError):
        guest.ask(Op.OPEN, node, bytes(8))
    guest.write(handle, b"open")
    assert (guest.root / "rw/a").read_text() == "open"


def test_a_file_opened_for_reading_cannot_be_written(guest: Guest) -> None:
    handle = guest.open("ro/a")
    shorten = struct.pack("<I4xQ72x", Change.SIZE | Change.HANDLE, handle)
    for attempt in (
        lambda: guest.write(handle, b"x"),
        lambda: guest.ask(Op.SETATTR, guest.node("ro/a"), shorten),
    ):
        with pytest.raises(OSError):
            attempt()
    assert (guest.root / "ro/a").read_text() == "ro/a"


def test_an_acceptance_covers_one_path_for_one_cell(guest: Guest) -> None:
    guest.view.accept("read", str(guest.root / "out/a"))
    assert guest.read("out/a") == b"out/a"
    with pytest.raises(PermissionError):
        guest.open("out/a", os.O_WRONLY)
    guest.view.begin_cell()
    with pytest.raises(PermissionError):
        guest.read("out/a")


def test_appending_goes_to_the_end_that_the_host_sees(guest: Guest) -> None:
    handle = guest.open("rw/a", os.O_WRONLY | os.O_APPEND)
    guest.ask(Op.WRITE, 0, struct.pack("<QQI12xI4x", handle, 1, 1, os.O_APPEND) + b"!")
    assert (guest.root / "rw/a").read_text() == "rw/a!"


def test_no_file_becomes_set_user_id(guest: Guest) -> None:
    guest.create("rw/b", 0o6755)
    guest.change("rw/a", Change.MODE, 0o6755)
    (guest.root / "rw/c").touch()
    (guest.root / "rw/c").chmod(0o6755)
    guest.open("rw/c", os.O_WRONLY)
    assert not any((guest.root / f"rw/{name}").stat().st_mode & 0o6000 for name in "abc")


def test_writes_stop_past_max_disk_until_the_next_cell(guest: Guest) -> None:
    guest.view.set_rules(guest.rules(disk=2**20))
    handle, block = guest.create("rw/big"), b"x" * 2**17
    with pytest.raises(OSError, match="quota"):
        for index in range(1024):
            guest.write(handle, block, index * len(block))
    assert (guest.root / "rw/big").stat().st_size <= 2**20 + DISK_OVERSHOOT + len(block)
    guest.view.begin_cell()
    guest.write(handle, block)


BLOCK = b"x" * 2**17


@pytest.fixture
def small_disk(guest: Guest, monkeypatch: pytest.MonkeyPatch) -> Guest:
    monkeypatch.setattr("pysb_kernel.vm.supervisor.view.DISK_OVERSHOOT", 0)
    guest.view.set_rules(guest.rules(disk=4 * len(BLOCK)))
    return guest


def release(guest: Guest, handle: int) -> None:
    guest.ask(Op.RELEASE, 0, struct.pack("<Q", handle))


FREEING: dict[str, Callable[[Guest, str], object]] = {
    "deleting": lambda g, path: g.at(Op.UNLINK, path),
    "emptying": lambda g, path: g.open(path, os.O_WRONLY | os.O_TRUNC),
    "truncating": lambda g, path: g.change(path, Change.SIZE),
    "replacing": lambda g, path: g.move(path, "rw/a"),
}


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("case", FREEING)
def test_space_that_was_freed_can_be_used_again(
    small_disk: Guest, case: str, while_open: bool
) -> None:
    for index in range(12):
        handle = small_disk.create(f"rw/{index}")
        small_disk.write(handle, BLOCK)
        if while_open:
            FREEING[case](small_disk, f"rw/{index}")
        release(small_disk, handle)
        if not while_open:
            FREEING[case](small_disk, f"rw/{index}")
    assert sum(path.stat().st_size for path in small_disk.root.glob("rw/[0-9]*")) == 0


def test_a_deleted_file_counts_while_it_is_open_under_any_name(small_disk: Guest) -> None:
    with pytest.raises(OSError, match="quota"):
        for _ in range(12):
            small_disk.write(small_disk.create("rw/b"), BLOCK)
            small_disk.link("rw/b", "rw/c")
            small_disk.at(Op.UNLINK, "rw/b")
            small_disk.at(Op.UNLINK, "rw/c")


def test_nothing_is_made_in_the_folder_that_stands_in_for_a_mount_point(
    guest: Guest, monkeypatch: pytest.MonkeyPatch
) -> None:
    stand_in, host_path = guest.root / "out/empty", guest.view.host_path
    monkeypatch.setattr(
        guest.view,
        "host_path",
        lambda path: str(stand_in) if path in ("/.pysb", "/dev") else host_path(path),
    )
    guest.view.set_rules(guest.rules(("/",)))
    for attempt in (
        lambda: guest.create(GUEST_CACHE),
        lambda: guest.move(f"{GUEST_CACHE}/a", GUEST_CACHE),
        lambda: guest.create("/dev/b"),
    ):
        with pytest.raises(PermissionError):
            attempt()
    assert not list(stand_in.iterdir())


def test_other_workers_folders_cannot_be_moved_into_reach(guest: Guest) -> None:
    guest.view.set_rules(guest.rules((".",)))
    for name in ("rw/.env", "rw/old.ipynb", "rw/keys/a.pem"):
        (guest.root / name).unlink()
    with pytest.raises(PermissionError):
        guest.move("rw", "moved")
    guest.move("out", "moved")


def test_requests_do_not_fill_the_supervisors_memory(
    guest: Guest, monkeypatch: pytest.MonkeyPatch
) -> None:
    guest.change("rw/a", Change(0))
    node, known = guest.node("rw/a"), len(Change._value2member_map_)
    for unknown in range(1, 100):
        guest.ask(Op.SETATTR, node, struct.pack("<I84x", unknown << 16))
    assert len(Change._value2member_map_) == known

    monkeypatch.setattr("pysb_kernel.vm.supervisor.nodes.MAX_PATH_TEXT", 5000)
    with pytest.raises(OSError, match="Too many open files"):
        for index in range(100):
            guest.create(f"rw/keys/{index:0100}")
    (guest.root / "rw/keys/a.pem").unlink()
    guest.move("rw/keys", "rw/" + "k" * 200)
    assert sum(len(node.path) for node in guest.nodes) <= 5000


NUMBERS = st.integers(0, 40) | st.sampled_from([2**31, 2**63, 2**64 - 1])
PIECES = NUMBERS.map(lambda number: struct.pack("<Q", number)) | st.sampled_from(
    [text(name) for name in ("a", "b", "..", "out", "../out", "\udcff")]
)
REQUESTS = st.tuples(st.sampled_from([*Op, 999]), NUMBERS, st.lists(PIECES, max_size=12))


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(requests=st.lists(REQUESTS, min_size=20, max_size=40))
def test_any_request_gets_an_answer_and_changes_nothing_outside(
    guest: Guest, requests: list[tuple[int, int, list[bytes]]]
) -> None:
    closed = [guest.root / name for name in ("out", "ro", "floor")]
    for path in ("out/a", "ro/a", "floor/a"):
        guest.node(path)
    before = [state_of(folder) for folder in closed]
    for opcode, node, pieces in requests:
        answer = guest.service.answer(
            fuse.FuseRequest(opcode, 7, node, 0, 0, BROKER, b"".join(pieces))
        )
        if opcode not in fuse.UNANSWERED:
            assert struct.unpack_from("<I4xQ", answer) == (len(answer), 7)
    assert [state_of(folder) for folder in closed] == before


@pytest.mark.parametrize("size", [0, 39, 2**20, 2**32 - 1])
def test_a_request_of_an_impossible_length_is_refused_at_its_header(size: int) -> None:
    with pytest.raises(fuse.ProtocolError):
        list(fuse.RequestReader().feed(struct.pack("<I36x", size)))
