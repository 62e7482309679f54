"""What the supervisor and the agent agree on."""

import sys

WORKER_MODULE = "pysb_kernel.worker"
#: Only this command is waiting in a snapshot. Any other is started after the restore.
WARM_COMMAND = (sys.executable, "-P", "-m", WORKER_MODULE)

#: The guest's own files, in its memory.
GUEST_SCRATCH = "/.pysb/run"
#: A folder of the host's that the worker has as `~/.cache`.
GUEST_CACHE = "/.pysb/cache"
#: The folder that serves the project's package layer. A snapshot has an empty one in its place.
GUEST_PACKAGES = "/.pysb/packages"
#: The guest's broker looks for this file, which is never there, to make itself known.
BROKER_SIGN = "/.pysb/broker"

#: The first streams. The host numbers further ones evenly, and the guest oddly.
STDOUT, STDERR, CHANNEL = 0, 1, 2
FIRST_HOST_STREAM, FIRST_GUEST_STREAM = 4, 3
PRINTED = (STDOUT, STDERR)

SEARCH_PATHS = ("LD_LIBRARY_PATH", "PYTHONPATH")
