"""The worker process, which runs cell code. Start reading at `server`.

It is not trusted: a cell can change any of it, so the host checks all that it sends. Of this
project it imports only `language`, `policy` and `wire`, and no other package imports it.
"""
