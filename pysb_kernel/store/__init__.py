"""What lasts on disk: trust records, the decision log and snapshots.

It runs in the host and is trusted. It may import `policy` and `wire`.
"""
