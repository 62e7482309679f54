"""Signed transfers through the gateway, against boto3 with the real key in ipykernel.

The server is SeaweedFS on loopback. Times are taken inside the cell.
"""

import io
import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.harness import Ratio, interleave
from tests.support.kernels import Kernel, kernel_in
from tests.support.s3 import CLIENT_ENVIRON, KEY, s3_server

BULK_BYTES = 500 * 10**6
UPLOAD_BYTES = 100 * 10**6
ROUNDS = 5

CLIENT = """
import io, time, boto3

clients = {scheme: boto3.client("s3", endpoint_url=url) for scheme, url in urls.items()}

def download(scheme, key, size, times=1):
    start = time.perf_counter()
    for _ in range(times):
        body = clients[scheme].get_object(Bucket="data", Key=key)["Body"]
        assert sum(map(len, body.iter_chunks(2**20))) == size
    return time.perf_counter() - start

def upload(scheme, size):
    file, start = io.BytesIO(bytes(size)), time.perf_counter()
    clients[scheme].upload_fileobj(file, "data", "team/uploaded")
    return time.perf_counter() - start
"""


def _gateway_peak_megabytes(kernel: Kernel) -> float:
    children = psutil.Process(kernel.process.pid).children()
    (gateway,) = (each for each in children if "aws" in each.cmdline())
    status = Path(f"/proc/{gateway.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def measure() -> Iterator[Ratio]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(s3_server())
        tenth = random.Random(0).randbytes(BULK_BYTES // 10)
        server.admin.put_object(Bucket="data", Key="team/tenth", Body=tenth)
        server.admin.upload_fileobj(io.BytesIO(tenth * 10), "data", "team/large")
        server.admin.put_object(Bucket="data", Key="team/small", Body=b"hello")
        host = f"127.0.0.1:{server.port},{server.tls_port}"
        profile = {
            "extends": "notebook",
            "env": CLIENT_ENVIRON,
            "net": [{"host": host, "paths": ["/data/team/*"]}],
            "secrets": {"AWS_SECRET_ACCESS_KEY": {"hosts": [host], "sign": "aws"}},
        }
        config = folder / "profiles.yaml"
        config.write_text(json.dumps({"version": 1, "default": "s3", "profiles": {"s3": profile}}))
        env = CLIENT_ENVIRON | {
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_CA_BUNDLE": str(server.authority),
            "no_proxy": "*",
            "XDG_STATE_HOME": str(folder / "state"),
        }
        ours = stack.enter_context(kernel_in(folder, config, env=env))
        peer = stack.enter_context(kernel_in(folder, name="python3", env=env))
        urls = {
            "HTTPS": f"https://127.0.0.1:{server.tls_port}",
            "HTTP": f"http://127.0.0.1:{server.port}",
        }
        for kernel in (ours, peer):
            assert kernel.run(f"urls = {urls}{CLIENT}").ok
            assert kernel.run(f"[download(each, 'team/tenth', {len(tenth)}) for each in urls]").ok
        before = _gateway_peak_megabytes(ours)

        def compare(name: str, code: str, target: float | None) -> Ratio:
            samplers = (lambda: float(ours.run(code).result), lambda: float(peer.run(code).result))
            mine, theirs = interleave(*samplers, rounds=ROUNDS)
            return Ratio(name, mine, theirs, target)

        for scheme in urls:
            code = f"download({scheme!r}, 'team/large', {BULK_BYTES})"
            yield compare(f"500 MB signed download by {scheme}", code, 2.5)
        name = "gateway's peak memory after those, against after 50 MB"
        yield Ratio(name, _gateway_peak_megabytes(ours), before, 1.2, "MB")
        yield compare("100 MB multipart upload by HTTPS", f"upload('HTTPS', {UPLOAD_BYTES})", None)
        yield compare("200 small objects by HTTPS", "download('HTTPS', 'team/small', 5, 200)", None)
        name = "gateway's peak memory after all, against after 50 MB"
        yield Ratio(name, _gateway_peak_megabytes(ours), before, None, "MB")
