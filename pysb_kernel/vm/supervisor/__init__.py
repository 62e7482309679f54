"""SUPERVISOR PROCESS, trusted: it owns QEMU, serves its files, and believes none of its words."""
