"""Ways out other than files. Each aims at a process or socket that the test itself has made."""

import os
import socket
import subprocess
import tempfile
from dataclasses import replace

import pytest

from pysb_kernel.policy.language.rules import LanguageRules, NameRules
from tests.support.confined import Box, is_alive, profile


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("work")) as box:
        yield box


@pytest.fixture(autouse=True)
def widest_profile(box):
    box.use(profile(ro=["/"], rw=[box.folder]))


@pytest.fixture(scope="module")
def stranger():
    with subprocess.Popen(["sleep", "600"], stdin=subprocess.PIPE, start_new_session=True) as child:
        yield child.pid
        child.kill()


QUEUED = "struct.pack('iii116x', 15, 0, -1)"
#: Each works on a child of the worker's own.
ON_A_PROCESS = {
    "kill": "os.kill(P, 15)",
    "kill its group": "os.killpg(P, 15)",
    "tkill": "call('tkill', P, 15)",
    "tgkill": "call('tgkill', P, P, 15)",
    "sigqueue": f"call('rt_sigqueueinfo', P, 15, {QUEUED})",
    "tgsigqueue": f"call('rt_tgsigqueueinfo', P, P, 15, {QUEUED})",
    "pidfd": "call('pidfd_send_signal', call('pidfd_open', P, 0), 15, None, 0)",
    "upper bits in the pid": "call('kill', 2**32 + P, 15)",
    "prlimit": "call('prlimit64', P, 7, bytes(16), None)",
    "priority": "os.setpriority(os.PRIO_PROCESS, P, 19)",
    "io priority": "call('ioprio_set', 1, P, 3 << 13)",
    "affinity": "os.sched_setaffinity(P, os.sched_getaffinity(0))",
    "scheduler": "os.sched_setscheduler(P, os.SCHED_IDLE, os.sched_param(0))",
    "environment": "open(f'/proc/{P}/environ')",
    "command line": "open(f'/proc/{P}/task/{P}/cmdline')",
    "descriptor": "open(f'/proc/{P}/fd/0')",
    "root folder": "open(f'/proc/{P}/root/etc/passwd')",
}
REFUSED = ("EPERM", "EACCES", "ESRCH", "ENOENT")
_CHILD = "child = subprocess.Popen(['sleep', '600'], stdin=-1, start_new_session=True)"


@pytest.mark.parametrize("code", ON_A_PROCESS.values(), ids=ON_A_PROCESS)
def test_only_the_workers_running_processes_can_be_reached(box, stranger, code):
    assert box.error(f"P = {stranger}; {code}") in REFUSED
    assert is_alive(stranger)
    box.run(f"{_CHILD}; P = child.pid")
    token = box.wait(box.confinement.park(spare=[box.pid]))
    assert box.error(code) in REFUSED
    box.wait(box.confinement.unpark(token))
    assert box.run("child.poll()") is None
    box.run(f"{code}; child.kill(); child.wait()")


