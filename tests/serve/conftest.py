import pytest

import hybrid
from tests.support.servers import local_client, serving


@pytest.fixture(scope="session")
def demo_url():
    with serving(lambda: hybrid.load("demo", gpu=False, threads=1, cache_disk=0)) as url:
        yield url


@pytest.fixture(scope="session")
def scripted_url(scripted_model):
    with serving(lambda: hybrid.load(scripted_model, gpu=False, threads=1, cache_disk=0)) as url:
        yield url


@pytest.fixture(scope="session")
def client(demo_url):
    """Plain HTTP to the demo server."""
    with local_client(base_url=demo_url) as client:
        yield client
