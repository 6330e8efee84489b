import pytest

import hybrid
from tests.serve.servers import serving


@pytest.fixture(scope="session")
def demo_url():
    with serving(lambda: hybrid.load("demo", gpu=False, threads=1, cache_disk=0)) as url:
        yield url


@pytest.fixture(scope="session")
def scripted_url(oracle):
    with serving(
        lambda: hybrid.load(str(oracle / "scripted.gguf"), gpu=False, threads=1, cache_disk=0)
    ) as url:
        yield url
