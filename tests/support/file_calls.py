"""Makes a list of file calls and notes what each gave. This text also runs as a cell.

A step is the name of a method of `Calls`, then its arguments. In a path, `@` stands for the root
of the tree, so that equal trees in different places give equal outcomes.
"""

import contextlib
import errno
import os
import stat

#: Earlier times were set by a test. Later ones come from the clock, and differ between runs.
CLOCK_TIMES_NS = 10**18


def facts(status):
    """What two equal files have in common."""
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    changed = status.st_mtime_ns if status.st_mtime_ns < CLOCK_TIMES_NS else "now"
    return stat.filemode(status.st_mode), status.st_nlink, size, changed


class Calls:
    """The last file that was opened stays open, whatever becomes of its name."""

    mkdir, rmdir, unlink, rename = os.mkdir, os.rmdir, os.unlink, os.rename
    symlink, truncate, chmod = os.symlink, os.truncate, os.chmod

    def __init__(self, root):
        self._root = root
        self.start = os.open(".", os.O_RDONLY)
        self.fd = os.dup(self.start)

    def make(self, step):
        name, *words = step
        arguments = [w.replace("@", self._root) if isinstance(w, str) else w for w in words]
        try:
            return "ok", getattr(self, name)(*arguments)
        except OSError as error:
            return errno.errorcode[error.errno], None

    def open(self, path, flags, mode=0o766):
        numbers = [getattr(os, f"O_{flag}") for flag in flags.split()]
        replaced, self.fd = self.fd, os.open(path, sum(numbers), mode)
        os.close(replaced)
        return self.fstat()

    create = open

    def read(self):
        return os.read(self.fd, 9)

    def write(self, data):
        return os.write(self.fd, data)

    def fstat(self):
        return facts(os.fstat(self.fd))

    def link(self, source, path, follow):
        # Only with a descriptor does Python call linkat, which can follow.
        os.link(source, path, src_dir_fd=self.start, follow_symlinks=follow)

    def utime(self, path, time_ns, follow):
        os.utime(path, ns=(time_ns, time_ns), follow_symlinks=follow)

    def stat(self, path):
        return facts(os.stat(path))

    def lstat(self, path):
        return facts(os.lstat(path))

    def readlink(self, path):
        return os.readlink(path).replace(self._root, "@")

    def listdir(self, path):
        return sorted(os.listdir(path))


@contextlib.contextmanager
def calls_in(root):
    with contextlib.chdir(f"{root}/work"):
        calls, umask = Calls(root), os.umask(0o027)
        try:
            yield calls
        finally:
            os.umask(umask)
            os.close(calls.fd)
            os.close(calls.start)


def outcomes_of(steps, root):
    with calls_in(root) as calls:
        return [calls.make(step) for step in steps]
