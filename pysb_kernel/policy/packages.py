"""An order to change a project's packages, as data. What a person is shown is all that runs.

The worker turns a pip command into words, with each file of requirements written out. The host
trusts none of them: `Order.parse` admits only forms in which pip can read nothing further.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from pysb_kernel.policy.wording import quoted

MAX_WORDS = 2000
MAX_SHOWN = 20_000
MAX_WITH_HASHES = 2_000_000

FLAGS = """
--upgrade --force-reinstall --ignore-installed --no-deps --pre --no-index --prefer-binary
--no-build-isolation --use-pep517 --require-hashes --ignore-requires-python --no-compile
--quiet --verbose
""".split()  # noqa: SIM905

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_EXTRAS = r"(?:\[[A-Za-z0-9._, -]*\])?"
# pip would expand a dollar, and take a word that starts with a dash for an option.
_URL = r"(?:git\+)?https?://[A-Za-z0-9._~:/?#@!&()*+,=%\[\]-]+"
_PATH = r"/[^\x00-\x1f\x7f\[\]$\\;#]*"
_MARKER = r"""(?: ?; ?[A-Za-z0-9._<>=!~'"() -]+)?"""
_NAMED = rf"{_NAME}{_EXTRAS}(?: ?[(<>=!~][A-Za-z0-9.*+!<>=~,() ]*)?{_MARKER}"
_LINKED = rf"(?:{_NAME}{_EXTRAS} ?@ ?)?{_URL}{_MARKER}"
_HASH = re.compile(r" --hash=[a-z0-9]+:[0-9a-f]+")
_PASSWORD = re.compile(r"(?<=://)([^/?#@: ]*:)?[^/?# ]*@")

#: Options that take a value, and its form.
VALUED = {
    "--index-url": _URL,
    "--extra-index-url": _URL,
    "--find-links": f"{_URL}|{_PATH}",
    "--editable": _PATH + _EXTRAS,
    "--constraint": _NAMED,
    "--trusted-host": r"[A-Za-z0-9.:\[\]-]+",
    "--upgrade-strategy": "eager|only-if-needed",
    "--no-binary": r"[A-Za-z0-9:,._-]+",
    "--only-binary": r"[A-Za-z0-9:,._-]+",
    "--config-settings": r"[A-Za-z0-9._-]+=[ -~]*",
    "--retries": r"[0-9]{1,3}",
    "--timeout": r"[0-9.]{1,8}",
}


@dataclass(frozen=True)
class Order:
    #: "install" or "uninstall".
    action: str
    #: Each is `--flag` or `--option=value`.
    options: tuple[str, ...]
    #: Lines of a requirements file, or absolute paths.
    requirements: tuple[str, ...]

    @classmethod
    def parse(cls, words: Sequence[object]) -> "Order":
        """Raise ValueError, which names the word that cannot be used."""
        texts = [word for word in words if isinstance(word, str)]
        if not words or len(texts) != len(words) or texts[0] not in ("install", "uninstall"):
            raise ValueError("it is neither install nor uninstall")
        if len(texts) > MAX_WORDS or sum(map(len, texts)) > MAX_WITH_HASHES:
            raise ValueError(f"it has more than {MAX_WORDS:,} parts, or 2 MB with its hashes")
        action, *rest = texts
        options = tuple(word for word in rest if word.startswith("-"))
        order = cls(action, options, tuple(word for word in rest if not word.startswith("-")))
        if sum(len(_as_shown(word)) + 3 for word in rest) > MAX_SHOWN:
            raise ValueError(f"it is longer than {MAX_SHOWN:,} characters: install it in parts")
        for word in rest:
            if not (word.isprintable() and _is_valid(action, word)):
                raise ValueError(f"{quoted(_PASSWORD.sub('****@', word))} cannot be passed to pip")
        if not order.requirements and not order.values("--editable"):
            raise ValueError("it names no package")
        return order

    @property
    def words(self) -> list[str]:
        return [self.action, *self.options, *self.requirements]

    def values(self, option: str) -> list[str]:
        return [word.partition("=")[2] for word in self.options if word.startswith(f"{option}=")]

    @property
    def shown(self) -> str:
        """All of it, but for passwords, and for hashes, which only narrow what may be fetched."""
        quiet = ("--quiet", "--verbose")
        words = [_as_shown(word) for word in (*self.requirements, *self.options)]
        return " ".join(shlex.quote(w) if " " in w else w for w in words if w not in quiet)

    @property
    def links(self) -> list[str]:
        """The addresses of packages that come from no index."""
        return [url for line in self.requirements for url in re.findall(_URL, line)]

    @property
    def sources(self) -> list[str]:
        """The files and folders that packages are made from."""
        paths = (*self.requirements, *self.values("--editable"))
        return [path.partition("[")[0] for path in paths if path.startswith("/")]


def _as_shown(word: str) -> str:
    if word.startswith("--config-settings="):  # It is free text, which a build may run.
        return word
    return _PASSWORD.sub(r"\1****@", _HASH.sub("", word))


def _is_valid(action: str, word: str) -> bool:
    if action == "uninstall":
        return word in ("--quiet", "--verbose") or re.fullmatch(_NAME, word) is not None
    if word.startswith("-"):
        option, _, value = word.partition("=")
        if option == "--constraint" and " -" in value:
            return False
        return word in FLAGS or (option in VALUED and bool(re.fullmatch(VALUED[option], value)))
    if word.startswith("/"):
        return re.fullmatch(_PATH + _EXTRAS, word) is not None
    line, *after_hashes = _HASH.split(word)
    is_plain = not any(after_hashes) and " -" not in line
    return is_plain and re.fullmatch(f"{_NAMED}|{_LINKED}", line) is not None
