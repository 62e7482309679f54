"""Linux's confinement primitives, by ctypes. Mechanism only: what to allow is given as data.

Trusted, and used by every process but the worker. It imports only `pysb_providers.errors`.
"""
