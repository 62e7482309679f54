"""A virtual machine for the worker: its parts, its first program, its launch and its snapshot.

This package knows nothing of profiles. Whoever launches a machine serves its files.
"""
