"""Measures private and shared memory, in RAM or swap. Mapped files do not count."""

from collections.abc import Mapping

from pysb_kernel.broker import procfs
from pysb_kernel.broker.procfs import Stat
from pysb_providers.linux.libc import syscall

_KCMP_VM = 1


class MemoryUse:
    def __init__(self, running: Mapping[int, Stat], in_files: int) -> None:
        """`in_files` is the size of the shared memory that has a descriptor or a name."""
        self._running, self._in_files = running, in_files
        self._threads = {
            pid: procfs.live_thread(pid) if stat.state == "Z" else pid
            for pid, stat in running.items()
        }
        self._statuses = {pid: procfs.fields(f"{tid}/status") for pid, tid in self._threads.items()}

    def bounds(self) -> tuple[int, int]:
        """Quick: as if the processes shared all that they could, and as if they shared nothing."""
        sizes = [_resident(status) for status in self._statuses.values()] or [(0, 0)]
        private, shared = zip(*sizes, strict=True)
        least = max(private) + max(self._in_files, *shared)
        return least, sum(private) + max(self._in_files, sum(shared))

    def exact(self) -> int:
        """Slow: count once each page that forked processes share."""
        sizes = [self._share(pid) for pid in self._running.keys() - self._borrowers()] or [(0, 0)]
        private, shared = zip(*sizes, strict=True)
        return max(self.bounds()[0], int(sum(private) + max(self._in_files, sum(shared))))

    def _share(self, pid: int) -> tuple[int, int]:
        share = procfs.fields(f"{self._threads[pid]}/smaps_rollup")
        if "Pss" not in share:
            return _resident(procfs.fields(f"{self._threads[pid]}/status"))
        tables = procfs.kilobytes(self._statuses[pid], "VmPTE")
        private = procfs.kilobytes(share, "Pss_Anon", "SwapPss") + tables
        return private, procfs.kilobytes(share, "Pss_Shmem")

    def _borrowers(self) -> set[int]:
        """The children that run in their parents' own memory, between vfork and exec."""
        pairs = [(pid, s.parent) for pid, s in self._running.items() if s.parent in self._running]
        try:
            return {
                pid for pid, parent in pairs if not syscall("kcmp", pid, parent, _KCMP_VM, 0, 0)
            }
        except OSError:
            size = {pid: stat.resident for pid, stat in self._running.items()}
            return set([pid for pid, parent in pairs if size[pid] == size[parent]][:1])


def _resident(status: dict[str, str]) -> tuple[int, int]:
    private = procfs.kilobytes(status, "RssAnon", "VmSwap", "VmPTE")
    return private, procfs.kilobytes(status, "RssShmem")
