"""What stops a whole batch, and what costs only one row."""


class BatchError(Exception):
    """The batch cannot start or go on. The message names the cause and the fix."""


class BadInput(Exception):
    """One notebook or submission cannot be used. It becomes a row, and the batch goes on."""
