"""Trusted: the Python API, as an adapter over session."""
