"""REAPER PROCESS, trusted: it starts a broker and a worker, and cleans up after both.

The fork server is a reaper that waits, with its imports done. This package may import `broker`
and `pysb_providers`.
"""
