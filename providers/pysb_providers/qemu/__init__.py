"""A virtual machine for the worker: its parts, its first program, its launch and its snapshot.

This package knows nothing of profiles. Whoever launches a machine serves its files.
It is trusted, runs in the VM's supervisor, and imports only `pysb_providers`. The exception is
`guest_init`, which runs in the guest.
"""
