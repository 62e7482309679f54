"""The Python API: `Session`, `@sandbox` and `guarded_eval`. It runs in the host, and is trusted.

It is an adapter over `session`, and may import that and what that imports.
"""
