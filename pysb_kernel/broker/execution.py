"""`execve`: which programs may start, and how those outside the floor do.

Landlock was set once, and lets the worker run only the floor and files in memory. So the caller
is given a copy of an allowed program, or for a script a trampoline to its interpreter, and is made
to execute that. A path that is changed after the check can therefore reach nothing closed.
"""

import errno
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.opening import Handlers
from pysb_kernel.broker.paths import Paths, Place, process_in
from pysb_kernel.broker.probes import is_font_probe
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.program_copies import (
    MAX_PATH_BYTES,
    MAX_PROGRAM_BYTES,
    MAX_TOTAL_BYTES,
    NoCopy,
    ProgramCopies,
    original_of,
    sealed,
)
from pysb_kernel.broker.restarts import restart
from pysb_kernel.broker.rules import Refused, Rules, error
from pysb_providers.linux.libc import AT_FDCWD
from pysb_providers.linux.notify import PATH_MAX, Call, as_int
from pysb_providers.linux.trampoline import trampoline

_MAX_INTERPRETERS = 5  # as in Linux
_MAX_RESTARTED = 4096
_BELOW_STACK = 192  # The 128 bytes just below the stack pointer may be in use.
_SHEBANG = re.compile(rb"#![ \t]*([^ \t\n\0]+)[ \t]*([^\n\0]*)")
_PT_INTERP = 3


class Execution:
    def __init__(self, loop: Loop, paths: Paths, access: Access, processes: Processes) -> None:
        self._loop, self._paths, self._access, self._processes = loop, paths, access, processes
        self._copies = ProgramCopies()
        self._launched = False
        #: By thread and the address of its path: the descriptor to run, and who allowed that.
        self._restarted: dict[tuple[int, int], tuple[int, Rules]] = {}

    def handlers(self) -> Handlers:
        return {
            "execve": lambda call, path, argv, *_: self._execute(call, AT_FDCWD, path, argv, None),
            "execveat": lambda call, folder, path, argv, _env, flags, _: self._execute(
                call, folder, path, argv, flags
            ),
            "readlink": lambda call, *args: self._read_link(call, AT_FDCWD, *args),
            "readlinkat": self._read_link,
        }

    def _execute(self, call: Call, folder: int, address: int, argv: int, flags: int | None) -> None:
        if not self._launched:
            self._launched = True
            call.proceed()
            return
        if restarted := self._restarted.get(key := (call.tid, address)):
            # Only now: a signal's handler could have overwritten it.
            call.write(address, b"/proc/self/fd/%d\0" % restarted[0])
            if restarted[1] is self._access.rules:
                if call.proceed():
                    del self._restarted[key]
                return
            del self._restarted[key]
        name = call.read_text(address)
        # The worker's dotfiles are private, but `~/.local/bin/tool` means the person's program.
        persons = self._access.visible.home.settings_behind(name)
        with (
            self._paths.find(call, name := persons, follow=True)
            if persons
            else self._paths.at(call, folder, address, flags or 0)
        ) as place:
            _require_program(place)
            try:
                if not self._access.rules.may_exec:
                    self._ask(call, place.path, "python-api=ALLOW:process-exec")
                if place.held_mode is not None:  # A file in memory, or one that Landlock judges.
                    call.proceed()
                    return
                self._permit(call, place, name and self._paths.absolute(call, folder, name))
            except Refused:
                if is_font_probe(call, place.path, argv):
                    raise error(errno.EACCES) from None
                raise
            if as_int(folder) != AT_FDCWD and not name.startswith("/"):
                name = f"/dev/fd/{as_int(folder)}/{name}".rstrip("/")
            try:
                image = self._image(call, place, name)
                if image is None and persons:
                    image = _trampoline([persons])
            except NoCopy as failure:
                self._refuse(place.path, str(failure))
        if image is None:
            call.proceed()
        else:
            self._run_instead(call, place.path, image, is_at=flags is not None)

    def _permit(self, call: Call, place: Place, named: str) -> None:
        """A rule for a folder covers the links in it, as far as their targets can be read."""
        rules, path = self._access.rules, place.path
        if path in self._access.runnable and not rules.bans_programs:
            return
        with self._paths.find(call, named or path, follow=False) as entry:
            link = entry.path
        if ban := rules.programs.ban_on(path, link):
            self._refuse(path, f"No rule can allow it while the profile has exec: DENY:{ban}")
        if path in self._access.runnable:
            return
        closed = self._access.judge("read", path)
        if closed and not closed.rule:
            raise Refused(closed)
        if closed or not (rules.programs.covers(path) or rules.programs.covers(link)):
            self._ask(call, path, f"exec={path}")

    def _ask(self, call: Call, path: str, rule: str) -> None:
        """One call can lack two rules, and a person's leave for one is none for the other."""
        if not (("run", path) in call.waived and rule in call.waived):
            call.waived += (rule,)
            raise Refused(self._access.rules.refusal("exec", "run", path, rule))

    def _refuse(self, path: str, detail: str) -> NoReturn:
        raise Refused(self._access.rules.refusal("exec", "run", path, None, detail))

    def _image(self, call: Call, place: Place, name: str) -> int | None:
        """Open what to execute in the place of this file. None if Linux can run it as it is."""
        is_runnable = self._access.landlock_knows(place.path)
        if words := _interpreter(place):
            if self._permit_interpreters(call, words[0]) and is_runnable:
                return None
            return _trampoline([*words, name])
        if is_runnable:
            return None
        with _reading(place) as source:
            loader = _loader(source)
            if loader and not self._permit_interpreters(call, loader):
                return _trampoline([loader, place.path])
            total = min(MAX_TOTAL_BYTES, self._access.rules.limits["memory"] or MAX_TOTAL_BYTES)
            most = min(MAX_PROGRAM_BYTES, total)
            if place.status().st_size > most or len(os.fsencode(place.path)) > MAX_PATH_BYTES:
                limits = f"{most:,} bytes, at a path of at most {MAX_PATH_BYTES}"
                self._refuse(place.path, f"It is run from memory, so it may have {limits}")
            if (copy := self._copies.open(place.path, source, total)) is None:
                detail = f"Programs are run from memory, and may have {total:,} bytes together"
                self._refuse(place.path, f"{detail}. End some of those that are running")
            return copy

    def _permit_interpreters(self, call: Call, first: str) -> bool:
        """Return whether the floor has this one, and each that it needs in turn."""
        words, in_floor = [first], True
        for _ in range(_MAX_INTERPRETERS):
            named = self._paths.absolute(call, AT_FDCWD, words[0])
            with self._paths.find(call, named, follow=True) as place:
                _require_program(place)
                self._permit(call, place, named)
                in_floor &= self._access.landlock_knows(place.path)
                if not (words := _interpreter(place)):
                    return in_floor
        raise error(errno.ELOOP)

    def _run_instead(self, call: Call, path: str, image: int, *, is_at: bool) -> None:
        try:
            granted = call.install(image, close_on_exec=True), self._access.rules
        finally:
            os.close(image)

        def change(stack: int) -> dict[int, int]:
            address = (stack - _BELOW_STACK) % 2**64
            self._restarted[call.tid, address] = granted
            if len(self._restarted) > _MAX_RESTARTED:  # Their threads have been killed.
                del self._restarted[next(iter(self._restarted))]
            return {1: address, 4: 0} if is_at else {0: address}

        if not restart(self._loop, call, change):
            self._refuse(path, "This machine forbids ptrace. Run a copy in $TMPDIR")

    def _read_link(
        self, call: Call, folder: int, address: int, buffer: int, size: int, *_: int
    ) -> None:
        """A program finds its libraries and files by /proc/self/exe, so that names the original."""
        path = call.read_text(address) if self._copies.alive and as_int(size) > 0 else ""
        if path.startswith("/proc/") and path.endswith("/exe"):
            with self._paths.entry(call, folder, address) as link:
                is_own = self._processes.is_running(process_in(link.path))
            if is_own and (original := original_of(os.readlink(link.path))):
                text = os.fsencode(original)[: as_int(size)]
                call.write(buffer, text)
                call.succeed(len(text))
                return
        call.proceed()