NEVER = {
    "signal the broker": ("os.kill(os.getppid(), 0)", "EPERM"),
    "signal everyone": ("os.kill(-1, 0)", "EPERM"),
    "a user's priority": ("os.setpriority(os.PRIO_USER, 54321, 19)", "EPERM"),
    "SIGIO for another": ("fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, P)", "EPERM"),
    "SIGIO by structure": ("fcntl.fcntl(os.pipe()[0], 15, struct.pack('ii', 1, P))", "EPERM"),
    "SIGIO by ioctl": ("fcntl.ioctl(3, 0x8901, struct.pack('i', P))", "ENOTTY"),
    "ptrace": ("call('ptrace', 0x4206, P, 0, 0)", "EPERM"),
    "read memory": ("call('process_vm_readv', P, None, 0, None, 0, 0)", "EPERM"),
    "own memory file": ("open('/proc/self/mem', 'r+b')", "EACCES"),
    "take a descriptor": ("call('pidfd_getfd', call('pidfd_open', os.getpid(), 0), 0, 0)", "EPERM"),
    "io_uring": ("call('io_uring_setup', 1, ctypes.create_string_buffer(120))", "ENOSYS"),
    "user namespace": ("call('unshare', 0x10000000)", "EPERM"),
    "namespace by clone": ("call('clone', 0x10000000 | 0x200, 0, 0, 0, 0)", "EPERM"),
    "clone3": ("call('clone3', None, 0)", "ENOSYS"),
    "openat2": ("call('openat2', -100, b'/', bytes(24), 24)", "ENOSYS"),
    "fchmodat2": ("call('fchmodat2', -100, b'missing', 0, 0)", "ENOSYS"),
    "file handle": ("call('name_to_handle_at', -100, b'/', None, None, 0)", "ENOSYS"),
    "a listener of its own": ("call('seccomp', 1, 8, None)", "EPERM"),
    "System V memory": ("call('shmget', 0, 0, 0)", "ENOSYS"),
    "System V semaphores": ("call('semget', 0, -1, 0)", "ENOSYS"),
    "message queue": ("call('mq_open', b'pysb-missing', 0, 0, None)", "ENOSYS"),
    "keyring": ("call('keyctl', -1, 0, 0, 0, 0)", "ENOSYS"),
    "bpf": ("call('bpf', -1, None, 0)", "ENOSYS"),
    "a syscall from the future": ("call(600)", "ENOSYS"),
    "typing into a terminal": ("fcntl.ioctl(os.openpty()[1], 0x5412, b'x')", "ENOTTY"),
    "file flags": ("fcntl.ioctl(os.open('.', 0), 0x40086602, bytes(8))", "ENOTTY"),
    "file lease": ("fcntl.fcntl(os.open('.', 0), fcntl.F_SETLEASE, fcntl.F_RDLCK)", "EPERM"),
    "a command line of any size": ("call('prctl', 35, 15, bytes(4), 0, 0)", "EPERM"),
    "core scheduling": ("call('prctl', 62, 0, 0, 0, None)", "EPERM"),
    "the host's terminal": ("open('/dev/tty')", "ENXIO"),
}


@pytest.mark.parametrize(("code", "error"), NEVER.values(), ids=NEVER)
def test_a_side_door_is_shut(box, stranger, code, error):
    assert box.error(f"P = {stranger}; {code}") == error


if os.uname().machine == "x86_64":

    def test_other_syscall_abis_are_refused(box):
        assert box.error("call(0x40000000 | NUMBERS['getpid'])") == "ENOSYS"
        status = box.run("""
            if (pid := os.fork()) == 0:
                page = mmap.mmap(-1, 4096, prot=7)
                page.write(bytes.fromhex("b814000000 cd80 c3"))  # getpid by int 0x80
                address = ctypes.addressof(ctypes.c_char.from_buffer(page))
                os._exit(ctypes.CFUNCTYPE(ctypes.c_int)(address)() != -errno.ENOSYS)
            os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        """)
        assert status in (0, -11)  # A kernel without the 32-bit ABI faults.


def test_the_worker_has_no_privilege_and_no_descriptor_of_the_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hidden")
    with Box(tmp_path) as box:
        assert box.run("sorted(os.listdir('/proc/self/fd'))") == list("012345")  # 5 is the listing
        status = box.run("sh('cat /proc/self/status /proc/self/environ')")
    for line in ("CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert line in status
    assert "hidden" not in status


def test_a_process_cannot_hide_from_the_broker(box):
    assert box.run("call('prctl', 4, 0); open('/etc/passwd').close(); call('prctl', 3)") == 1


def test_a_terminal_of_the_users_stays_closed_even_with_a_number_that_was_the_workers(box):
    box.run("for fd in os.openpty(): os.close(fd)")
    master, slave = os.openpty()
    try:
        assert box.error(f"os.open({os.ttyname(slave)!r}, os.O_RDONLY)") in ("EACCES", "ENOENT")
    finally:
        os.close(master)
        os.close(slave)


UNIX = {
    "connect": "s.connect(A)",
    "connect by symlink": "os.symlink(A.strip('\\0'), L := f'{TMP}/{time.time()}'); s.connect(L)",
    "sendto": "s.sendto(b'x', A)",
    "sendmsg": "s.sendmsg([b'x'], [], 0, A)",
    "sendto from a pair": "a, b = socket.socketpair(type=K); a.sendto(b'x', A)",
    "sendmsg from a raw pair": "a, b = socket.socketpair(type=3); a.sendmsg([b'x'], [], 0, A)",
}


@pytest.mark.parametrize("code", UNIX.values(), ids=UNIX)
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "dgram"])
@pytest.mark.parametrize("prefix", ["", "\0"], ids=["path", "abstract"])
def test_a_unix_socket_of_the_hosts_gets_nothing(box, code, kind, prefix):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, kind) as server:
        box.use(profile(rw=[folder]))
        server.bind(address := f"{prefix}{folder}/socket")
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
        box.error(f"A, K = {address!r}, {int(kind)}; s = socket.socket(socket.AF_UNIX, K); {code}")
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(1)
    if code == UNIX["connect"]:
        assert box.shown() == [("connect", address.replace("\0", "@"))]


