"""Turns the arguments of `pip` or `uv pip` into an order, with each file of requirements read."""

import argparse
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import NoReturn
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement

from pysb_kernel.policy.packages import FLAGS, VALUED, Order

_SPELLINGS = {
    "--upgrade": ["-U"],
    "--ignore-installed": ["-I"],
    "--force-reinstall": ["--reinstall"],
    "--no-deps": ["--no-dependencies"],
    "--quiet": ["-q"],
    "--verbose": ["-v"],
    "--index-url": ["-i", "--default-index"],
    "--extra-index-url": ["--index"],
    "--find-links": ["-f"],
    "--editable": ["-e"],
    "--constraint": ["-c", "--constraints"],
    "--config-settings": ["-C", "--config-setting"],
    "--timeout": ["--default-timeout"],
}
#: They change nothing in a layer.
_IDLE_FLAGS = """
-y --yes --user --system --no-cache --no-cache-dir --no-input --no-color --no-progress --compile
--disable-pip-version-check --no-warn-script-location --no-warn-conflicts --break-system-packages
""".split()  # noqa: SIM905
_IDLE_VALUED = ("--progress-bar", "--root-user-action", "--link-mode", "--color")
#: With one of these, the command is not about this environment's packages.
ELSEWHERE = re.compile(r"-[htp].*|--(help|target|prefix|root|python|dry-run|report)(=.*)?")
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_FETCHING = ("--upgrade", "--force-reinstall", "--ignore-installed")
_MAX_NESTING = 20


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def read_order(action: str, arguments: Sequence[str]) -> Order:
    """Raise ValueError or OSError if the host's installer could not carry it out."""
    words = list(dict.fromkeys(_words(arguments, os.getcwd(), 0)))
    if action == "uninstall":
        words = [w if w.startswith("-") else re.split(r"[^\w.-]", w)[0] for w in words]
    return Order.parse([action, *words])


def _words(arguments: Sequence[str], folder: str, depth: int) -> Iterator[str]:
    parser = _Parser(add_help=False, allow_abbrev=False)
    for flag in FLAGS:
        parser.add_argument(flag, *_SPELLINGS.get(flag, ()), dest=flag, action="store_true")
    for option in VALUED:
        parser.add_argument(option, *_SPELLINGS.get(option, ()), dest=option, action="append")
    parser.add_argument("-r", "--requirement", "--requirements", dest="files", action="append")
    parser.add_argument(*_IDLE_FLAGS, dest="idle", action="store_true")
    parser.add_argument(*_IDLE_VALUED, dest="idle")
    parser.add_argument("packages", nargs="*")
    found = vars(parser.parse_intermixed_args(arguments))
    yield from (flag for flag in FLAGS if found[flag])
    for option in VALUED:
        for value in found[option] or ():
            if option == "--constraint":
                lines = (w for w in _words_in(value, folder, depth) if not w.startswith("-"))
                yield from (f"{option}={line.partition(' --hash')[0]}" for line in lines)
            elif option == "--find-links" and "://" not in value:
                yield f"{option}={os.path.realpath(os.path.join(folder, value))}"
            else:
                is_local = option in ("--editable", "--find-links")
                yield f"{option}={_located(value) if is_local else value}"
    yield from map(_located, found["packages"])
    for file in found["files"] or ():
        yield from _words_in(file, folder, depth)


def _words_in(name: str, folder: str, depth: int) -> Iterator[str]:
    if "://" in name or depth > _MAX_NESTING:
        raise ValueError(f"{name} is not a file here, or includes itself")
    with open(path := os.path.join(folder, name), "rb") as file:
        data = file.read()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    text = re.sub(r"(?m)(^|[ \t])#.*", "", text.replace("\r\n", "\n")).replace("\\\n", "")
    text = re.sub(r"\$\{([A-Z0-9_]+)\}", lambda name: os.environ.get(name[1], name[0]), text)
    for line in filter(None, (" ".join(line.split()) for line in text.splitlines())):
        if line.startswith("-"):
            yield from _words(shlex.split(line), os.path.dirname(path), depth + 1)
        else:
            yield _located(line.replace(" --hash ", " --hash="))


def _located(requirement: str) -> str:
    """Give a file or a folder as its real path, by pip's own test of what is one."""
    if link := re.fullmatch(r"(?:[\w.-]+(\[.*\])? ?@ ?)?(file://\S+)", requirement):
        requirement = unquote(urlsplit(link[2]).path) + (link[1] or "")
    path, bracket, extras = requirement.partition("[")
    is_path = "/" in path or path.startswith(".") or path.lower().endswith(_ARCHIVES)
    if "://" in requirement or not is_path:
        return requirement.strip()
    return os.path.realpath(path) + bracket + extras


def is_satisfied(order: Order, path: list[str]) -> bool:
    """Whether pip would find nothing to do among the packages on this import path."""
    if order.sources or order.links or not set(_FETCHING).isdisjoint(order.options):
        return False
    lines = [line.partition(" --hash")[0] for line in order.requirements]
    try:
        limits = [_applying([line], "") for line in order.values("--constraint")]
        pending, seen = _applying(lines, ""), set()
        while pending:
            wanted = pending.pop()
            if not (found := installed(wanted.name, path)) or not _fits(found, wanted):
                return False
            for extra in () if "--no-deps" in order.options else ("", *wanted.extras):
                if (found.name, extra) not in seen:
                    seen.add((found.name, extra))
                    pending += _applying(found.requires or (), extra)
        bound = ((installed(one.name, path), one) for each in limits for one in each)
        return all(_fits(found, limit) for found, limit in bound if found)
    except (InvalidRequirement, ValueError):
        return False


def installed(name: str, path: list[str]) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name, path=path)), None)


def _applying(lines: Iterable[str], extra: str) -> list[Requirement]:
    wanted = map(Requirement, lines)
    return [one for one in wanted if not one.marker or one.marker.evaluate({"extra": extra})]


def _fits(found: metadata.Distribution, wanted: Requirement) -> bool:
    return wanted.specifier.contains(found.version, prereleases=True)
