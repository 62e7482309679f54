"""How much room the machine and the cgroups leave, read from a made-up cgroup tree."""

import pytest

from pysb_kernel.broker.headroom import Room, least_room

MB = 10**6
V1 = {
    "memory.limit_in_bytes": 80 * MB,
    "memory.usage_in_bytes": 75 * MB,
    "memory.stat": f"inactive_file 1\ntotal_inactive_file {5 * MB}\ntotal_active_file {2 * MB}",
}
V2 = {
    "memory.max": 80 * MB,
    "memory.high": "max",
    "memory.current": 75 * MB,
    "memory.stat": f"anon 9\ninactive_file {5 * MB}\nactive_file {2 * MB}",
}
TREES = {
    "version 2": (b"0::/user/kernel", "user/kernel", V2),
    "a limit above our own cgroup": (b"0::/user/kernel", "user", V2),
    "memory.high": (b"0::/", "", V2 | {"memory.max": "max", "memory.high": 80 * MB}),
    "version 1": (b"5:cpu:/\n4:memory:/job\n0::/", "memory/job", V1),
    "version 1 in a container": (b"4:memory:/docker/abc", "memory", V1),
}


@pytest.mark.parametrize(("membership", "folder", "files"), TREES.values(), ids=TREES)
def test_cached_files_are_room_and_an_eighth_is_kept_free(tmp_path, membership, folder, files):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (tmp_path / folder / name).write_text(f"{text}\n")
    assert least_room(str(tmp_path), membership) == Room(left=2 * MB, reserve=10 * MB)
