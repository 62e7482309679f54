"""Accesses that libraries try by themselves and do well without. Refusing one shows no denial."""

import struct

from pysb_providers.linux.notify import Call

_READS = (
    *("/sys/", "/proc/sys/", "/proc/driver/", "/proc/zoneinfo/", "/proc/modules/"),
    *("/etc/machine-id/", "/var/lib/dbus/machine-id/", "/etc/selinux/", "/etc/gcrypt/"),
    *("/etc/bash.bashrc/", "/etc/profile/", "/etc/profile.d/", "/etc/pip.conf/", "/etc/gss/"),
    *("/etc/ipython/", "/usr/local/etc/ipython/", "/etc/jupyter/", "/usr/local/etc/jupyter/"),
    *("/etc/apache2/mime.types/", "/etc/httpd/", "/etc/mailcap/", "/etc/lsb-release.d/"),
    *("/run/systemd/", "/var/lib/sss/", "/etc/authselect/", "/run/utmp/", "/proc/tty/"),
    *("/etc/ldap/ldap.conf/", "/etc/openldap/ldap.conf/", "/etc/krb5.conf/"),
    "/tmp/hsperfdata_",
)
#: Beside fontconfig's cache: CUDA's links to its devices, and the JVM's counters for `jstat`.
_WRITES = ("/var/cache/fontconfig/", "/dev/char/", "/tmp/hsperfdata_")
_SOCKETS = ("/run/nscd/", "/var/run/nscd/", "/run/systemd/", "/var/lib/sss/", "/dev/log/")


def is_harmless_probe(action: str, real_path: str) -> bool:
    tree = f"{real_path}/"
    if action in ("read", "list"):
        # Python then reads the source, which is the file to ask about.
        is_bytecode = real_path.endswith(".pyc") and "/__pycache__/" in real_path
        return is_bytecode or tree.startswith(_READS)
    if action == "connect":
        return tree.startswith(_SOCKETS)
    return "/__pycache__/" in tree or tree.startswith(_WRITES)


def is_font_probe(call: Call, program: str, argv: int) -> bool:
    """matplotlib tries `fc-list --help`, and looks through the font folders by itself anyway."""
    if not argv or not program.endswith("/fc-list"):
        return False
    _, argument = struct.unpack("QQ", call.read(argv, 16))
    return bool(argument) and call.read_text(argument) == "--help"