def _require_program(place: Place) -> None:
    """A call that is bound to fail shows no denial."""
    mode = place.status().st_mode
    if not (stat.S_ISREG(mode) and os.access(place.handle, os.X_OK)):
        raise error(errno.ELOOP if stat.S_ISLNK(mode) else errno.EACCES)


@contextmanager
def _reading(place: Place) -> Iterator[int]:
    with open(place.handle, "rb", buffering=0) as file:
        yield file.fileno()


def _interpreter(place: Place) -> list[str]:
    """The program of a script's first line, with its one argument."""
    try:
        with _reading(place) as source:
            line = _SHEBANG.match(os.read(source, 255))
    except PermissionError:  # It may only be run.
        return []
    return [os.fsdecode(word.rstrip(b" \t")) for word in line.groups() if word] if line else []


def _loader(source: int) -> str | None:
    """The dynamic loader that an ELF file names."""
    header = os.pread(source, 64, 0)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        raise error(errno.ENOEXEC)
    start, count = struct.unpack_from("<Q16xH", header, 32)
    table = os.pread(source, 56 * min(count, 64), start) if header[4] == 2 else b""
    for kind, offset in struct.iter_unpack("<I4xQ40x", table[: len(table) // 56 * 56]):
        if kind == _PT_INTERP:
            return os.fsdecode(os.pread(source, PATH_MAX, offset).partition(b"\0")[0])
    return None


def _trampoline(words: list[str]) -> int:
    return sealed("script", lambda fd: os.write(fd, trampoline(words)))
