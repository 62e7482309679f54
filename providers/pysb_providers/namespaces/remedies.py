"""Why namespaces are refused on this machine, and what mends it."""

_KINDS = ("user", "mnt", "pid", "ipc", "net")
_SYSCTLS = (
    *((f"user.max_{kind}_namespaces", "0", "Set the sysctl {} above 0") for kind in _KINDS),
    ("kernel.unprivileged_userns_clone", "0", "Set the sysctl {} to 1"),
    (
        "kernel.apparmor_restrict_unprivileged_userns",
        "1",
        'Give the launcher an AppArmor profile with the rule "userns," or set the sysctl {} to 0',
    ),
)
_SECCOMP = (
    "A seccomp filter is in force here. Start the container with --security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined"
)
_FIREJAIL = (
    "firejail serves only root and login accounts, outside containers. If "
    "/etc/firejail/firejail.users exists, run: sudo firecfg --add-users $USER"
)
_GENERAL = "Allow user namespaces and, in a container, leave /proc unmasked"


def remedy_for(launcher: str, failure: str) -> str:
    if failure.startswith("[Errno 2]"):
        return ""  # The namespaces were made, and a file is missing.
    return (
        f'{_advice(launcher, failure)}; or use the provider "landlock", which needs no namespace.'
    )


def _advice(launcher: str, failure: str) -> str:
    for name, refusing, advice in _SYSCTLS:
        if _read("/proc/sys/" + name.replace(".", "/")).strip() == refusing:
            return advice.format(name)
    if "\nSeccomp:\t2" in _read("/proc/self/status"):
        return _SECCOMP
    if "No space left" in failure:
        return "Raise the sysctls user.max_*_namespaces"
    return _FIREJAIL if launcher == "firejail" else _GENERAL


def _read(path: str) -> str:
    try:
        with open(path, encoding="latin-1") as file:
            return file.read()
    except OSError:
        return ""
