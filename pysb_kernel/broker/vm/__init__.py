"""The confinement of provider qemu.

    host -> warden (file service) -> QEMU | init -> agent -> keeper -> broker -> worker

`agent` and `guest_provider` run in the guest, `streams` and `packets` on both sides.
All else is trusted, and treats the whole guest as hostile.
"""
