"""Python (sandboxed): run each cell under a profile, in a confined worker."""
