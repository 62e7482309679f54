"""Trusted: the Jupyter protocol, as an adapter over session."""
