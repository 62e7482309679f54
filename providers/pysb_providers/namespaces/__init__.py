"""What bwrap, unshare and firejail share: a worker in namespaces.

    broker -> launcher -> the namespaces' first process
    broker -> reaper -> worker

A launcher makes the namespaces. A private worker's root is built here, since it changes while the
worker runs.
"""
