"""boto3, s3fs and pyarrow against a real S3 server, with a key that the worker never has."""

import base64
import hashlib
import random
import zlib
from types import SimpleNamespace

import psutil
import pytest

from tests.gateway.test_process import gateways
from tests.gateway.test_secrets import holds
from tests.support.network import open_session, value_of
from tests.support.s3 import CLIENT_ENVIRON, KEY, KEY_ID, s3_server
from tests.support.signing import CHUNKS, chunked, signed

CLIENTS = """
import hashlib, io, os, random, socket, boto3, botocore.config, pyarrow.fs, requests, s3fs

class Boto3:
    def __init__(self, url):
        config = botocore.config.Config(signature_version="s3v4")
        self.s3 = boto3.client("s3", endpoint_url=url, config=config)
    def list(self, prefix):
        listed = self.s3.list_objects_v2(Bucket="data", Prefix=prefix + "/")
        return ["data/" + each["Key"] for each in listed.get("Contents", [])]
    def read(self, key):
        self.s3.download_fileobj("data", key, file := io.BytesIO())
        return file.getvalue()
    def write(self, key, data):
        self.s3.upload_fileobj(io.BytesIO(data), "data", key)
    def copy(self, old, new):
        self.s3.copy_object(Bucket="data", Key=new, CopySource={"Bucket": "data", "Key": old})
    def delete(self, key):
        self.s3.delete_objects(Bucket="data", Delete={"Objects": [{"Key": key}]})

class S3fs:
    def __init__(self, url):
        self.fs = s3fs.S3FileSystem(
            endpoint_url=url, use_listings_cache=False, default_block_size=5 * 2**20
        )
    def list(self, prefix):
        return self.fs.ls("data/" + prefix)
    def read(self, key):
        return self.fs.cat_file("data/" + key)
    def write(self, key, data):
        with self.fs.open("data/" + key, "wb") as file:
            file.write(data)
    def copy(self, old, new):
        self.fs.cp_file("data/" + old, "data/" + new)
    def delete(self, key):
        self.fs.rm("data/" + key)

class Arrow:
    def __init__(self, url):
        self.fs = pyarrow.fs.S3FileSystem(endpoint_override=url, region="us-east-1")
    def list(self, prefix):
        return [i.path for i in self.fs.get_file_info(pyarrow.fs.FileSelector("data/" + prefix))]
    def read(self, key):
        with self.fs.open_input_file("data/" + key) as file:
            return file.read()
    def write(self, key, data):
        with self.fs.open_output_stream("data/" + key) as file:
            file.write(data)
    def copy(self, old, new):
        self.fs.copy_file("data/" + old, "data/" + new)
    def delete(self, key):
        self.fs.delete_file("data/" + key)
"""
ODD_NAME = "year=2020 a+b&é%41~(1);x.csv"
each_client = pytest.mark.parametrize("client", ["Boto3", "S3fs", "Arrow"])


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with s3_server() as server:
        before = set(psutil.Process().children(recursive=True))
        server.admin.put_object(Bucket="data", Key="other/private", Body=b"private")
        host = f"127.0.0.1:{server.port},{server.tls_port}"
        bucket = {"host": host, "paths": ["/data", "/data/"]}
        team = [
            {"host": host, "paths": ["/data/team/*"]},
            bucket | {"query": {"prefix": "team/*"}},
            bucket | {"query": {"delete": ""}},
        ]
        profiles = {
            name: {
                "env": CLIENT_ENVIRON,
                "net": net,
                "secrets": {"AWS_SECRET_ACCESS_KEY": {"hosts": [host], **sign}},
                "on-denial": "fail",
            }
            for name, net, sign in [
                ("team", team, {"sign": "aws"}),
                ("all", [host], {"sign": "aws"}),
                ("unsigned", [host], {}),
            ]
        }
        environ = {"SSL_CERT_FILE": str(server.authority), "AWS_SECRET_ACCESS_KEY": KEY}
        urls = {
            "http": f"http://127.0.0.1:{server.port}",
            "https": f"https://127.0.0.1:{server.tls_port}",
        }
        with open_session(tmp_path_factory.mktemp("aws"), profiles, environ, "team") as session:
            value_of(session, CLIENTS)
            placeholder = value_of(session, "os.environ['AWS_SECRET_ACCESS_KEY']")
            yield SimpleNamespace(**locals())


