"""The sensitive functions that `python-api` governs, and what a profile says of each."""

from collections.abc import Collection


def _in(module: str, names: str) -> list[tuple[str, ...]]:
    return [(f"{module}.{name}",) for name in names.split()]


def _shared(modules: str, names: str) -> list[tuple[str, ...]]:
    return [tuple(f"{module}.{name}" for module in modules.split()) for name in names.split()]


def _family(stem: str) -> str:
    return " ".join(stem + form + extra for form in "lv" for extra in ("", "e", "p", "pe"))


# One tuple is one function, under every name that CPython gives it, the usual one first.
# Names from other platforms and versions are kept so that a profile is valid everywhere.
_FUNCTIONS: dict[str, list[tuple[str, ...]]] = {
    "process-exec": [
        *_shared("os posix nt", "system execv execve"),
        *_shared("os posix", "fork forkpty posix_spawn posix_spawnp"),
        *_shared("os nt", "spawnv spawnve startfile"),
        *_in("os", f"popen {_family('exec')} {_family('spawn')}"),
        *_in("subprocess", "Popen run call check_call check_output getoutput getstatusoutput"),
        *_in("pty", "fork spawn"),
        ("_posixsubprocess.fork_exec", "subprocess._fork_exec"),
        ("multiprocessing.Process.start", "multiprocessing.process.BaseProcess.start"),
        ("_winapi.CreateProcess",),
        ("_interpreters.create", "_xxsubinterpreters.create"),
        *_in("_testcapi", "run_in_subinterp run_in_subinterp_with_config"),
        *_in("_testinternalcapi", "create_interpreter run_in_subinterp_with_config"),
    ],
    "process-control": [
        *_shared("os posix nt", "kill abort"),
        *_shared("os posix", "killpg nice setpriority setsid setpgid setpgrp tcsetpgrp"),
        *_shared("os posix", "sched_setaffinity sched_setparam sched_setscheduler"),
        *_shared("signal _signal", "alarm setitimer raise_signal pthread_kill pidfd_send_signal"),
        *_in("resource", "setrlimit prlimit"),
        ("sys.remote_exec",),
    ],
    "privileges": [
        *_shared("os posix", "setuid seteuid setreuid setresuid setgid setegid setregid setresgid"),
        *_shared("os posix", "setgroups initgroups chroot unshare setns"),
        *_shared("os posix nt", "umask"),
    ],
    "threads": [
        ("threading.Thread.start",),
        ("_thread.start_new_thread", "_thread.start_new", "threading._start_new_thread"),
        ("_thread.start_joinable_thread", "threading._start_joinable_thread"),
        ("_thread.interrupt_main",),
        *_shared("threading _thread", "stack_size"),
        *_in("threading", "settrace setprofile"),
    ],
    "native": [
        *_in("ctypes", "CDLL cast string_at wstring_at memoryview_at"),
        *_in("_ctypes", "dlopen dlsym LoadLibrary call_function PyObj_FromPtr"),
        ("sqlite3.Connection.load_extension",),
    ],
    "introspection": [
        *_in("sys", "settrace setprofile _settraceallthreads _setprofileallthreads"),
        *_in("sys", "addaudithook _current_frames"),
        *_in("sys.monitoring", "use_tool_id register_callback"),
        *_in("threading", "settrace_all_threads setprofile_all_threads"),
        *_in("gc", "get_objects get_referrers get_referents"),
        ("importlib.reload",),
        ("faulthandler.enable",),
    ],
    "dynamic-code": _in("builtins", "eval exec compile"),
    "deserialization": [
        *_shared("pickle _pickle", "load loads Unpickler"),
        *_in("pickle", "_load _loads _Unpickler"),
        *_in("marshal", "load loads"),
    ],
}

CATEGORIES = tuple(_FUNCTIONS)
CATEGORY_OF = {
    name: category
    for category, functions in _FUNCTIONS.items()
    for names in functions
    for name in names
}
"""Every valid function name."""

SPELLINGS = {
    names[0]: names
    for functions in _FUNCTIONS.values()
    for names in sorted(functions, key=len)  # A fuller tuple replaces the bare name.
}
"""The usual name of each function, with all of its names."""


def allows(allow: Collection[str], deny: Collection[str], *names: str) -> bool:
    """Judge a function by its names. The most exact entry decides; at a tie, `DENY:`."""
    for level in (names, [CATEGORY_OF[names[0]]], ["*"]):
        if any(entry in deny for entry in level):
            return False
        if any(entry in allow for entry in level):
            return True
    return False


class ApiSet:
    """The functions that a profile allows, by their usual names.

    An allowed function may use others of its category, as `subprocess.run` uses `Popen`,
    unless those are `banned`: denied by their own name.
    """

    def __init__(self, allow: Collection[str], deny: Collection[str]) -> None:
        self.allowed = {name for name, names in SPELLINGS.items() if allows(allow, deny, *names)}
        self.banned = {name for name, names in SPELLINGS.items() if any(n in deny for n in names)}

    def opens(self, category: str) -> bool:
        return any(CATEGORY_OF[name] == category for name in self.allowed)

    def beyond(self, other: "ApiSet") -> str | None:
        indirect = {name for name in other.banned - self.banned if self.opens(CATEGORY_OF[name])}
        return min(self.allowed - other.allowed or indirect, default=None)
