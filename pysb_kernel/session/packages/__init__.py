"""Changes a project's package layer, once a person has allowed it. It runs in the host.

`orders` takes the worker's word and asks the person. `installer` runs pip in a worker of its own.
`indexes` reads the host's settings for pip and uv.
"""
