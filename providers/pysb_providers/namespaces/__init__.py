"""What bwrap, unshare and firejail share: a worker in namespaces.

    broker -> launcher -> the namespaces' first process
    broker -> a subreaper in the namespaces -> worker

A launcher makes the namespaces. A private worker's root is built here, since it changes while the
worker runs. Trusted; it runs in the broker and its children, and imports only `pysb_providers`.
"""
