"""Trusted: `pysb-kernel grade`, which runs a teacher's tests against confined submissions."""
