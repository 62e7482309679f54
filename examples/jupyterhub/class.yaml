# What every cell starts with. The hub pins kernels to "class", so cell text can only narrow it.
version: 1
default: class
profiles:
  class:
    expose-ro: [~/work, /srv/class/data]
    eval-timeout: 2m
    max-memory: 1GB
    max-processes: 256
    max-output: 20MB
    max-disk: 1GB
