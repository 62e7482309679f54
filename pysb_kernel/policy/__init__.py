"""Profiles as immutable data, and the decisions made from them. Start at `profile.py`.

It is pure: it touches no disk, environment or clock, so any process may import it. It is trusted.
It imports nothing else of ours.
"""
