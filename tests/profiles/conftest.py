import pytest

from tests.support.policy import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
