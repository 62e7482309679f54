"""Finds, reads and edits `sandbox.yaml` and `.py-sandboxes`. Start at `resolver.py`.

It runs in the host and is trusted. It may import `store` and `policy`.
"""
