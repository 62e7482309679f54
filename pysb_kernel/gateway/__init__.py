"""Trusted: names, HTTP rules and secrets on the worker's connections. Imports policy and wire."""
