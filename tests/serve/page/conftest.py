import threading

import pytest

from tests.serve.page.browsing import Proxy, launched_browser
from tests.support.servers import PATIENCE


@pytest.fixture(scope="module")
def browser():
    with launched_browser() as browser:
        yield browser


@pytest.fixture
def model(demo_url):
    """The demo's server, behind a proxy."""
    with Proxy(demo_url) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def visit(browser, model):
    """Opens the page. Afterwards, checks that it threw nothing, broke no policy and called nobody else."""
    contexts, faults = [], []

    def visit(url=model.url, **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(1000 * PATIENCE)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Security" in line.text and faults.append(line.text))
        context.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
