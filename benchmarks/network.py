"""Traffic through the gateway, against the same client in ipykernel.

The server is on loopback, in a process of its own. No network is faster, so none shows the
gateway's cost more. Times are taken inside the cell.
"""

import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.harness import Ratio, interleave
from tests.support.kernels import Kernel, kernel_in
from tests.support.network import SECRET, Authority, tcp_server, web

BULK_BYTES = 500 * 10**6
ROUNDS = 7

CLIENT = """
import os, time, requests

def download(url, size):
    start = time.perf_counter()
    with requests.get(f"{url}/bytes?{size}", stream=True) as reply:
        assert sum(map(len, reply.iter_content(2**20))) == size
    return time.perf_counter() - start

def many(get, url, count):
    headers = {"Authorization": "Bearer " + os.environ.get("KEY", "none")}
    start = time.perf_counter()
    for _ in range(count):
        assert get(url, headers=headers).text == "hello"
    return time.perf_counter() - start
"""


def _serve(folder: Path, parent: Connection) -> None:
    with tcp_server(web()) as clear, tcp_server(web(), tls=Authority(folder).context()) as secure:
        parent.send((clear.port, secure.port))
        parent.recv()


@contextmanager
def _servers(folder: Path) -> Iterator[tuple[int, int]]:
    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(folder, far))
    process.start()
    try:
        yield near.recv()
    finally:
        near.send("stop")
        process.join()


def _peak_megabytes(kernel: Kernel) -> float:
    status = Path(f"/proc/{kernel.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def measure() -> Iterator[Ratio]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        clear, secure = stack.enter_context(_servers(folder))
        http, https = f"http://localhost:{clear}", f"https://localhost:{secure}"
        hosts = [f"localhost:{clear}", f"localhost:{secure}"]
        profiles = {
            "plain": {"extends": "notebook", "net": hosts},
            "intercepted": {
                "extends": "notebook",
                "net": [{"host": host, "methods": ["GET"], "paths": ["/*"]} for host in hosts],
                "secrets": {"KEY": {"hosts": hosts}},
            },
        }
        config = folder / "profiles.yaml"
        config.write_text(json.dumps({"version": 1, "profiles": profiles}))
        trusted = str(folder / "test-ca.pem")
        env = {"SSL_CERT_FILE": trusted, "REQUESTS_CA_BUNDLE": trusted, "KEY": SECRET}
        env |= {"no_proxy": "*", "XDG_STATE_HOME": str(folder / "state")}
        ours = stack.enter_context(kernel_in(folder, config, env=env))
        peer = stack.enter_context(kernel_in(folder, name="python3", env=env))
        for kernel in (ours, peer):
            assert kernel.run(CLIENT).ok

        def timed(profile: str, code: str) -> float:
            return float(ours.run(f"%%sandbox {profile}\n{code}").result)

        def compare(name: str, profile: str, code: str, target: float | None) -> Ratio:
            samplers = (lambda: timed(profile, code), lambda: float(peer.run(code).result))
            mine, theirs = interleave(*samplers, rounds=ROUNDS)
            return Ratio(name, mine, theirs, target)

        for profile, target in (("plain", 1.2), ("intercepted", 2.5)):
            for label, url in (("HTTPS", https), ("HTTP", http)):
                name = f"500 MB download by {label}, {profile}"
                yield compare(name, profile, f"download({url!r}, {BULK_BYTES})", target)
        kept_alive = f"many(requests.Session().get, {https!r}, 1000)"
        yield compare("1,000 kept-alive requests, intercepted", "intercepted", kept_alive, 1.5)
        yield compare("1,000 kept-alive requests, plain", "plain", kept_alive, None)
        fresh = f"many(requests.get, {http!r}, 200)"
        yield compare("200 requests on new connections, plain", "plain", fresh, None)

        before = _peak_megabytes(ours)
        for profile in profiles:
            timed(profile, f"download({https!r}, 2 * 10**9)")
        name = "host's peak memory after 2 GB streams, against before"
        yield Ratio(name, _peak_megabytes(ours), before, 1.05, "MB")
