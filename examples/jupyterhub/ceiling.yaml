# The most that a student can reach by accepting denials.
version: 1
default: ceiling
profiles:
  ceiling:
    expose-ro: [~/work, /srv/class/data]
    # Keep this outside ~/work. Jupyter's file browser would follow a link that a cell made there.
    expose-rw: [~/scratch]
    eval-timeout: 10m
    max-memory: 2GB
    max-processes: 256
    max-output: 100MB
    max-disk: 2GB
