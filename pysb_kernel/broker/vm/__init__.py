"""The confinement of provider qemu.

    host: VmConfinement -> warden (own process: file service, QEMU) | guest: agent -> broker -> worker

`agent` runs in the guest. All else is trusted, and treats the whole guest as hostile.
"""
