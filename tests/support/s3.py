"""A real S3 server that checks signatures, SeaweedFS, on loopback."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
import trustme
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

KEY_ID = "AKIATESTONLY00000001"
KEY = "real/s3+key9f2c7e41b8d05a63c1e7f4a2b9d8c"
#: No client looks for a region or for credentials anywhere else.
CLIENT_ENVIRON = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_SERVICES = ("master", "volume", "filer", "s3")
_PORTS = [*(f"{s}.port{kind}" for s in _SERVICES for kind in ("", ".grpc")), "s3.port.https"]


@dataclass
class S3:
    port: int
    tls_port: int
    #: The certificate of the authority that signed the server's.
    authority: Path
    #: A boto3 client with the real key.
    admin: Any

    def read(self, key: str, bucket: str = "data") -> bytes:
        return self.admin.get_object(Bucket=bucket, Key=key)["Body"].read()

    def keys(self, prefix: str = "") -> list[str]:
        listed = self.admin.list_objects_v2(Bucket="data", Prefix=prefix)
        return [each["Key"] for each in listed.get("Contents", [])]


def _free_ports() -> dict[str, int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        return {name: each.getsockname()[1] for name, each in zip(_PORTS, held, strict=True)}


@contextmanager
def s3_server() -> Iterator[S3]:
    """It has the bucket `data`, and one key that may do everything."""
    program = shutil.which("weed")
    assert program, "SeaweedFS's weed is not on PATH. scripts/test installs it."
    with tempfile.TemporaryDirectory(prefix="s3-") as name:
        folder, ports, authority = Path(name), _free_ports(), trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        issued = authority.issue_cert("localhost", "127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        keys = [{"accessKey": KEY_ID, "secretKey": KEY}]
        owner = {"name": "owner", "credentials": keys, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [owner]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.max": 16,
            "volume.minFreeSpace": "0",
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.cert.file": folder / "server.pem",
            "s3.key.file": folder / "server.pem",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [program, "server", *(f"-{key}={value}" for key, value in options.items())]
        with open(folder / "log", "wb") as log:
            environ = {"HOME": name, "TMPDIR": name}
            process = subprocess.Popen(command, cwd=folder, env=environ, stdout=log, stderr=log)
        try:
            admin = boto3.Session(KEY_ID, KEY, region_name="us-east-1").client(
                "s3",
                endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
                # Under parallel uploads it now and then answers 500, which clients retry.
                config=Config(proxies={}, retries={"total_max_attempts": 5}),
            )
            _make_bucket(admin, process, folder / "log")
            yield S3(ports["s3.port"], ports["s3.port.https"], folder / "ca.pem", admin)
        finally:
            process.kill()
            process.wait()
            for port in ports.values():  # It makes these whatever it is told.
                for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    left.unlink()


def _make_bucket(admin: Any, process: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not admin.list_buckets()["Buckets"]:
                admin.create_bucket(Bucket="data")
            admin.put_object(Bucket="data", Key="ready", Body=b"yes")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    raise AssertionError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
