"""A package index on loopback, and the packages that the tests put in it."""

import base64
import io
import os
import tarfile
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.network import tcp_server, web

PASSWORD = "pw-7f3a9c1d2b4a6f8e"

#: A build backend with no needs. The code of a test goes in front of it.
_BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy({wheel!r}, folder).rpartition("/")[2]
"""
_PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def wheel(name, version="1.0", needs=(), files=()):
    """Its file name and its bytes. Its module has `VERSION`, and a command of the same name."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    contents = {
        f"{name}.py": f"VERSION = {version!r}\ndef main(): print('ran', VERSION)",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {one}\n" for one in needs),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        **dict(files),
    }
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*contents, f"{info}/RECORD"))
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path, text in contents.items():
            archive.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl", data.getvalue()


def source_tree(name, build_code=""):
    """The files of a package whose build runs this code."""
    file, data = wheel(name)
    backend = build_code + _BACKEND.format(wheel=file)
    return {"pyproject.toml": _PROJECT.encode(), "backend.py": backend.encode(), file: data}


def source_archive(name, build_code=""):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for path, content in source_tree(name, build_code).items():
            member = tarfile.TarInfo(f"{name}-1.0/{path}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return f"{name}-1.0.tar.gz", data.getvalue()


@contextmanager
def package_index(folder, tls=None):
    def publish(file, data):
        (page := folder / "simple" / file.partition("-")[0]).mkdir(parents=True, exist_ok=True)
        (page / file).write_bytes(data)

    with tcp_server(web(folder), tls=tls) as site:
        host = f"127.0.0.1:{site.port}"
        yield SimpleNamespace(host=host, url=f"http://{host}/simple", publish=publish, site=site)


def logins_seen(index):
    tokens = (headers.get("Authorization", "") for _, _, headers in index.site.requests)
    return {base64.b64decode(token.removeprefix("Basic ")).decode() for token in tokens}


def without_the_users_indexes(root):
    """The host's variables, with a home and a state of the test's own."""
    own = ("PIP_", "UV_", "HF_", "TORCH_", "NLTK_", "HUGGINGFACE_")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(own)}
    kept = {k: v for k, v in kept.items() if not k.lower().endswith("_proxy")}
    (root / "home").mkdir(exist_ok=True)
    places = {"HOME": "home", "XDG_STATE_HOME": "state", "XDG_CONFIG_HOME": "home/.config"}
    return kept | {k: str(root / v) for k, v in places.items()} | {"PIP_CONFIG_FILE": os.devnull}


class Person:
    """Answers each question, and remembers it."""

    def __init__(self, answer="once"):
        self.answer, self.asked = answer, []

    def __call__(self, denial):
        self.asked.append(denial)
        return None if denial.kind == "net" else self.answer  # No test leaves the machine.

    def take(self):
        asked, self.asked = self.asked, []
        return asked
