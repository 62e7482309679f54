"""How much a person gives away by accepting a rule."""

from pysb_kernel.policy import network_hosts
from pysb_kernel.policy.globs import components

_CREDENTIAL_WORDS = ("credential", "secret", "password", "passwd", "token", "id_rsa", "id_ecdsa")
_CREDENTIAL_NAMES = {"shadow", "gshadow", "id_ed25519", "id_dsa", "kubeconfig", "sudoers"}
_CREDENTIAL_ENDINGS = (".pem", ".key", ".p12", ".pfx", ".jks", ".kdbx", ".keytab", ".env", ".gpg")
_SYSTEM_FOLDERS = {"bin", "boot", "dev", "etc", "lib", "proc", "run", "sbin", "sys", "usr", "var"}
_SHARED_FOLDERS = _SYSTEM_FOLDERS | {"home", "media", "mnt", "opt", "root", "srv", "tmp"}
_USER_PLACES = ("/var/tmp/", "/var/home/", "/usr/src/", "/run/media/")
#: Each of these leads out of the language layer.
_ESCAPES = frozenset(
    {"builtins", "cffi", "ctypes", "gc", "importlib", "inspect", "marshal", "multiprocessing"}
    | {"operator", "os", "pickle", "posix", "pty", "runpy", "subprocess", "sys"}
    | {"compile", "delattr", "eval", "exec", "getattr", "globals", "setattr", "vars"}
    | {"format", "format_map", "__import__", "*"}
)


def is_sensitive_path(path: str) -> bool:
    """Tell whether `path` is, or lies in, a dotfile or something named like a credential."""
    parts = components(path.lower())
    if any(part.startswith(".") or part in ("secrets", "credentials") for part in parts):
        return True
    name = parts[-1] if parts else ""
    return (
        name in _CREDENTIAL_NAMES
        or name.endswith(_CREDENTIAL_ENDINGS)
        or (any(word in name for word in _CREDENTIAL_WORDS) and "tokeniz" not in name)
        or path.startswith(("/etc/ssh/", "/etc/ssl/private", "/dev/", "/proc/", "/run/user/"))
    )


def is_broad_path(path: str, home: str | None = None) -> bool:
    """Tell whether `path` is a folder that the whole system shares, or somebody's whole home."""
    parts = components(path)
    is_home = path == home or (len(parts) == 2 and parts[0] == "home")
    return is_home or not parts or (len(parts) == 1 and parts[0] in _SHARED_FOLDERS)


def is_system_path(path: str) -> bool:
    return path.lstrip("/").partition("/")[0] in _SYSTEM_FOLDERS and not path.startswith(
        _USER_PLACES
    )


def is_private_host(target: str) -> bool:
    host = target.rpartition(":")[0].strip("[]")
    if network_hosts.is_folder(host):
        return True
    networks = network_hosts.networks_of(host)
    return any(network_hosts.closed_range(network.network_address) for network in networks)


def place_in(net_rule: str) -> str:
    """The host and port of a rule on offer, which is JSON if it has further keys."""
    return net_rule.removeprefix('{"host": "').partition('"')[0]


def rate(kind: str, action: str, target: str, rule: str | None) -> str:
    """Return low, medium or high."""
    key, _, value = (rule or "").partition("=")
    if kind == "file":
        return _rate_file(target, writing=action not in ("read", "list"), fixed=rule is None)
    if key == "exec":  # A program is as confined as the cell, so this is the risk of reading it.
        risk = _rate_file(target, writing=False, fixed=False)
        # A folder such as ~/.local/bin is in a dotfile, but holds programs and no settings.
        is_for_programs = not {"bin", ".bin"}.isdisjoint(components(target)[-2:])
        return "medium" if risk == "high" and is_for_programs else risk
    if rule == "devices=gpu":
        return "medium"
    if kind == "net":
        # The rule may name the private address that the target resolved to.
        private = is_private_host(target) or is_private_host(place_in(value))
        return (
            "high" if private or action not in ("connect", "request", "call", "use") else "medium"
        )
    if kind in ("import", "language"):
        escapes = target.partition(".")[0] in _ESCAPES or key == "eval-magic"
        return "high" if escapes else "low"
    if kind == "env":
        words = (*_CREDENTIAL_WORDS, "key", "pass", "auth", "url", "uri", "dsn", "conn", "cookie")
        return "high" if any(word in target.lower() for word in words) else "medium"
    if kind == "output":
        return {"outputs=trusted": "high", "outputs=scripts": "medium"}.get(rule or "", "low")
    return {"budget": "low", "api": "medium"}.get(kind, "high")


def _rate_file(path: str, *, writing: bool, fixed: bool) -> str:
    if fixed or is_sensitive_path(path) or is_broad_path(path):
        return "high"
    system = is_system_path(path)
    if writing:
        return "high" if system else "medium"
    return "medium" if system else "low"