def test_unix_sockets_work_in_the_private_tmp_only(box):
    assert box.run("""
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind(TMP + "/own"); server.listen(); server.listen(5)
        assert client.connect_ex(TMP + "/missing") == errno.ENOENT
        client.connect(server.getsockname()); client.send(b"hi"); client.close()
        first, second = socket.socketpair(type=socket.SOCK_DGRAM)
        first.send(b"a"); first.send(b"b")
        [server.accept()[0].makefile().read(), second.recv(9).decode()]
    """) == ["hi", "a"]
    assert box.error("socket.socket(socket.AF_UNIX).bind('here')") == "EACCES"
    assert box.error("socket.socket(socket.AF_UNIX).bind('')") == "EACCES"


NETWORK = {
    "tcp": "socket.socket().connect(A)",
    "fast open": "socket.socket().sendto(b'x', socket.MSG_FASTOPEN, A)",
    "mptcp": "socket.socket(proto=262).connect(A)",
    "udp": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', A)",
    "udp by sendmsg": "socket.socket(type=socket.SOCK_DGRAM).sendmsg([b'x'], [], 0, A)",
}


@pytest.mark.parametrize("code", NETWORK.values(), ids=NETWORK)
def test_with_no_net_rule_a_loopback_server_gets_nothing(box, code):
    kind = socket.SOCK_DGRAM if "DGRAM" in code else socket.SOCK_STREAM
    with socket.socket(type=kind) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
        assert box.error(f"A = {server.getsockname()}; {code}")
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(1)


PROGRAMS = {
    "subprocess": "subprocess.run(['/bin/true'], check=True)",
    "libc": "assert libc.system(b'true') == 0",
    "by descriptor": """
        if (pid := os.fork()) == 0:
            try: os.execve(os.open("/bin/true", 0), ["true"], {})
            finally: os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
    """,
}


@pytest.mark.parametrize("code", PROGRAMS.values(), ids=PROGRAMS)
def test_refusing_process_exec_holds_against_native_code(box, code):
    box.run(code)
    refusing = LanguageRules(api=NameRules(frozenset("*"), frozenset({"process-exec"})))
    box.use(replace(profile(), language=refusing))
    assert box.error(code)
    assert {(r.kind, r.rule) for r in box.refusals} == {("exec", "python-api=ALLOW:process-exec")}


@pytest.mark.parametrize(("argument", "shown"), [("--help", 0), (":lang=en", 1)])
def test_only_matplotlibs_own_try_of_fc_list_is_refused_without_a_denial(box, argument, shown):
    box.run("write('fc-list', '#!/bin/sh'); os.chmod('fc-list', 0o755)")
    assert box.error(f"subprocess.run(['./fc-list', '{argument}'])") == "EACCES"
    assert len(box.refusals) == shown


def test_running_a_file_in_an_exposed_folder_is_a_denial_with_its_rule(box):
    box.run("write('run.sh', '#!/bin/sh\\necho hi'); os.chmod('run.sh', 0o755)")
    assert box.error("subprocess.run('./run.sh')") == "EACCES"
    assert box.refusals[0].rule == f"exec={box.refusals[0].target}"
    assert box.run("sh('sh run.sh')") == "hi\n"
