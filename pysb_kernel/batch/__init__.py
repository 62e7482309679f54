"""`pysb-kernel run` and `grade`: many notebooks or submissions, each in a sandbox of its own.

The command makes jobs from a plan and keeps their rows. A runner, a process here or on a Dask
worker, forks a host for each job. All three are trusted. This package may import `api`, `session`
and what they import, but no other adapter.
"""
