"""Trusted. The host's side of the network: resolves, connects, judges requests, holds secrets.

It may import policy, wire and the Linux primitives. It trusts neither the worker nor the broker,
which may be in a VM.
"""
