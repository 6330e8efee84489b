import pytest

from tests.support.vision import build_seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return build_seeing(tmp_path_factory.mktemp("seeing"))
