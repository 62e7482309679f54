"""The Jupyter kernel: the protocol, its sockets and the `pysb` comm, over one engine.

It runs in the host process and is trusted. It may import `session` and what that imports, but no
other adapter. It keeps IPython and jupyter_client out of the host, for the sake of memory.
"""
