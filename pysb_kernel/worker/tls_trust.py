"""Tells TLS contexts that exist already of the gateway's certificates.

New ones find them by SSL_CERT_FILE, which is set from the first cell that has a net rule. But
urllib and aiohttp keep a context for good, perhaps from a cell that was refused.
"""

import gc
import sys
from contextlib import suppress

# A context with fewer authorities than this was made to trust just those, and is left so.
_PUBLIC_STORE = 20


def extend_existing(bundle: str) -> None:
    if (ssl := sys.modules.get("ssl")) is None:
        return
    for context in gc.get_objects():
        if issubclass(type(context), ssl.SSLContext) and context.check_hostname:
            # Authorities that are read from a folder on demand count as none.
            authorities = context.cert_store_stats()["x509"]
            if not 0 < authorities < _PUBLIC_STORE:
                with suppress(OSError):
                    context.load_verify_locations(bundle)
