"""BROKER PROCESS, trusted: syscall -> operation -> decide -> apply. Start at `mediator`.

It may import `policy`, `wire` and `pysb_providers`.
"""
