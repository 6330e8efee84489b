import re

import anthropic
import openai
import pytest

import hybrid
from hybrid.errors import UsageError
from hybrid.serve.auth import AuthMiddleware
from hybrid.serve.options import ServeOptions
from tests.support.servers import local_client, server_of, serving

KEY = "correct horse"
FRIEND = "https://chat.example"
CHAT = {"model": "demo", "max_tokens": 2, "messages": [{"role": "user", "content": "Hello"}]}


def demo():
    return hybrid.load("demo", gpu=False, threads=1, cache_disk=0)


@pytest.fixture(scope="module")
def keyed():
    with serving(demo, api_key=KEY, cors_origins=("HTTPS://Chat.example:443/",)) as url:
        yield local_client(base_url=url)


@pytest.fixture(scope="module")
def keyless(demo_url):
    return local_client(base_url=demo_url)


def guard(**options):
    return AuthMiddleware(None, ServeOptions(**options))


def test_every_route_needs_the_key_except_the_probes_and_the_page(keyed):
    open_paths, closed_paths = set(), set()
    for route in server_of(demo).app.routes:
        path = re.sub(r"\{.*?\}", "demo", route.path)
        for method in route.methods if not path.startswith("/owner/") else ():
            assert keyed.request(method, path, headers={"x-api-key": KEY}).status_code in (200, 400), path
            status = keyed.request(method, path).status_code
            (closed_paths if status == 401 else open_paths).add(path)
    static = {path for path in open_paths if re.fullmatch(r"/static/\w+\.(js|css|svg)", path)}
    docs = {
        "/docs",
        "/openapi.json",
        "/docs/swagger-ui-bundle.js",
        "/docs/swagger-ui.css",
        "/docs/favicon.png",
    }
    probes = {"/health", "/v1/health", "/health/live", "/health/ready", "/ready"}
    assert open_paths - static == docs | probes | {"/"}
    assert {"/metrics", "/props", "/v1/chat/completions", "/v1/messages", "/api/chat"} <= closed_paths


def test_the_probes_name_the_models_only_to_a_caller_with_the_key(keyed):
    assert "demo" not in keyed.get("/health").text + keyed.get("/health/live").text
    assert keyed.get("/health", headers={"x-api-key": KEY}).json()["model"] == "demo"


@pytest.mark.parametrize("path", ["/nowhere", "/health/", "/health/%2e%2e/props", "/static/%2e%2e/props"])
def test_a_path_that_only_resembles_an_open_one_needs_the_key(keyed, path):
    assert keyed.get(path).status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"X-Api-Key": KEY}, 200),
        ({"X-Api-Key": "placeholder", "Authorization": f"Bearer {KEY}"}, 200),
        ({"X-Api-Key": KEY, "Authorization": "Bearer placeholder"}, 200),
        ({"Authorization": KEY}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"X-Api-Key": KEY[:-1]}, 401),
        ({"X-Api-Key": KEY + "s"}, 401),
        ({"X-Api-Key": "clé".encode()}, 401),
    ],
)
def test_the_key_is_a_bearer_token_or_x_api_key(keyed, headers, status):
    assert keyed.get("/v1/models", headers=headers).status_code == status


def test_vendors_clients_recognise_a_wrong_key(keyed):
    url = str(keyed.base_url)
    with pytest.raises(openai.AuthenticationError) as refusal:
        openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").chat.completions.create(**CHAT)
    assert refusal.value.code == "invalid_api_key"
    assert refusal.value.response.headers["www-authenticate"] == "Bearer"
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic.Anthropic(base_url=url, api_key="wrong").messages.create(**CHAT)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_the_flag_beats_our_variable_which_beats_aprs(monkeypatch):
    monkeypatch.setenv("APR_API_KEY", "apr")
    monkeypatch.setenv("HYBRID_API_KEY", "")
    assert guard().key == b"apr"
    monkeypatch.setenv("HYBRID_API_KEY", "ours\n")
    assert guard().key == b"ours"
    assert guard(api_key="flag").key == b"flag"


@pytest.mark.parametrize("key", ["", " ", "clé", "two\nlines"])
def test_a_key_that_no_client_could_send_is_refused(key):
    with pytest.raises(UsageError, match="API key"):
        guard(api_key=key)


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [
        ("0.0.0.0", None, True),
        ("::", None, True),
        ("workstation", None, True),
        ("0.0.0.0", KEY, False),
        ("127.0.0.2", None, False),
        ("::1", None, False),
        ("localhost", None, False),
    ],
)
def test_binding_beyond_loopback_without_a_key_warns(caplog, host, key, warns):
    guard(host=host, api_key=key)
    assert ("without an API key" in caplog.text) == warns


@pytest.mark.parametrize(
    "origin", ["https://other.example", "null", "http://127.0.0.1:1", "http://127.0.0.1"]
)
def test_a_foreign_page_is_refused_even_when_it_needs_no_preflight(keyless, origin):
    response = keyless.post(
        "/v1/chat/completions", json=CHAT, headers={"Origin": origin, "Content-Type": "text/plain"}
    )
    assert (response.status_code, response.json()["error"]["code"]) == (403, "origin_not_allowed")
    assert "--cors-origin" in response.text
    assert "access-control-allow-origin" not in response.headers


def test_the_servers_own_page_is_allowed(keyless, demo_url):
    assert keyless.post("/v1/chat/completions", json=CHAT, headers={"Origin": demo_url}).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8080", 200),
        ("LOCALHOST.", 200),
        ("llm.localhost", 200),
        ("[::1]:8080", 200),
        ("host.docker.internal:8080", 200),
        ("rebound.example:8080", 403),
        ("localhost.rebound.example", 403),
        ("127.0.0.1.rebound.example", 403),
        ("notlocalhost", 403),
        ("localhost@rebound.example", 403),
    ],
)
def test_a_loopback_server_answers_only_to_local_names(keyless, host, status):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert keyless.get("/v1/models", headers=headers).status_code == status


def test_a_server_beyond_loopback_answers_to_any_name():
    assert guard(host="0.0.0.0", api_key=KEY).knows_host("workstation.example:8080")


def test_an_allowed_origin_passes_preflight_without_a_key_and_can_read_refusals(keyed):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = keyed.options("/v1/chat/completions", headers={"Origin": FRIEND} | asking)
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    refusal = keyed.post("/v1/chat/completions", json=CHAT, headers={"Origin": FRIEND})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, FRIEND)
    assert keyed.options("/props", headers={"Origin": f"{FRIEND}.other.example"} | asking).status_code == 403


def test_an_allowed_origin_is_also_a_name_that_a_proxy_may_pass_on(keyed):
    assert keyed.get("/health", headers={"Host": "chat.example"}).status_code == 200


def test_a_star_allows_every_origin():
    assert guard(cors_origins=("*",)).allows_origin("https://other.example", "localhost")


@pytest.mark.parametrize("origin", ["chat.example", "https://chat.example/app", "https://*.example", ""])
def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(UsageError, match="--cors-origin"):
        guard(cors_origins=(origin,))
