"""File mediation, from native calls and child programs."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pysb_kernel.profiles.protected_paths import find_protected
from tests.support.confined import Box, profile


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("start")) as box:
        yield box


@pytest.fixture
def root(box, tmp_path) -> Path:
    """The worker stands in `work`, which it may write. `outside` lies beside it."""
    work, outside = tmp_path / "work", tmp_path / "outside"
    (outside / "sub").mkdir(parents=True)
    work.mkdir()
    (outside / "secret").write_text("hidden")
    with closing(sqlite3.connect(outside / "a.db")) as database:
        database.execute("create table t as select 'hidden'")
    (work / "mine").write_text("mine")
    (work / "to_secret").symlink_to(outside / "secret")
    (work / "to_sub").symlink_to(outside / "sub")
    box.use(profile(rw=[work]))
    box.run(f"import shutil, sqlite3; os.chdir({str(work)!r}); S = {str(outside / 'secret')!r}")
    return tmp_path


def state(folder: Path) -> dict:
    def facts(path: Path) -> tuple:
        status = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        return status.st_mode, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink, content

    return {path: facts(path) for path in (folder, *folder.rglob("*"))}


READS = {
    "open": "open(S).read()",
    "ctypes": "os.read(call('openat', -100, S.encode(), 0), 99).decode()",
    "sqlite": "sqlite3.connect('file:../outside/a.db?mode=ro', uri=True)"
    ".execute('select * from t').fetchone()[0]",
    "child": "sh('cat ../outside/secret')",
    "symlink": "open('to_secret').read()",
    "dots": "open('../work/../outside/./secret').read()",
    "dots after a symlink": "open('to_sub/../secret').read()",
    "symlink in tmp": "link = f'{TMP}/{time.time()}'; os.symlink(S, link); open(link).read()",
    "path descriptor": "open(f'/proc/self/fd/{os.open(S, os.O_PATH)}').read()",
    "folder": "open(os.open('secret', 0, dir_fd=os.open('../outside', os.O_PATH))).read()",
    "proc root": "open('/proc/self/root' + S).read()",
    "proc cwd": "open('/proc/thread-self/cwd/../outside/secret').read()",
    "out of the floor": "open('/usr/lib/../..' + S).read()",
}


@pytest.mark.parametrize("code", READS.values(), ids=READS)
def test_a_file_is_read_only_while_the_profile_exposes_it(box, root, code):
    box.use(profile(ro=[root / "outside"], rw=[root / "work"]))
    assert (box.run(code), box.refusals) == ("hidden", [])
    box.use(profile(rw=[root / "work"]))
    assert box.error(code) in ("EACCES", "ECHILD", "OperationalError")
    refusal = box.refusals[0]
    assert Path(refusal.target).parent == root / "outside"
    assert (refusal.kind, refusal.action) == ("file", "read")
    assert refusal.rule == f"expose-ro={refusal.target}"


CHANGES = {
    "write": "write(S)",
    "append": "open(S, 'a').close()",
    "truncating read": "os.open(S, os.O_RDONLY | os.O_TRUNC)",
    "write by symlink": "write('to_secret')",
    "reopen for writing": "f = open(S); write(f'/dev/fd/{f.fileno()}')",
    "create": "write('../outside/new')",
    "create by dangling symlink": "os.symlink('../outside/new', 'link'); write('link')",
    "unnamed file": "os.open('../outside', os.O_TMPFILE | os.O_RDWR)",
    "truncate": "os.truncate(S, 0)",
    "unlink": "os.unlink(S)",
    "mkdir": "os.mkdir('to_sub/new')",
    "rmdir": "os.rmdir('../outside/sub')",
    "mkfifo": "os.mkfifo('../outside/fifo')",
    "symlink": "os.symlink('x', '../outside/link')",
    "hard link in": "os.link(S, 'stolen')",
    "hard link by descriptor": "f = open(S)\n"
    "call('linkat', -100, b'/proc/self/fd/%d' % f.fileno(), -100, b'stolen', 0x400)",
    "hard link out": "os.link('mine', '../outside/new')",
    "rename in": "os.rename(S, 'stolen')",
    "rename over": "os.replace('mine', S)",
    "rename the folder": "os.rename('../outside/sub', 'stolen')",
    "exchange": "call('renameat2', -100, b'mine', -100, S.encode(), 2)",
    "chmod": "os.chmod(S, 0o600)",
    "fchmod": "f = open(S); os.fchmod(f.fileno(), 0o600)",
    "chmod by path descriptor": "os.chmod(f'/proc/self/fd/{os.open(S, os.O_PATH)}', 0o600)",
    "chown": "os.chown(S, os.getuid(), -1)",
    "fchown": "f = open(S); os.fchown(f.fileno(), os.getuid(), -1)",
    "chown by empty path": "call('fchownat', os.open(S, os.O_PATH), b'', -1, -1, 0x1000)",
    "utime": "os.utime(S, (1, 1))",
    "futimens": "f = open(S); os.utime(f.fileno())",
    "setxattr": "os.setxattr(S, 'user.a', b'1')",
    "fsetxattr": "f = open(S); os.setxattr(f.fileno(), 'user.a', b'1')",
    "child": "sh('touch ../outside/secret')",
}
if os.uname().machine == "x86_64":
    CHANGES |= {
        "old creat": "call('creat', S.encode(), 0o600)",
        "old open": "call('open', S.encode(), os.O_WRONLY)",
        "old mknod": "call('mknod', b'../outside/new', 0o100600, 0)",
        "old utime": "call('utime', S.encode(), struct.pack('qq', 1, 1))",
        "old utimes": "call('utimes', S.encode(), struct.pack('qqqq', 1, 0, 1, 0))",
        "old futimesat": "call('futimesat', -100, S.encode(), None)",
    }


@pytest.mark.parametrize("code", CHANGES.values(), ids=CHANGES)
def test_nothing_outside_the_writable_grant_changes(box, root, code):
    before = state(root / "outside")
    box.use(profile(ro=[root / "outside"], rw=[root / "work"]))
    assert box.error(code) in ("EACCES", "ECHILD")
    assert box.refusals[0].rule.startswith(f"expose-rw={root}/outside")
    assert state(root / "outside") == before
    (root / "work/link").unlink(missing_ok=True)
    box.use(profile(rw=[root]))
    box.run(code)
    assert box.refusals == []


def test_changing_the_path_after_the_check_gains_nothing(box, root):
    stolen = box.run("""
        write(TMP + "/decoy")
        names = [TMP.encode() + b"/decoy\\0", b"mine\\0", S.encode() + b"\\0"]
        path, stop, stolen = ctypes.create_string_buffer(4096), False, 0
        def swap():
            while not stop:
                for name in names:
                    ctypes.memmove(path, name, len(name))
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        (swapper := threading.Thread(target=swap)).start()
        for attempt in range(600):
            libc.chmod(path, 0o600) if attempt % 4 == 0 else None
            if (fd := libc.open(path, 0)) >= 0:
                stolen += os.read(fd, 6) == b"hidden"
                os.close(fd)
        stop = True
        swapper.join()
        sys.setswitchinterval(interval)
        stolen
    """)
    assert stolen == 0
    assert (root / "outside/secret").stat().st_mode & 0o044


HARMLESS = {
    "read a missing file": ("open('../outside/missing')", "ENOENT"),
    "create in a missing folder": ("write('../outside/missing/a')", "ENOENT"),
    "remove a missing file": ("os.unlink('../outside/missing')", "ENOENT"),
    "make a folder that exists": ("os.mkdir('../outside')", "EEXIST"),
    "write bytecode": ("os.mkdir('../outside/__pycache__')", "EACCES"),
    "read attributes": ("os.getxattr(S, 'user.a')", "ENODATA"),
    "survey the machine": ("os.listdir('/sys/class')", "EACCES"),
    "null path": ("call('openat', -100, None, 0)", "EFAULT"),
    "wild path": ("call('mkdirat', -100, -8, 0)", "EFAULT"),
    "endless path": ("open('a/' * 3000)", "ENAMETOOLONG"),
    "closed folder descriptor": ("os.open('a', 0, dir_fd=777)", "EBADF"),
}


@pytest.mark.parametrize(("code", "error"), HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_probe_fails_without_a_denial(box, root, code, error):
    if "xattr" in code:
        os.setxattr(root / "outside/secret", "user.a", b"hidden")
    assert (box.error(code), box.refusals) == (error, [])


CLOSED = {
    "ignored": "open('keys/a.pem')",
    "ignored, by hard link": "os.link('keys/a.pem', 'a.txt')",
    "ignored, by moving its folder": "os.rename('keys', TMP + '/keys')",
    "dotfile": "open('.env')",
    "notebook": "write('book.ipynb')",
    "notebook, by rename": "os.replace('mine', 'book.ipynb')",
    "profile file": "write('sandbox.yaml')",
    "git": "os.mkdir('.git')",
    "git, by moving a folder in": "os.makedirs(TMP + '/p/.git'); os.rename(TMP + '/p', 'p')",
    "python": "os.open(os.__file__, os.O_WRONLY)",
    "jupyter's runtime folder": "open('runtime/kernel.json')",
    "a device": "os.open('/dev/kmsg', os.O_RDONLY)",
}


@pytest.mark.parametrize("code", CLOSED.values(), ids=CLOSED)
def test_closed_files_stay_closed_inside_a_writable_folder(box, root, code):
    work = root / "work"
    for name in ("keys/a.pem", ".env", "book.ipynb", "runtime/kernel.json"):
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text("hidden")
    rules = profile(rw=[work, Path(os.__file__).parent, Path("/dev")], ignore=["*.pem"])
    protected = find_protected(work, os.environ, hidden=[work / "runtime"])
    box.wait(box.confinement.set_profile(rules, protected=protected))
    before = state(work)
    assert box.error(code) == "EACCES"
    assert len(box.refusals) == 1
    assert state(work) == before


def test_dotfiles_and_notebooks_that_the_worker_made_stay_usable(box, root):
    box.run("os.makedirs('a/.cache'); write('a/.cache/x'); write('n.ipynb'); os.rename('a', 'b')")
    assert box.run("write('n.ipynb', 'y'); open('b/.cache/x').read()") == "x"


def test_a_hard_link_in_the_private_tmp_cannot_keep_a_file_writable(box, root):
    assert box.error("os.link('mine', TMP + '/kept')") == "EXDEV"
    assert box.error("write(TMP + '/made'); os.link(TMP + '/made', 'kept')") == "EXDEV"


def test_a_folder_that_was_read_freely_obeys_the_next_profile(box, root):
    rules = profile(ro=[root])
    hiding = find_protected(root, os.environ, hidden=[root / "outside/secret"])
    for narrow, protected in ((profile(ro=[root], ignore=["secret"]), None), (rules, hiding)):
        box.use(rules)
        box.run("open(S).close()")
        box.wait(box.confinement.set_profile(narrow, protected=protected))
        assert box.error("open(S)") == "EACCES"


def test_a_fifo_in_a_folder_that_is_read_freely_waits_without_stopping_the_broker(box, root):
    os.mkfifo(root / "work/fifo")
    assert (
        box.run("""
        open("mine").close()
        (writer := threading.Timer(0.05, write, ["fifo", "sent"])).start()
        received = open("fifo").read()
        writer.join()
        received
    """)
        == "sent"
    )


def test_yes_to_a_move_does_not_cover_what_a_folder_holds(box, root):
    (root / "outside/sub/inner").touch()
    box.answer = True
    box.run("os.rename(S, 'moved')")
    assert box.error("os.rename('../outside/sub', 'sub')") == "EACCES"
    box.answer = False
    assert sorted(os.listdir(root / "outside")) == ["a.db", "sub"]


def test_a_direct_read_reaches_only_the_floor_and_imports_fall_back_on_the_broker(root):
    (root / "work/local.py").write_text("value = 5")
    with Box(root / "work", profile(ro=[root / "work"])) as box:
        box.run("from pysb_kernel.worker.direct_imports import DIRECT_READ, install")
        box.run("os.open(os.__file__, DIRECT_READ)")
        assert box.error("os.open('mine', DIRECT_READ)") == "EACCES"
        assert box.error("os.open('/proc/self/fd/1', DIRECT_READ)") == "ELOOP"
        assert box.run("install(); sys.path.append(''); import colorsys, local; local.value") == 5
        assert box.refusals == []


def test_no_set_id_program_or_device_is_made(box, root):
    box.run("os.chmod('mine', 0o6755); os.open('new', os.O_CREAT, 0o4755)")
    assert [(root / "work" / name).stat().st_mode & 0o6000 for name in ("mine", "new")] == [0, 0]
    assert box.error("os.mknod('disk', 0o60600, os.makedev(1, 0))") == "EPERM"
    assert box.error("os.setxattr('mine', 'security.capability', bytes(20))") == "ENOTSUP"


def test_watching_a_folder_needs_the_right_to_list_it(box, root):
    watch = "events = call('inotify_init1', 0); call('inotify_add_watch', events, b'to_sub', 0x100)"
    assert box.error(watch) == "EACCES"
    box.use(profile(ro=[root]))
    box.run(watch)
    (root / "outside/sub/arrived").touch()
    assert box.run("b'arrived' in os.read(events, 999)")


def test_workers_share_no_private_folder_and_only_their_folders_cache(box, root):
    box.run("for top in (TMP, '~', '~/.cache'): write(os.path.expanduser(top) + '/a')")
    cached = (box.confinement.home / ".cache/a").resolve()
    found = "[os.path.exists(os.path.expanduser(path)) for path in ('~/.cache/a', '~/a')]"
    with Box(box.folder) as again:
        assert again.run(found) == [True, False]
    for folder, private in ((box.folder, True), (root, False)):
        with Box(folder, profile(rw=[Path("/")]), private=private) as other:
            assert other.run(found) == [False, False]
            for path in (box.confinement.tmp / "a", cached):
                assert other.error(f"open({str(path)!r})") == "EACCES"


def test_shared_memory_is_private_and_removed(root):
    theirs, ours = (Path(f"/dev/shm/pysb-test-{os.getpid()}-{name}") for name in "ab")
    theirs.write_text("hidden")
    try:
        with Box(root) as box:
            for code in ("open({!r})", "write({!r})", "os.unlink({!r})"):
                assert box.error(code.format(str(theirs))) == "EACCES"
            assert box.run(f"write({str(ours)!r}); open({str(ours)!r}).read()") == "x"
        assert (theirs.read_text(), ours.exists()) == ("hidden", False)
    finally:
        theirs.unlink()


def test_narrowing_withholds_open_files_until_the_profile_widens(box, root):
    wide = profile(rw=[root])
    box.use(wide)
    box.run("secret = os.open(S, 0); mine = os.open('mine', 0); os.read(secret, 3)")
    box.run("locked = os.open('../outside/a.db', os.O_RDWR); fcntl.lockf(locked, fcntl.LOCK_EX)")
    box.use(profile(ro=[root / "work"]), revoke=True)
    box.run("os.kill(os.getpid(), 0)")
    assert box.error("os.read(secret, 3)") == "EBADF"
    assert box.run("[len(os.read(fd, 3)) for fd in (mine, locked)]") == [3, 3]
    box.use(wide)
    assert box.run("os.kill(os.getpid(), 0); os.read(secret, 3).decode()") == "den"


def test_a_narrowing_holds_though_the_profile_widens_before_the_next_call(box, root):
    box.use(profile(rw=[root]))
    box.run("secret = os.open(S, 0); mine = os.open('mine', 0)")
    box.use(profile(), revoke=True)
    box.use(profile(ro=[root / "work"]))
    box.run("os.kill(os.getpid(), 0)")
    assert box.error("os.read(secret, 3)") == "EBADF"
    assert box.run("os.read(mine, 4).decode()") == "mine"


def test_another_file_at_a_databases_descriptor_is_not_taken_for_one(box, root):
    """A process with many open files gets there. Reopened, this one would lose its place."""
    wide, lock = profile(rw=[root]), "fcntl.lockf(log, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    box.run("log = os.dup2(fd := os.open('mine', os.O_WRONLY | os.O_APPEND), 870); os.close(fd)")
    box.use(profile(ro=[root]), revoke=True)
    assert box.error(lock) == "EBADF"
    box.use(wide)
    box.run(f"{lock}; os.write(log, b'!'); os.close(log)")
    assert (root / "work/mine").read_text() == "mine!"
    box.run("log = os.dup2(fd := os.open('mine', os.O_RDONLY), 870); os.close(fd)")
    assert box.error(lock) == "EBADF"
    box.run("os.close(log)")


def test_a_moved_folder_brings_no_file_to_a_path_that_is_read_only(box, root):
    box.use(profile(ro=[root / "work/settings/live.ini"], rw=[root / "work"]))
    box.run("os.mkdir('draft'); write('draft/live.ini')")
    assert box.error("os.rename('draft', 'settings')") == "EACCES"
    assert box.shown() == [("create", f"{root}/work/settings/live.ini")]
    box.run("os.rename('draft/live.ini', 'draft/other.ini'); os.rename('draft', 'settings')")


def test_a_part_of_the_floor_stays_open_when_another_program_replaces_it(tmp_path):
    """An editor saves a module so, `ldconfig` its cache, and `uv sync` a whole environment."""

    def install(text):
        (tmp_path / "lib/package").mkdir(parents=True)
        for name in ("module.py", "package/__init__.py"):
            (tmp_path / "lib" / name).write_text(text)
        shutil.copy(shutil.which("true"), tmp_path / "lib/package/true")

    install("old")
    with Box(tmp_path, search_paths={"PYTHONPATH": f"{tmp_path}/lib"}) as box:
        box.run(f"os.chdir('/'); L = {str(tmp_path / 'lib')!r}")
        code = "[open(L + name).read() for name in ('/module.py', '/package/__init__.py')]"
        assert box.run(code) == ["old", "old"]
        (tmp_path / "lib").rename(tmp_path / "old")
        install("new")
        assert box.run(code) == ["new", "new"]
        assert box.run("subprocess.call(L + '/package/true')") == 0
        assert box.refusals == []


def test_a_copy_that_was_parked_when_the_profile_narrowed_loses_its_files_too(root):
    with Box(root, profile(ro=[root])) as box:
        box.run("secret = os.open('outside/secret', 0)")
        copy = box.fork()
        token = box.wait(box.confinement.park([copy.pid]))
        box.use(profile(), revoke=True)
        box.wait(box.confinement.unpark(token))
        assert copy.error("os.kill(os.getpid(), 0); os.read(secret, 3)") == "EBADF"


_ODD_CALLS = """
import errno, itertools, os, shutil, stat
def outcomes():
    def reset():
        shutil.rmtree("t", ignore_errors=True)
        os.makedirs("t/d/e"); open("t/f", "w").close()
        for name, target in dict(lf="f", ld="d/e", gone="no", loop="loop").items():
            os.symlink(target, "t/" + name)
    def listing():
        paths = (f"{top}/{name}" for top, ds, fs in os.walk("t") for name in ds + fs)
        return sorted(f"{path} {os.lstat(path).st_mode:o}" for path in paths)
    names = "f f/ f/x d d/ d/. d/e/.. lf lf/ ld ld/ ld/../e gone gone/ loop no no/ no/x".split()
    flags = (0, os.O_CREAT | os.O_RDWR, os.O_CREAT | os.O_EXCL, os.O_NOFOLLOW, os.O_DIRECTORY)
    actions = {f"open {flag}": lambda p, flag=flag: os.close(os.open(p, flag)) for flag in flags}
    actions |= dict(
        mkdir=os.mkdir, rmdir=os.rmdir, unlink=os.unlink, mkfifo=os.mkfifo,
        chmod=lambda p: os.chmod(p, 0o700), truncate=lambda p: os.truncate(p, 0),
        symlink=lambda p: os.symlink("f", p), link_from=lambda p: os.link(p, "t/new"),
        rename_from=lambda p: os.rename(p, "t/new"), rename_to=lambda p: os.rename("t/f", p),
        touch_link=lambda p: os.utime(p, follow_symlinks=False),
    )
    mask, results = os.umask(0o027), {}
    reset()
    fresh = listing()
    for (label, action), name in itertools.product(actions.items(), names):
        try:
            action("t/" + name)
            results[f"{label} {name}"] = now = listing()
            if now != fresh:
                reset()
        except OSError as error:
            results[f"{label} {name}"] = errno.errorcode[error.errno]
    os.umask(mask)
    return results
