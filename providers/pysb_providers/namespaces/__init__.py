"""What bwrap, unshare and firejail share: a worker in namespaces, under a root of its own.

    broker -> launcher -> the namespaces' first process
    broker -> reaper -> worker

A launcher makes the namespaces. The root is built here, since it changes while the worker runs.
"""
