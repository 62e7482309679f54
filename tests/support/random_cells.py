"""Seeded cells that change files in every way that undo must take back, and a look at the tree."""

import os
import stat

PRELUDE = """
import contextlib, ctypes, mmap, os, shutil, sqlite3, subprocess, tempfile
held, maps, count, database = [], [], 0, None
def put(path, text, how="w"):
    with open(path, how) as file:
        file.write(text)
def exchange(one, other):
    ctypes.CDLL(None).renameat2(-100, one.encode(), -100, other.encode(), 2)
def by_way_of_tmp(path, text):
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write(text)
    shutil.move(file.name, path)
def mapped(path):
    with open(path, "r+b") as file:
        maps.append(mmap.mmap(file.fileno(), 0))
def insert(text):
    global database
    if database is None:
        database = sqlite3.connect("rows.db")
        database.execute("pragma journal_mode=wal")
        database.execute("pragma synchronous=off")
        database.execute("create table if not exists rows (text)")
    with database:
        database.execute("insert into rows values (?)", [text])
def variables():
    rows = database and database.execute("select text from rows").fetchall()
    return [count, len(held), len(maps), rows]
"""

FILES = ("a", "b", "c", "big", "one/a", "one/b", "two/a", "one/in/a", "two/in/b")
FOLDERS = ("one", "two", "one/in", "two/in")
#: {f} and {g} are files, {d} and {e} folders, {t} a text and {n} a small number.
_STATEMENTS = (
    "put({f}, {t})",
    "put({f}, {t})",
    "put({f}, {t}, 'a')",
    "put({f}, {t}, 'r+')",
    "put('big', {t} * 150_000)",
    "os.truncate({f}, {n})",
    "os.replace({f}, {g})",
    "put('new', {t}); os.replace('new', {f})",
    "by_way_of_tmp({f}, {t})",
    "shutil.move({f}, tempfile.mkdtemp())",
    "shutil.move({d}, tempfile.mkdtemp())",
    "os.remove({f})",
    "os.makedirs({d})",
    "os.makedirs({d})",
    "os.rename({d}, {e})",
    "exchange({f}, {g})",
    "shutil.rmtree({d})",
    "shutil.copy2({f}, {g})",
    "os.chmod({f}, 0o400 + 0o44 * {n} % 0o400)",
    "os.chmod({d}, 0o750 + {n} % 8)",
    "os.symlink(os.path.abspath({f}), {g})",
    "os.link({f}, {g})",
    "held.append(open({f}, 'ab', buffering=0))",
    "held.append(open({f}, 'r+b', buffering=0))",
    "held and held[{n} % len(held)].write({t}.encode())",
    "held and held[{n} % len(held)].write({t}.encode())",
    "held and held.pop().close()",
    "mapped({f})",
    "maps and maps[-1].size() and maps[-1].__setitem__(0, 65 + {n})",
    "maps and maps[-1].size() and maps[-1].__setitem__(0, 97 + {n})",
    "insert({t})",
    "insert({t})",
    "subprocess.run(['sh', '-c', 'exec 2>&-; echo $0 >> $1; rm -f $2', {t}, {f}, {g}])",
)


def fill(folder):
    (folder / "one/in").mkdir(parents=True)
    for name in ("a", "b", "one/a", "one/in/a"):
        (folder / name).write_text(f"first {name}\n")
    (folder / "big").write_bytes(bytes(range(256)) * 5000)


def random_cell(random):
    lines = ["count += 1"]
    for statement in random.choices(_STATEMENTS, k=random.randint(1, 5)):
        f, g, d, e = (repr(random.choice(names)) for names in (FILES, FILES, FOLDERS, FOLDERS))
        text, number = repr(f"{random.getrandbits(32):08x}"), random.randrange(20)
        filled = statement.format(f=f, g=g, d=d, e=e, t=text, n=number)
        lines.append(f"with contextlib.suppress(OSError, ValueError): {filled}")
    return "\n".join(lines)


def tree_of(folder):
    """Each path's mode, with a file's bytes or a link's target."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders + files):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, folder)] = (oct(mode), content)
    return found
