"""Checks, rewrites and guards cell code under the language keys. Start reading at `sources`.

It runs only in the worker, so the host does not trust it. Of this project it imports only the
rules, from `policy`.
"""
