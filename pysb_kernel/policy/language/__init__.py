"""The language keys as pure data: python-import, python-api and eval-*."""
