import pytest

from tests.support.conformance import UNDER_TEST


@pytest.fixture(scope="module", params=UNDER_TEST)
def provider(request):
    return request.param


#: Each takes from one to three minutes on an emulated machine.
LONG_UNDER_QEMU = ("test_home.py", "test_differential.py", "test_names.py", "test_moved_folder.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        chosen = item.callspec.params.get("provider") if hasattr(item, "callspec") else None
        if chosen == "qemu" and item.path.name in LONG_UNDER_QEMU:
            item.add_marker(pytest.mark.slow)
