"""Python (sandboxed): run each cell under a profile, in a confined worker."""

import sys

if sys.platform == "win32":
    # Elsewhere the kernel starts and each cell says this; here not even the host can run.
    from pysb_providers.registry import find_provider

    find_provider("auto")

# Host, broker and worker all pass through here as they start, so nothing is imported until used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pysb_kernel.api.async_session import AsyncSession as AsyncSession
    from pysb_kernel.api.functions import guarded_eval as guarded_eval
    from pysb_kernel.api.functions import sandbox as sandbox
    from pysb_kernel.api.results import Result as Result
    from pysb_kernel.api.results import SandboxError as SandboxError
    from pysb_kernel.api.session import Session as Session
    from pysb_kernel.policy.denial import Denial as Denial
    from pysb_kernel.policy.errors import ProfileError as ProfileError
    from pysb_kernel.session.approvals import ApprovalError as ApprovalError
    from pysb_kernel.session.requests import UndoError as UndoError
    from pysb_kernel.session.snapshots import SnapshotError as SnapshotError

__version__ = "0.1.0"

_HOMES = {
    "ApprovalError": "session.approvals",
    "AsyncSession": "api.async_session",
    "Denial": "policy.denial",
    "ProfileError": "policy.errors",
    "Result": "api.results",
    "SandboxError": "api.results",
    "Session": "api.session",
    "SnapshotError": "session.snapshots",
    "UndoError": "session.requests",
    "guarded_eval": "api.functions",
    "sandbox": "api.functions",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
