"""Runs a notebook on one kernel, and records what each cell showed and which files it changed.

python -m tests.support.notebook_run KERNEL NOTEBOOK RECORD

Start it in new network and mount namespaces, with HOME set to a folder that holds the notebook.
"""

import fcntl
import hashlib
import json
import socket
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.kernels import DENIAL, kernel_in

# The last line seeds each generator that numpy would seed from the system.
SEED = """
__import__("random").seed(0)
__import__("numpy").random.seed(0)
__import__("numpy").random.bit_generator.randbits = __import__("random").Random(0).getrandbits
"""
UNSHOWN = ("status", "execute_input")


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this network is not our own"
    set_flags, up = 0x8914, 0x1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def protect_packages():
    """ipykernel is not confined, and one tutorial copies a file into an installed package."""
    for folder in sys.path:
        if folder.endswith("site-packages"):
            subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], check=True)


def code_of(notebook):
    cells = json.loads(notebook.read_bytes())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return [source for source in sources if source.strip()]


def stamps_under(home):
    """Leave out caches: bytecode, and the home folder's dotted names, which the sandbox diverts."""
    tops = [top for top in home.iterdir() if not top.name.startswith(".")]
    paths = [*tops, *(path for top in tops if top.is_dir() for path in top.rglob("*"))]
    paths = [path for path in paths if "__pycache__" not in path.parts]
    return {path: 0 if path.is_dir() else path.lstat().st_mtime_ns for path in paths}


def content_of(path):
    """Describe a file part by part, so that a date in one part does not excuse the others."""
    if not path.is_file():
        return "folder" if path.is_dir() else "deleted"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return {name: text_or_hash(archive.read(name)) for name in archive.namelist()}
    return text_or_hash(path.read_bytes())


def text_or_hash(data):
    try:
        return data.decode()
    except UnicodeDecodeError:
        return hashlib.sha256(data).hexdigest()


def record_of(ran):
    """How a stream is cut into messages, and mixed with the other, is a matter of timing."""
    outputs, denials, streams = [], {}, {}
    for message in ran.messages:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            streams[content["name"]] = streams.get(content["name"], "") + content["text"]
        elif not kind.startswith("comm") and DENIAL in content.get("data", {}):
            denials[content["data"][DENIAL]["id"]] = content["data"][DENIAL]
        elif kind not in UNSHOWN:
            outputs += [{"type": "streams", **streams}] if streams else []
            buffers = [text_or_hash(bytes(buffer)) for buffer in message["buffers"]]
            outputs.append({"type": kind, **content, "buffers": buffers})
            streams = {}
    outputs += [{"type": "streams", **streams}] if streams else []
    reply = {key: ran.content.get(key) for key in ("status", "execution_count", "payload")}
    return {"result": {**reply, "outputs": outputs}, "denials": list(denials.values())}


def run(kernel_name, notebook):
    home, records = Path.home(), []
    with kernel_in(notebook.parent, name=kernel_name) as kernel:
        seeded = kernel.run(SEED, silent=True)
        assert seeded.ok, seeded.content
        before = stamps_under(home)
        for source in code_of(notebook):
            request = kernel.client.execute(source, allow_stdin=False, stop_on_error=False)
            record = record_of(kernel.finish(request))
            after = stamps_under(home)
            changed = sorted(path for path in before | after if before.get(path) != after.get(path))
            record["result"]["files"] = {str(p.relative_to(home)): content_of(p) for p in changed}
            records.append({"source": source, **record})
            before = after
    return records


if __name__ == "__main__":
    bring_up_loopback()
    protect_packages()
    Path(sys.argv[3]).write_text(json.dumps(run(sys.argv[1], Path(sys.argv[2])), indent=1))
