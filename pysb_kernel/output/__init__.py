"""The filter on all that a worker sends towards a browser. Start reading at `filter`.

It runs in the host and is trusted. It is pure: once imported, it uses no file, socket or clock,
and its limits count steps. Of this project it imports only `wire`.
"""
