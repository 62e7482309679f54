"""Trusted: judges and performs the worker's syscalls. Imports policy, wire and providers."""
