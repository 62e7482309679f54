"""Trusted: running and grading many notebooks, as adapters over session."""
