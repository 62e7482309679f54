"""A real PostgreSQL for tests and benchmarks, on loopback and on a Unix socket."""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
import trustme

PASSWORD = "real pässword 7f3a/9c+e1"
USER = pwd.getpwuid(os.getuid()).pw_name
# `owner` is a superuser, so that nothing but the gateway stands in the way of a write.
_LOGINS = f"""
local template1 "{USER}" peer
local all admin trust
local all all scram-sha-256
host all hashed all md5
host all clear all password
hostnossl all secure all reject
host all all all scram-sha-256
"""
_ROLES = f"""
CREATE ROLE owner SUPERUSER LOGIN PASSWORD '{PASSWORD}';
CREATE ROLE "{USER}" LOGIN;
CREATE ROLE secure LOGIN PASSWORD '{PASSWORD}';
CREATE ROLE clear LOGIN PASSWORD '{PASSWORD}';
SET password_encryption = md5;
CREATE ROLE hashed LOGIN PASSWORD '{PASSWORD}';
"""


@dataclass(frozen=True)
class Postgres:
    port: int
    #: It has the socket, and the server may write there.
    folder: Path
    programs: Path
    #: Who signed its certificate, as PEM. No host trusts that by itself.
    authority: str

    def connect(self) -> psycopg.Connection[Any]:
        where = {"host": str(self.folder), "port": self.port, "dbname": "postgres"}
        return psycopg.connect(**where, user="admin", autocommit=True)


@contextmanager
def postgres_server() -> Iterator[Postgres]:
    programs = Path(max(glob.glob("/usr/lib/postgresql/*/bin")))
    # PostgreSQL refuses to run as root.
    user: dict[str, Any] = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder, key = Path(name), Path(name, "key.pem")
        authority = trustme.CA()
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(key)
        key.chmod(0o600)
        for path in (folder, key) if user else ():
            shutil.chown(path, "nobody")
        create = [programs / "initdb", "-N", "-U", "admin", "-E", "UTF8", "--no-locale"]
        subprocess.run([*create, folder / "data"], check=True, capture_output=True, **user)
        (folder / "data/pg_hba.conf").write_text(_LOGINS)
        settings = {"port": port, "ssl": "on", "ssl_cert_file": key, "ssl_key_file": key}
        settings |= {"max_prepared_transactions": 2, "autovacuum": "off"}
        serve = [programs / "postgres", "-F", "-D", folder / "data", "-h", "127.0.0.1", "-k", name]
        serve += [f"--{setting}={value}" for setting, value in settings.items()]
        ready = [programs / "pg_isready", "-q", "-h", name, "-p", str(port), "-U", "admin"]
        with subprocess.Popen(serve, stderr=subprocess.DEVNULL, **user) as process:
            try:
                while subprocess.run(ready).returncode:
                    assert process.poll() is None
                    time.sleep(0.05)
                server = Postgres(port, folder, programs, authority.cert_pem.bytes().decode())
                with server.connect() as admin:
                    admin.execute(_ROLES)
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)
