"""Trusted, in the host: decides where a worker may connect, connects there, and cuts.

`admission` decides. `session/gateway_handle.py` brings it the broker's requests. No byte of a
connection is read here: that is left to the gateway process, which `gateway_client` commands.
It may import policy, wire and the Linux primitives, and never `pysb_kernel.gateway`.
"""
