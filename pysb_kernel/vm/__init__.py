"""The confinement of provider qemu.

    host -> supervisor (file service) -> QEMU | init -> agent -> reaper -> broker -> worker

`agent`, `guest_provider` and `warm_worker` run in the guest; `port`, `streams` and `packets` on
both sides. All else is trusted, and treats the whole guest as hostile.
"""
