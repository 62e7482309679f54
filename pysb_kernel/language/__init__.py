"""The language keys: python-import, python-api and eval-*. It imports nothing else of ours.

`rules`, `vocabulary`, `registry`, `names` and `indexes` are pure data, which the host trusts.
The rest checks, rewrites and guards cell code. It runs only in the worker, and is not trusted.
"""
