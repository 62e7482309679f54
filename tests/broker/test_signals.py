"""A signal neither repeats a call, nor loses its result, nor doubles its question.

tests/providers/test_old_linux.py runs these again where Linux does not see to that.
"""

import asyncio
import os
import shutil
import signal
import time

import pytest

from tests.support.confined import Box, profile

ROUNDS = int(os.environ.get("PYSB_TEST_STORM_ROUNDS", "150"))

PRELUDE = """
def storm(restarts, seconds=0.0003):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, not restarts)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds * SLOWNESS)

def calm():
    signal.setitimer(signal.ITIMER_REAL, 0)

def retried(name, *args):
    "EINTR must mean that nothing was done."
    while True:
        try:
            return call(name, *args)
        except InterruptedError:
            pass

def descriptors():
    return sorted(os.listdir("/proc/self/fd"))

HERE = -100
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("work")) as box:
        box.run(f"SLOWNESS = {os.environ.get('PYSB_TEST_SLOWNESS', 1)}\n{PRELUDE}")
        yield box


@pytest.fixture(autouse=True)
def fresh(box, tmp_path):
    box.use(profile())
    box.run(f"D = {os.fsencode(tmp_path)!r}; N = {ROUNDS}")
    yield
    box.run("calm()")


def idle(box, seconds=0.1):
    box.wait(asyncio.sleep(seconds))


def ask(box, code):
    box.answer = box.loop.create_future()
    box.send(code)
    box.until(lambda: box.refusals)


@pytest.mark.parametrize("restarts", [True, False])
def test_each_change_to_files_is_made_once_in_a_storm(box, tmp_path, restarts):
    box.use(profile(rw=[tmp_path]))
    code = f"""
        before, mask = descriptors(), signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        storm({restarts})
        for n in range(N):
            a, b = D + b"/a%d" % n, D + b"/b%d" % n
            fd = retried("openat", HERE, a, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
            os.write(fd, b"%d" % n)
            os.close(fd)
            retried("renameat2", HERE, a, HERE, b, 1)
            retried("mkdirat", HERE, a, 0o700)
            try:
                retried("mkdirat", HERE, a, 0o700)
                raise AssertionError("the same call again was given the old answer")
            except FileExistsError:
                retried("unlinkat", HERE, a, 0x200)
        calm()
        descriptors() == before, list(signal.pthread_sigmask(signal.SIG_SETMASK, mask))
    """
    assert box.run(code) == [True, [signal.SIGUSR2]]
    made = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert made == {f"b{n}": str(n) for n in range(ROUNDS)}


def test_no_connection_or_descriptor_is_lost_in_a_storm(box):
    code = """
        before, heard = descriptors(), []
        storm(True)
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(TMP + "/server")
            server.listen()
            for n in range(N):
                with socket.socket(socket.AF_UNIX) as client:
                    address = struct.pack("H", socket.AF_UNIX) + TMP.encode() + b"/server"
                    retried("connect", client.fileno(), address, len(address))
                    client.send(b"%d" % n)
                    with server.accept()[0] as accepted:
                        heard.append(int(accepted.recv(9)))
        calm()
        descriptors() == before, heard
    """
    assert box.run(code) == [True, list(range(ROUNDS))]


def test_threads_in_a_storm_each_get_their_own_answers(box, tmp_path):
    box.use(profile(rw=[tmp_path]))
    code = """
        def create(name):
            for n in range(N // 3):
                path = D + b"/%s%d" % (name, n)
                fd = retried("openat", HERE, path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
                os.write(fd, os.path.basename(path))
                os.close(fd)
        storm(True)
        threads = [threading.Thread(target=create, args=[name]) for name in (b"x", b"y", b"z")]
        for thread in threads:
            thread.start()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        for thread in threads:
            thread.join()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    """
    box.run(code)
    made = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert len(made) == ROUNDS // 3 * 3 and list(made) == list(made.values())


def test_no_signal_is_lost(box, tmp_path):
    box.use(profile(rw=[tmp_path]))
    box.run("""
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGRTMIN, lambda *_: None)
        signal.set_wakeup_fd(writer)
    """)
    box.send("""
        while not os.path.exists(D + b"/stop"):
            os.close(retried("openat", HERE, D + b"/a", os.O_CREAT | os.O_EXCL, 0o600))
            retried("unlinkat", HERE, D + b"/a", 0)
        signal.set_wakeup_fd(-1)
        len(os.read(reader, 2**16))
    """)
    for _ in range(ROUNDS):
        os.kill(box.pid, signal.SIGRTMIN)
        time.sleep(0.001)
    (tmp_path / "stop").touch()
    assert box.receive() == {"value": ROUNDS}


@pytest.mark.parametrize("allowed", [True, False])
def test_a_question_is_asked_once_in_a_storm(box, tmp_path, allowed):
    (tmp_path / "secret").write_text("hidden")
    ask(box, "storm(True); os.read(call('openat', HERE, D + b'/secret', 0), 9).decode()")
    idle(box)
    box.answer.set_result(allowed)
    reply = box.receive()
    assert reply.get("value", reply.get("error")) == ("hidden" if allowed else "EACCES")
    assert box.shown() == [("read", f"{tmp_path}/secret")]
    box.answer = False
    assert box.error("call('openat', HERE, D + b'/secret', 0)") == "EACCES"


def test_a_question_outlasts_a_stop_and_signals_that_are_ignored(box, tmp_path):
    ask(box, "call('mkdirat', HERE, D + b'/new', 0o700)")
    for signum in (signal.SIGWINCH, signal.SIGSTOP, signal.SIGCONT, signal.SIGCHLD):
        os.kill(box.pid, signum)
        idle(box, 0.06)
    box.answer.set_result(True)
    assert box.receive() == {"value": 0}
    assert box.shown() == [("create", f"{tmp_path}/new")] and (tmp_path / "new").is_dir()


def test_a_process_ends_at_a_fatal_signal_while_it_waits_for_a_person(box):
    ask(box, "pid = os.fork() or (libc.mkdir(D + b'/new', 0), os._exit(0))\nos.waitpid(pid, 0)[1]")
    with open(f"/proc/{box.pid}/task/{box.pid}/children") as children:
        os.kill(int(children.read()), signal.SIGTERM)
    assert box.receive() == {"value": signal.SIGTERM}
    if not box.answer.done():
        box.answer.set_result(False)


def test_a_program_that_is_allowed_once_starts_once(box, tmp_path):
    shutil.copy(shutil.which("echo"), tmp_path / "echo")
    box.use(profile(ro=[tmp_path]))
    box.answer = True
    assert box.run("subprocess.check_output([D + b'/echo', 'ran'], text=True)") == "ran\n"
    assert box.shown() == [("run", f"{tmp_path}/echo")] * len({r.rule for r in box.refusals})
    box.answer = False
    assert box.error("subprocess.check_output([D + b'/echo', 'ran'])") == "EACCES"


def test_a_signal_to_its_own_group_is_sent_once_beside_a_parked_copy(box):
    token = box.wait(box.confinement.park([box.fork().pid]))
    code = """
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        signal.siginterrupt(signal.SIGUSR1, False)
        call("kill", 0, int(signal.SIGUSR1)), time.sleep(0.01), heard
    """
    assert box.run(code) == [0, None, [1]]
    box.wait(box.confinement.discard(token))


def test_a_storm_does_not_save_a_descriptor_from_being_revoked(box, tmp_path):
    box.use(profile(rw=[tmp_path]))
    box.run("fds = [os.open(D + b'/%d' % n, os.O_CREAT | os.O_WRONLY) for n in range(40)]")
    box.run("storm(True, 0.001)")
    box.use(profile(), revoke=True)
    code = """
        os.close(call("openat", HERE, b"/etc/passwd", 0))
        [libc.write(fd, b"x", 1) for fd in fds]
    """
    assert box.run(code) == [-1] * 40
