"""The host's settings for package indexes, with their passwords set apart."""

import configparser
import netrc
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import quote, unquote, urlsplit

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.network_hosts import closed_range, parse_address
from pysb_kernel.policy.packages import Order
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.store.places import home, xdg
from pysb_providers.links import real_path

PYPI = "https://pypi.org/simple"
PYPI_FILES = "files.pythonhosted.org:443"

_PASSED_ON = """
trusted-host timeout default-timeout retries pre prefer-binary only-binary no-binary
""".split()  # noqa: SIM905
_YES = ("1", "y", "yes", "t", "true", "on")
#: A part of an address that is this long, and is not made of words and numbers, may be a token.
_TOKEN_LENGTH = 12
_WORD = re.compile(r"(?:[A-Za-z][a-z]{0,14})?[0-9]{0,8}")
_INTRANET = ("loopback", "private", "carrier-grade NAT")


@dataclass(frozen=True)
class Source:
    """An index, a page of links or a folder of packages."""

    #: pip's name for its kind: `index-url`, `extra-index-url` or `find-links`.
    setting: str
    location: str
    #: Whether the person's own settings name it, and not the cell.
    is_configured: bool = True
    user: str = ""
    #: The password. With no `user`, a token that stands in the user's place.
    secret: str = field(default="", repr=False)

    @property
    def host(self) -> str | None:
        """As a net rule has it. None for a folder."""
        return host_of(self.location)

    @cached_property
    def folder(self) -> str | None:
        """Found once, so that the installer gets the one that the question named."""
        is_url = self.location.startswith("file:")
        path = unquote(urlsplit(self.location).path) if is_url else self.location
        return real_path(path) if os.path.isabs(path) and os.path.exists(path) else None

    @property
    def tokens(self) -> list[str]:
        """Some indexes have one in their path or query, where the gateway cannot put it in."""
        if not (self.is_configured and self.host):
            return []
        parts = urlsplit(self.location)
        long = (part for part in parts.path.split("/") if len(part) >= _TOKEN_LENGTH)
        found = [p for p in long if not all(map(_WORD.fullmatch, re.split(r"[-_.+@]", p)))]
        return [*found, parts.query] if parts.query else found

    def with_login(self, placeholder: str | None) -> str:
        if placeholder is None:
            return self.location
        login = f"{quote(self.user, safe='')}:{placeholder}" if self.user else placeholder
        return self.location.replace("://", f"://{login}@", 1)


@dataclass(frozen=True)
class Indexes:
    sources: tuple[Source, ...]
    #: Those of pip's other settings that hold no secret, by pip's names.
    settings: Mapping[str, str]
    #: What the gateway is to have in place of the host's variables: certificates and a proxy.
    gateway_environ: Mapping[str, str] = field(repr=False)
    #: An index on disk keeps its packages beside its pages, in these folders.
    stores: tuple[str, ...] = ()

    @classmethod
    def read(cls, environ: Mapping[str, str], tool: str, order: Order) -> "Indexes":
        """Raise ValueError if a setting is malformed. `tool` is "pip" or "uv"."""
        pip = _pip_settings(environ)
        by_pip = [
            _source(setting, location)
            for setting in ("index-url", "extra-index-url", "find-links")
            for location in pip.get(setting, "").split()
        ]
        by_uv = _uv_sources(environ)
        configured = (by_uv or by_pip) if tool == "uv" else (by_pip or by_uv)
        sources = [_with_netrc(source, environ) for source in configured]
        for setting in ("index-url", "extra-index-url", "find-links"):
            for location in order.values(f"--{setting}"):
                if setting == "index-url":
                    sources = [source for source in sources if source.setting != setting]
                same = (s for s in configured if s.location.rstrip("/") == location.rstrip("/"))
                known = next((_with_netrc(source, environ) for source in same), None)
                named = known or Source(setting, location, is_configured=False)
                sources.append(replace(named, setting=setting))
        settings = {name: pip[name] for name in _PASSED_ON if name in pip}
        if "--no-index" in order.options or pip.get("no-index", "").lower() in _YES:
            settings["no-index"] = "1"
            sources = [source for source in sources if source.setting == "find-links"]
        elif not any(source.setting == "index-url" for source in sources):
            sources.insert(0, Source("index-url", PYPI))
        gateway = {}
        if bundle := pip.get("cert") or environ.get("REQUESTS_CA_BUNDLE"):
            gateway["SSL_CERT_FILE"] = bundle
        if proxy := pip.get("proxy"):
            names = ("HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy")
            gateway |= dict.fromkeys(names, proxy)
        own = (s.folder for s in sources if s.is_configured and s.setting != "find-links")
        stores = dict.fromkeys(os.path.dirname(folder) for folder in own if folder)
        real_home = real_path(home(environ))
        apart = tuple(store for store in stores if not lies_in(real_home, {store}))
        return cls(tuple(sources), settings, gateway, apart)

    @property
    def tokens(self) -> list[str]:
        return [token for source in self.sources for token in source.tokens]

    @property
    def are_several(self) -> bool:
        pages = {s.location.rstrip("/") for s in self.sources if s.setting != "find-links"}
        return len(pages) > 1

    def is_on_intranet(self, refused: Refusal) -> bool:
        """Whether this is the address of an index of the person's, which needs its own rule."""
        own = [source.host for source in self.sources if source.is_configured]
        if (refused.kind, refused.action) != ("net", "connect") or refused.target not in own:
            return False
        named = str(refused.rule).removeprefix("net=").rpartition(":")[0]
        closed = (address := parse_address(named.strip("[]"))) and closed_range(address)
        return bool(closed and closed[0] in _INTRANET)

    @property
    def hosts(self) -> list[str]:
        hosts = [source.host for source in self.sources if source.host]
        return list(dict.fromkeys([*hosts, *([PYPI_FILES] if host_of(PYPI) in hosts else [])]))

    def variables(self, placeholders: Mapping[Source, str]) -> dict[str, str]:
        """pip's variables for all this. They hold no password."""
        settings = dict(self.settings)
        for source in self.sources:
            location = source.with_login(placeholders.get(source))
            if source.setting == "find-links" and source.folder:
                location = f"file://{quote(source.folder)}"
            settings[source.setting] = f"{settings.get(source.setting, '')} {location}".lstrip()
        return {f"PIP_{name.upper().replace('-', '_')}": text for name, text in settings.items()}

    def masked(self, text: str) -> str:
        """pip prints the addresses of its indexes."""
        for token in self.tokens:
            text = text.replace(token, "****")
        return text


