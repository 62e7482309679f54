import os

import pytest
from hypothesis import settings

from pysb_kernel.session import import_guard

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def apart_from_the_users_own_files(tmp_path_factory):
    """No test reads the user's profile file, or leaves trust records, logs or caches."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(root / "user-config"))
        patch.setenv("XDG_STATE_HOME", str(root / "user-state"))
        patch.setenv("XDG_CACHE_HOME", str(shared / "user-cache"))
        patch.setenv("JUPYTER_RUNTIME_DIR", str(root / "user-runtime"))
        patch.setenv("IPYTHONDIR", str(root / "user-ipython"))
        for name in ("PYSB_CONFIG", "PYSB_PROFILE", "PYSB_CEILING"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def with_the_import_guard_of_a_new_process():
    """It lasts for a process, so a wide rule in one file would refuse imports in the next."""
    yield
    import_guard._writable.clear()