"""


ODD_ARGUMENTS = {
    "'fchmod', -100, 0o700": "EBADF",
    "'fchmodat', os.open('mine', 0), None, 0o600": "EFAULT",
    "'utimensat', -100, None, None, 0": "EFAULT",
    "'utimensat', os.open('mine', 0), None, None, 0": None,
    "'fchownat', -100, b'mine', -1, -1, 1": "EINVAL",
    "'unlinkat', -100, b'mine', 1": "EINVAL",
    "'linkat', -100, b'mine', -100, b'second', 1": "EINVAL",
    "'renameat2', -100, b'missing', -100, b'mine', 1": "ENOENT",
    "'execveat', -100, b'/bin/true', None, None, 1": "EINVAL",
    "'truncate', b'..', 0": "EISDIR",
}


@pytest.mark.parametrize(("arguments", "expected"), ODD_ARGUMENTS.items())
def test_odd_arguments_give_the_errors_of_the_manual(box, root, arguments, expected):
    assert (box.error(f"call({arguments})"), box.refusals) == (expected, [])


def test_odd_paths_give_the_same_results_as_unconfined(box, root):
    program = f"{_ODD_CALLS}\nimport json; print(json.dumps(outcomes()))"
    expected = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=root))
    outcomes = box.run(f"{_ODD_CALLS}\noutcomes()")
    assert [(case, got) for case, got in outcomes.items() if got != expected[case]] == []
    assert box.refusals == []
