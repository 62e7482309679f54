"""Trusted: `pysb-kernel run`, which executes notebooks and reports on them."""
