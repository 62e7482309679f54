"""The one error that providers raise."""


class ProviderError(Exception):
    """The worker cannot be confined as asked. The message gives the cause and the cure."""
