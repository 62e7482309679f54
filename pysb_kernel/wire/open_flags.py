"""The flags by which a worker's `open` is a question to the broker."""

import os

#: Such an open is only judged. No program opens a file with all of these.
ONLY_ASK = os.O_NOCTTY | os.O_NONBLOCK | os.O_DSYNC | os.O_ASYNC | os.O_NOATIME | os.O_EXCL
