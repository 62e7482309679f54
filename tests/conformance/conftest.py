import pytest

from tests.support.conformance import UNDER_TEST


@pytest.fixture(scope="module", params=UNDER_TEST)
def provider(request):
    return request.param