@pytest.mark.parametrize("size", [12 * 10**6, pytest.param(10**8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheme", ["http", "https"])
@each_client
def test_a_client_uploads_lists_and_reads_in_its_prefix(world, client, scheme, size):
    folder = f"team/{client}-{scheme}-{size}"
    key = f"{folder}/{ODD_NAME}"
    code = f"""store = {client}({world.urls[scheme]!r})
store.write({key!r}, random.Random(1).randbytes({size}))
store.list({folder!r}), hashlib.md5(store.read({key!r})).hexdigest()"""
    data = random.Random(1).randbytes(size)
    assert value_of(world.session, code) == ([f"data/{key}"], hashlib.md5(data).hexdigest())
    assert world.server.read(key) == data
    assert "-" in world.server.admin.head_object(Bucket="data", Key=key)["ETag"]  # In parts.


@each_client
def test_a_client_copies_and_deletes_in_its_prefix(world, client):
    old, new = f"team/{client}/{ODD_NAME}", f"team/{client}/new"
    code = f"""store = {client}({world.urls["https"]!r})
store.write({old!r}, b'small'); store.copy({old!r}, {new!r}); store.delete({old!r})"""
    value_of(world.session, code)
    assert world.server.read(new) == b"small" and old not in world.server.keys("team/")


@pytest.mark.parametrize(
    "call",
    [
        "list('other')",
        "read('other/private')",
        "write('other/new', b'new')",
        "copy('other/private', 'team/taken')",
        "delete('other/spare')",
    ],
)
@each_client
def test_another_prefix_is_refused_and_works_once_allowed(world, client, call):
    world.server.admin.put_object(Bucket="data", Key="other/spare", Body=b"spare")
    for key in ("other/new", "team/taken"):
        world.server.admin.delete_object(Bucket="data", Key=key)
    code, before = f"{client}({world.urls['http']!r}).{call}", world.server.keys()
    result = world.session.run(code)
    assert not result.ok and {denial.action for denial in result.denials} == {"request"}
    assert world.server.keys() == before
    value_of(world.session, code, "all")


def test_the_server_rejects_a_placeholders_signature(world):
    code = f"Boto3({world.urls['http']!r}).list('team')"
    assert "SignatureDoesNotMatch" in str(world.session.run(code, profile="unsigned").error)


def test_a_presigned_url_works_in_the_worker_and_holds_no_real_signature(world):
    code = f"""place = {{'Bucket': 'data', 'Key': 'team/presigned'}}
sign = Boto3({world.urls["http"]!r}).s3.generate_presigned_url
requests.put(sign('put_object', place), data=b'sent').raise_for_status()
url = sign('get_object', place)
requests.get(url).text"""
    assert value_of(world.session, code) == "sent"
    assert value_of(world.session, "requests.get(url).status_code", "unsigned") == 403


@pytest.mark.parametrize("has_trailer", [False, True])
def test_the_server_accepts_chunks_that_were_signed_again(world, has_trailer):
    pieces, key = [b"a" * 2**16, b"b" * 2**16, b"end"], f"team/chunks-{has_trailer}"
    data, trailer = b"".join(pieces), b""
    headers = {
        "x-amz-content-sha256": CHUNKS + "-TRAILER" * has_trailer,
        "x-amz-decoded-content-length": str(len(data)),
        "content-encoding": "aws-chunked",
    }
    if has_trailer:
        headers["x-amz-trailer"] = "x-amz-checksum-crc32"
        trailer = b"x-amz-checksum-crc32:" + base64.b64encode(zlib.crc32(data).to_bytes(4))
    host, body = f"127.0.0.1:{world.server.port}", chunked(pieces, trailer)
    request = signed(world.placeholder, host, f"PUT /data/{key}", headers, body, key_id=KEY_ID)
    code = f"""with socket.create_connection(('127.0.0.1', {world.server.port})) as line:
    line.sendall({request!r})
    status = line.makefile().readline()
status"""
    assert value_of(world.session, code) == "HTTP/1.1 200 OK\n"
    assert world.server.read(key) == data


def test_a_call_for_the_bucket_does_not_pass_for_one_on_an_object(world):
    host, before = f"127.0.0.1:{world.server.port}", world.server.keys("other/")
    for path in ("/data/team/", "/data/team/a"):
        for line in (f"GET {path}?list-type=2", f"GET {path}?versions", f"GET {path}"):
            request = signed(world.placeholder, host, line, {"connection": "close"}, key_id=KEY_ID)
            code = f"""with socket.create_connection(('127.0.0.1', {world.server.port})) as line:
    line.sendall({request!r})
    reply = line.makefile('rb').read()
reply"""
            result = world.session.run(code)
            reply = result.unwrap()
            assert bool(result.denials) == ("?" in line) == reply.startswith(b"HTTP/1.1 403")
            assert b"other/" not in reply and b"SignatureDoesNotMatch" not in reply, line
    assert world.server.keys("other/") == before


def test_the_key_is_nowhere_in_the_workers_memory(world):
    world.server.admin.put_object(Bucket="data", Key="team/key", Body=KEY.encode())
    for client in ("Boto3", "S3fs", "Arrow"):
        code = f"{client}({world.urls['https']!r}).read('team/key')"
        assert value_of(world.session, code) == b"*" * len(KEY)
    others = set(psutil.Process().children(recursive=True)) - world.before - set(gateways())
    assert any(holds(process.pid, world.placeholder.encode()) for process in others)
    assert not any(holds(process.pid, KEY.encode()) for process in others)
    assert any(holds(process.pid, KEY.encode()) for process in gateways())
