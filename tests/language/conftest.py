from tests.support.language import notebook, shell

__all__ = ["notebook", "shell"]
