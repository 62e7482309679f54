"""Ordinary tools work in a writable folder as they do unconfined, and show no denial."""

import pytest

from tests.support.confined import Box, profile

TOOLS = {
    "pandas": """
        import pandas
        pandas.DataFrame({"a": [1, 2]}).to_csv("a.csv.gz")
        assert pandas.read_csv("a.csv.gz").a.sum() == 3
    """,
    "sqlite with WAL": """
        import sqlite3
        first, second = sqlite3.connect("a.db"), sqlite3.connect("a.db")
        assert first.execute("pragma journal_mode=wal").fetchone() == ("wal",)
        first.executescript("create table t as select 7; vacuum")
        assert second.execute("select * from t").fetchone() == (7,)
    """,
    "memory map": """
        write("mapped", "abc")
        with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            memory[:1] = b"X"
        assert open("mapped").read() == "Xbc"
    """,
    "shutil": """
        import shutil
        os.makedirs("tree/a/b"); write("tree/a/f"); os.symlink("f", "tree/a/link")
        os.utime("tree/a/f", (5, 5)); os.setxattr("tree/a/f", "user.a", b"1")
        shutil.copytree("tree", "copy", symlinks=True)
        assert (os.stat("copy/a/f").st_mtime, os.getxattr("copy/a/f", "user.a")) == (5, b"1")
        shutil.unpack_archive(shutil.make_archive("packed", "gztar", "copy"), "unpacked")
        shutil.move("copy", TMP); shutil.rmtree("tree"); shutil.rmtree(TMP + "/copy")
        assert os.path.exists("unpacked/a/f") and not os.path.exists("tree")
    """,
    "tempfile and replace": """
        import tempfile
        for folder in (None, "."):
            tempfile.TemporaryDirectory(dir=folder).cleanup()
            with tempfile.TemporaryFile(dir=folder) as file:
                os.fchmod(file.fileno(), 0o400)
            with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".", delete=False) as file:
                file.write("new")
        write("target"); os.replace(file.name, "target")
        assert open("target").read() == "new"
    """,
    "naming an unnamed file": """
        fd = os.open(".", os.O_TMPFILE | os.O_WRONLY); os.write(fd, b"whole")
        call("linkat", -100, b"/proc/self/fd/%d" % fd, -100, b"named", 0x400)
        assert open("named").read() == "whole"
    """,
    "local import": """
        write("helper.py", "value = 5"); sys.path.append(os.getcwd())
        import helper
        assert helper.value == 5 and os.listdir("__pycache__")
    """,
    "names that are not UTF-8": """
        write(b"caf\\xe9"); assert b"caf\\xe9" in os.listdir(b".")
    """,
    "process pools": """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        for method in ("fork", "spawn", "forkserver"):
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                assert list(pool.map(abs, [-1, -2, 3])) == [1, 2, 3]
    """,
    "manager and shared memory": """
        from multiprocessing import Manager, shared_memory
        with Manager() as manager:
            assert manager.list([1])[0] == 1
        block = shared_memory.SharedMemory(create=True, size=8); block.buf[0] = 9
        assert (again := shared_memory.SharedMemory(block.name)).buf[0] == 9
        block.unlink()
    """,
    "asyncio": """
        import asyncio
        async def main():
            await asyncio.to_thread(time.sleep, 0)
            path = TMP + "/server"
            await asyncio.start_unix_server(lambda _, out: (out.write(b"hi"), out.close()), path)
            reader, writer = await asyncio.open_unix_connection(path)
            child = await asyncio.create_subprocess_exec("sleep", "60"); child.kill()
            return await reader.read(), await child.wait()
        assert asyncio.run(main()) == (b"hi", -9)
    """,
    "matplotlib": """
        import io, matplotlib.figure
        (figure := matplotlib.figure.Figure()).gca().set_title("a")
        figure.savefig(image := io.BytesIO())
        assert image.getvalue().startswith(b"\\x89PNG")
        assert os.listdir(os.path.expanduser("~/.cache/matplotlib"))
    """,
    "pty": """
        import pexpect
        assert pexpect.run("sh -c 'test -t 0 && echo hi >/dev/tty'") == b"hi\\r\\n"
    """,
    "shell": """
        assert sh("for i in $(seq 40); do echo a | cat | cat; done | wc -l") == "40\\n"
        assert sh("bash -c 'cat <(echo a) >/dev/stdout 2>/dev/null'") == "a\\n"
        assert sh("mkfifo pipe; echo b >pipe & cat pipe; wait") == "b\\n"
        sh("mkdir x; cp -a /bin/true x; tar cf x.tar x; rm -r x; tar xf x.tar; ls -l x; nice true")
    """,
    "a program in the private tmp": """
        assert sh("cp /bin/echo $TMPDIR && $TMPDIR/echo hi") == "hi\\n"
    """,
    "psutil": """
        import psutil
        child = subprocess.Popen(["sleep", "60"])
        assert child.pid in [process.pid for process in psutil.Process().children()]
        assert psutil.virtual_memory().total and psutil.cpu_count()
        psutil.Process(child.pid).kill(); child.wait()
    """,
    "creating files under a hail of signals": """
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        try:
            for number in range(300):
                open(f"{TMP}/{number}", "x").close()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    """,
}


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("work")) as box:
        yield box


@pytest.mark.parametrize("code", TOOLS.values(), ids=TOOLS)
def test_an_ordinary_tool_works_with_no_denial(box, code):
    box.use(profile(rw=[box.folder]))
    box.run(code)
    assert box.refusals == []
