"""The provider `qemu`.

    host -> supervisor -> QEMU | init -> agent -> reaper -> broker -> worker

`provider` and `handle` run in the host, `supervisor/` beside QEMU and `guest/` in the machine.
`protocol`, `streams` and `packets` serve both of those. All outside the machine is trusted, and
treats the whole guest as hostile. Only the provider's entry point leads here.
"""