def host_of(url: str) -> str | None:
    parts = urlsplit(url.removeprefix("git+"))
    if parts.scheme not in ("http", "https") or not parts.hostname:
        return None
    name = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    if "*" in name:
        raise ValueError(f"{name} is not the name of a host")
    try:
        return f"{name}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
    except ValueError:  # Its message would quote what may be a password.
        raise ValueError("the address of an index has no valid port") from None


def _source(setting: str, location: str, user: str = "", password: str = "") -> Source:
    try:
        parts = urlsplit(location)
    except ValueError:  # Its message would quote what may be a password.
        raise ValueError(f"your {setting} is not a valid address") from None
    if "@" in parts.netloc:
        location = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
    if not password:
        user, password = "", user
    return Source(setting, location, user=user, secret=password)


def _with_netrc(source: Source, environ: Mapping[str, str]) -> Source:
    if source.host and not source.secret:
        with suppress(OSError, netrc.NetrcParseError, UnicodeError):
            logins = netrc.netrc(environ.get("NETRC") or f"{home(environ)}/.netrc")
            if login := logins.hosts.get(urlsplit(source.location).hostname or ""):
                return _source(source.setting, source.location, login[0], login[2] or "")
    return source


def _pip_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """In pip's order: the system's files, the user's, the environment's, and then variables."""
    named = environ.get("PIP_CONFIG_FILE", "")
    shared = (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    files = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    if not os.path.exists(named):
        files.append(f"{home(environ)}/.pip/pip.conf")
        files.append(f"{xdg(environ, 'XDG_CONFIG_HOME', '.config')}/pip/pip.conf")
    files += [f"{sys.prefix}/pip.conf", named]
    parser = configparser.RawConfigParser()
    for file in filter(os.path.isabs, files if named != os.devnull else ()):
        try:
            parser.read(file)
        except (configparser.Error, UnicodeError):  # Its message would quote the line.
            raise ValueError(f"{file} is not a valid file of pip's settings") from None
    sections = (parser.items(name) for name in ("global", "install") if parser.has_section(name))
    pairs = [pair for section in sections for pair in section]
    pairs += [(name[4:], text) for name, text in environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): text for name, text in pairs if text}


def _uv_sources(environ: Mapping[str, str]) -> list[Source]:
    main = environ.get("UV_DEFAULT_INDEX") or environ.get("UV_INDEX_URL", "")
    others = f"{environ.get('UV_INDEX', '')} {environ.get('UV_EXTRA_INDEX_URL', '')}"
    listed = {
        "index-url": main.split(),
        "extra-index-url": others.split(),
        "find-links": environ.get("UV_FIND_LINKS", "").replace(",", " ").split(),
    }
    sources = []
    for setting, entries in listed.items():
        for entry in entries:
            named = re.match(r"([\w.-]+)=", entry)
            prefix = "UV_INDEX_" + re.sub(r"\W", "_", named[1] if named else "").upper()
            login = (environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
            sources.append(_source(setting, entry[named.end() if named else 0 :], *login))
    return sources
