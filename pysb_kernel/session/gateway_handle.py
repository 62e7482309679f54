"""The host's handle on a worker's gateway."""

from pysb_kernel.gateway.gateway import Gateway as GatewayHandle

__all__ = ["GatewayHandle"]
